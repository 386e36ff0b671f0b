"""The header of a safetensors file, and what a file is if it has none.

It is parsed here because `safe_open` gives no offsets. That can only map the whole file, which fails for one larger
than RAM plus swap, or read a whole tensor for any slice of it.
"""

import json
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import BinaryIO

import torch

from finetune.errors import UserError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}

_LONGEST_HEADER = 10**8  # bytes; the format's own limit
_PICKLE = "a pickled PyTorch checkpoint, which can run code when it is opened. Use a .safetensors version of it"
_OTHER_FILES = {
    b"GGUF": "a GGUF file, whose block-quantised weights cannot be trained from. Use an fp16, bf16 or fp8 .safetensors",
    b"PK\x03\x04": _PICKLE,
    **{bytes([0x80, protocol]): _PICKLE for protocol in range(2, 6)},
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself",
    b"<": "a web page, not the weights. Download the file itself, signed in if the model is gated",
}


@dataclass(frozen=True)
class Header:
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]  # in safetensors' words: F32, BF16, F8_E4M3
    offsets: dict[str, int]  # of each tensor's first byte in the file
    metadata: dict[str, str]


def read_header(path: Path) -> Header:
    """Reads no tensor. Raises a UserError that says what the file looks like, unless it is whole safetensors."""
    if not path.is_file():
        raise UserError(f"{path} is {'a folder' if path.is_dir() else 'missing'}. Name a .safetensors file.")
    try:
        with path.open("rb") as file:
            return _parse(file, path.stat().st_size)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}. Check its permissions.") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is {_what_it_is(path, error)}.") from None


def _parse(file: BinaryIO, size: int) -> Header:
    length = int.from_bytes(file.read(8), "little")
    if length > min(size - 8, _LONGEST_HEADER):
        raise ValueError("its header is cut short")
    entries = json.loads(file.read(length))
    metadata = {key: str(value) for key, value in (entries.pop("__metadata__", None) or {}).items()}
    shapes = {name: tuple(entries[name]["shape"]) for name in sorted(entries)}
    dtypes = {name: entry["dtype"] for name, entry in entries.items()}
    offsets, end = {}, 0
    for (start, stop), name in sorted((entry["data_offsets"], name) for name, entry in entries.items()):
        counts = all(type(number) is int and number >= 0 for number in (start, stop - start, *shapes[name]))
        dtype = DTYPES.get(dtypes[name])  # Another is refused by whoever needs the tensor.
        if not counts or start != end or (dtype and stop - start != prod(shapes[name]) * dtype.itemsize):
            raise ValueError(f"its header misplaces {name}")
        offsets[name], end = 8 + length + start, stop
    if 8 + length + end != size:
        raise ValueError(f"its header is for {8 + length + end:,}")
    return Header(shapes, dtypes, offsets, metadata)


def _what_it_is(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        start = file.read(32)
    if len(start) < 9 or start[8:10] == b'{"':
        size = path.stat().st_size
        return f"a truncated or damaged safetensors file of {size:,} bytes ({error}). Download it again"
    known = (words for mark, words in _OTHER_FILES.items() if start.startswith(mark))
    return next(known, "not a safetensors file. Name one that is")
