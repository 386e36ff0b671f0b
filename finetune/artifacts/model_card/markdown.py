"""Text from outside, written so that Markdown shows it as it is."""

import re
from urllib.parse import quote

# Words joined by single marks. Nothing in these is markup, and no renderer takes them for a link.
_HARMLESS = re.compile(r"(?!.*www\.)[^\W_]+([ ./_-][^\W_]+)*", re.IGNORECASE)


def code(text: str) -> str:
    """On one line, between more backticks than it holds in a row."""
    text = " ".join(text.encode(errors="backslashreplace").decode().split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def plain(text: str) -> str:
    """In the type of its surroundings if that is safe, and else as code."""
    return text if _HARMLESS.fullmatch(text) else code(text)


def link(text: str, address: str) -> str:
    return f"[{plain(text)}]({quote(address, safe=':/?=&%#+@', errors='surrogateescape')})"


def table(title: str, rows: dict[str, str]) -> str:
    """A bar ends a cell even inside code."""
    lines = (" | ".join(cell.replace("|", "\\|") for cell in row) for row in rows.items())
    return "\n".join([f"| {title} | |", "|---|---|", *(f"| {line} |" for line in lines)])
