"""The names of a table's columns and the values in its cells, as people and spreadsheets write them."""

import ast
import io
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from finetune.data.media.facts import Crop
from finetune.data.sources.json_text import parse_json
from finetune.data.sources.record import MAX_CAPTION, Extra, FrameRange, Unusable
from finetune.data.sources.source import Source, clean_caption

_MAX_ARRAY_BYTES = 1 << 30
_FORMULA = re.compile(r"'*[=+@-]")  # how a cell starts that a spreadsheet would compute


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_embedded(value: Any) -> bool:
    """Whether a cell holds a file itself, and not its path."""
    return isinstance(value.get("bytes") if isinstance(value, Mapping) else value, bytes | Image.Image)


def guard(text: str) -> str:
    """A CSV cell that a spreadsheet shows as text, and that `unguard` turns back."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def is_skipped(value: Any) -> bool:
    """Whether this cell of a `skip` column leaves its row out."""
    return not is_empty(value) and str(value).strip().lower() not in ("no", "false", "0", "0.0")


def read_captions(value: Any) -> tuple[str, ...]:
    """One caption or a list of them. `None`, `NA` and `007` are text like any other."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "['")) and len(value) <= MAX_CAPTION:
        # How JSON and pandas write a list into one cell.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            listed = _literal(value.strip())
            value = listed if isinstance(listed, list) and all(isinstance(item, str) for item in listed) else value
    items = [
        item for item in (value if isinstance(value, list | tuple | np.ndarray) else [value]) if not is_empty(item)
    ]
    if not all(isinstance(item, str | int | float) for item in items):
        raise Unusable("its caption is neither text nor a list of texts")
    return tuple(clean_caption(str(item)) for item in items)


def read_number(value: Any, column: str) -> float:
    text = str(value).strip().replace("\u2212", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise Unusable(f"its `{column}`, {text}, may hold a decimal or a thousands comma; write it with a point")
    with suppress(ValueError):
        number = float({"true": "1", "false": "0"}.get(text.lower(), text.replace(",", ".")))
        if abs(number) < 3e38:
            return number
    raise Unusable(f"its `{column}`, {text[:40]!r}, is not a finite number")


def read_seconds(value: Any, column: str) -> float | None:
    """Seconds, `m:ss` or `h:mm:ss.sss`."""
    if is_empty(value):
        return None
    text = str(value).strip()
    if clock := re.fullmatch(r"(?:(\d{1,4}):)?(\d{1,4}):(\d\d?(?:[.,]\d+)?)", text):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    if (seconds := read_number(text.removesuffix("s"), column)) < 0:
        raise Unusable(f"its `{column}`, {text}, is negative")
    return seconds


def read_crop(value: Any) -> Crop | None:
    """Raises ValueError unless it is `x:y:width:height`. Tools put a list of four numbers in at least three orders."""
    if is_empty(value):
        return None
    match = re.fullmatch(":".join([r"\s*(\d{1,6})\s*"] * 4), value) if isinstance(value, str) else None
    if not match or not (int(match[3]) and int(match[4])):
        raise ValueError(f"{str(value)[:40]!r} is not x:y:width:height")
    return Crop(*map(int, match.groups()))


def read_frames(start: Any, end: Any, pair: Any) -> FrameRange | None:
    """From two cells, or else from one that holds both. Raises ValueError unless they are frame numbers."""
    if is_empty(start) and is_empty(end):
        if is_empty(pair):
            return None
        numbers = re.split(r"\s*[,;]\s*|\s+", pair.strip("[]() ")) if isinstance(pair, str) else pair
        if not isinstance(numbers, list | tuple | np.ndarray):
            raise ValueError("it is not two numbers")
        start, end = numbers
    return FrameRange(0 if is_empty(start) else _frame_number(start), None if is_empty(end) else _frame_number(end))


def read_selection(cell: Callable[[str], Any], path: str, source: Source) -> tuple[FrameRange | None, Crop | None]:
    """The frame range and the crop of the row of `path`. `cell` gives the value for a key of `columns`."""
    frames, crop = None, None
    try:
        frames = read_frames(cell("start_frame"), cell("end_frame"), cell("cut"))
    except ValueError:
        source.notice(
            "its frame range is not used, since it is not whole numbers from 0 up, in `start_frame` and `end_frame` or "
            'as `cut: [start, end]`; the source\'s `columns: {start_frame: "", end_frame: ""}` ignores these columns',
            path,
        )
    try:
        crop = read_crop(cell("crop"))
    except ValueError:
        source.notice(
            "its `crop` is not used, since it is not x:y:width:height, such as 0:140:1920:800; the source's "
            '`columns: {crop: ""}` ignores the column',
            path,
        )
    return frames, crop


def read_extra(name: str, value: Any, base: str, source: Source) -> Extra:
    """A scalar; or an array, given as nested lists, as their JSON text, or as a `.npy` file's path or bytes."""
    if is_empty(value):
        raise Unusable(f"it has no `{name}`, which `data.extras` declares")
    if source.data.extras[name] == "scalar" and not _is_npy(value):
        return Extra(name, (), read_number(value, name))
    try:
        array = _array(value, name, base, source)
    except (OSError, ValueError, TypeError, EOFError, OverflowError) as error:
        detail = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise Unusable(f"its `{name}` is not an array of numbers: {detail}") from None
    if source.data.extras[name] == "scalar":
        return Extra(name, (), read_number(array.squeeze().tolist(), name))
    if not array.ndim or not array.size or not np.isfinite(array).all():
        raise Unusable(f"its `{name}` must hold a row of finite numbers for each frame")
    return Extra(name, array.shape, source.blobs.put(array.tobytes()))


def _frame_number(value: Any) -> int:
    # pandas writes 16.0 in a column that has a gap. But 1.000 may be a thousand.
    if not (match := re.fullmatch(r"(\d{1,9})(?:[.,]00?)?", str(value).strip())):
        raise ValueError(f"{str(value)[:40]!r} is not a frame number")
    return int(match[1])


def _literal(text: str) -> Any:
    with suppress(ValueError):
        return parse_json(text, "")[0][1]
    return ast.literal_eval(text)


def _is_npy(value: Any) -> bool:
    return isinstance(value, bytes) or (isinstance(value, str | os.PathLike) and str(value).lower().endswith(".npy"))


def _array(value: Any, name: str, base: str, source: Source) -> np.ndarray:
    if isinstance(value, bytes):
        value = np.load(io.BytesIO(value), allow_pickle=False)
    elif _is_npy(value):
        path, start = source.disk.resolve(str(value).strip(), base)
        source.notice_if_outside(path, start, base)
        if not os.path.isfile(path) or os.path.getsize(path) > _MAX_ARRAY_BYTES:
            raise ValueError(f"{source.shown(path)} is missing, or over the limit of 1 GB")
        value = np.array(np.load(path, mmap_mode="r", allow_pickle=False))
    elif isinstance(value, str):
        value = parse_json(value, name)[0][1]
    with np.errstate(over="ignore"):
        return np.asarray(value).astype("<f4")
