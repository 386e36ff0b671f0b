"""Reading text files as editors and spreadsheets save them."""

import logging
import math
import re
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from finetune.errors import UserError

log = logging.getLogger(__name__)

_UNICODE = ("ascii", "utf_8", "utf_16", "utf_32")  # the last two are known by their byte order mark
_MAX_CHAOS = 0.5  # the library's measure of garbled text: "20°C" has 0.5, and a Russian sentence read as cp1252 1 or 2
_CONTROL = re.compile("[\x00-\x08\x0e-\x19]")


class Decoded(NamedTuple):
    text: str  # with `\n` line ends
    notice: str | None  # what the user should know about how it was read, in words that follow "FILE is"


def read_text(path: Path) -> str:
    text, notice = decode(path.read_bytes(), str(path), remedy="Save it as UTF-8.")
    if notice:
        log.warning("%s is %s.", path, notice)
    return text


def decode(data: bytes, origin: str, *, encoding: str | None = None, remedy: str) -> Decoded:
    """Read `data` as Unicode if it is that, since folders mix files; otherwise as `encoding`, or as Western text.

    `origin` names the file in an error, and `remedy` ends the error.
    """
    # Left to its own threshold and ranking, the library drops valid UTF-8 such as "€5" for a tidier misreading.
    candidates = [*_UNICODE, encoding or "cp1252"]
    matches = list(from_bytes(data, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False))
    plain = [match for match in matches if not _CONTROL.search(str(match))]
    if matches and not plain:
        raise UserError(f"{origin} {_not_plain(str(matches[0]))}. {remedy}")
    match = min(plain, key=lambda match: match.encoding not in _UNICODE, default=None)
    is_guess = encoding is None and match == "cp1252"
    if match is None or (is_guess and match.chaos > _MAX_CHAOS):
        raise UserError(f"{origin} is not {encoding or 'UTF-8 or Western'} text. {remedy}")

    # Files that were joined keep their marks, and DOS tools end a file with Ctrl-Z.
    text = str(match).replace("\ufeff", "").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if is_guess:
        return Decoded(text, "not UTF-8, and read as Western text (cp1252)")
    if encoding and not encoding.startswith("utf") and match.encoding in _UNICODE and not text.isascii():
        return Decoded(text, f"valid Unicode, and read as such although `data.encoding` is {encoding}")
    return Decoded(text, None)


def _not_plain(text: str) -> str:
    control = next(_CONTROL.finditer(text))
    line = text.count("\n", 0, control.start()) + 1
    cause = f"has the control character {ord(control[0]):#04x} on line {line}, so it is not plain text"
    return f"{cause}, or it is UTF-16 without a byte order mark (utf-16-le)" if control[0] == "\0" else cause
