"""Reading text files as editors and spreadsheets save them."""

import codecs
import logging
from pathlib import Path

from finetune.errors import UserError

log = logging.getLogger(__name__)

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, *, encoding: str | None = None, remedy: str = "Save it as UTF-8.") -> str:
    """The file's text with `\\n` line ends. `remedy` ends the message if its encoding cannot be told."""
    data = path.read_bytes()
    encoding = encoding or next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not {encoding} text. {remedy}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
