"""Reading text files as editors and spreadsheets save them."""

import codecs
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from finetune.errors import UserError

log = logging.getLogger(__name__)

_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile("[\x00-\x08\x0e-\x19]")
_LETTER, _ACCENTED = "[A-Za-zÀ-ÖØ-öø-ÿŠšŒœŽžŸ]", "[À-ÖØ-öø-ÿŠšŒœŽžŸ]"
# Nearly any bytes are valid cp1252. These are what other encodings turn into under it, and Western text does not hold.
_NOT_WESTERN = re.compile(
    "|".join(
        (
            f"{_ACCENTED}{{4}}|(?<!{_LETTER}){_ACCENTED}{{3}}(?!{_LETTER})",  # Cyrillic, Greek, Hebrew, Arabic
            "[ƒˆ\u02dc¤¦¨¬¯\xb8]|[^\x00-\x7f]{6}",  # Chinese, Japanese, Korean
            f"[¡-¬¯±-³¶¹¼-¿÷†‡‰]{_ACCENTED}{{2}}|{_LETTER}[¡-¬¯±-³¶¹¼-¿÷]{_LETTER}",  # those, and Central European
            "[a-z][À-ÖØ-ÞŠŒŽŸ]",  # Mac and DOS code pages
            "[ÂÃ][\xa1-\xbf]|â€",  # UTF-8 with a stray byte
        )
    )
)


def read_text(path: Path, *, encoding: str | None = None, remedy: str = "Save it as UTF-8.") -> str:
    """The file's text with `\\n` line ends. `remedy` ends the message if its encoding cannot be told."""
    return decode_text(path.read_bytes(), str(path), encoding=encoding, remedy=remedy)


def _log_guess(origin: str) -> None:
    log.warning("%s is not UTF-8, and was read as Western text (cp1252).", origin)


def decode_text(
    data: bytes, origin: str, *, encoding: str | None, remedy: str, on_guess: Callable[[str], None] = _log_guess
) -> str:
    """Text that is evidently Unicode is read as such, since folders mix files. Then `encoding`; then cp1252."""
    certain = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _unmarked_utf16(data)
    cause = f"is not {certain or encoding or 'UTF-8 or Western'} text"
    for name in [certain] if certain else ["utf-8", encoding or "cp1252"]:
        with suppress(UnicodeError):
            text = data.decode(name)
            guessed = name == "cp1252" and not encoding
            if not guessed and (control := _CONTROL.search(text)):
                line = text.count("\n", 0, control.start()) + 1
                cause = f"has the control character {ord(control[0]):#04x} on line {line}, so it is not plain text"
                continue
            if guessed and (_CONTROL.search(text) or _NOT_WESTERN.search(text)):
                continue
            if guessed:
                on_guess(origin)
            # Files that were joined keep their marks, and DOS tools end a file with Ctrl-Z.
            return text.replace("\ufeff", "").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    raise UserError(f"{origin} {cause}. {remedy}")


def _unmarked_utf16(data: bytes) -> str | None:
    """Latin letters in UTF-16 leave every other byte zero."""
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) * 4 > len(head) and min(even, odd) * 20 <= len(head):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
