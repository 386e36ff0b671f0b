"""Reading safetensors files a piece at a time. Nothing is mapped, so a file may be larger than memory.

The header is parsed here because `safe_open` gives no offsets. That can only map the whole file, which fails for one
larger than RAM plus swap, or read a whole tensor for any slice of it.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import BinaryIO, Protocol

import torch
from torch import Tensor, nn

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
            return parse_header(file, path.stat().st_size)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}. Check its permissions.") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is {_what_it_is(path, error)}.") from None


def parse_header(file: BinaryIO, size: int) -> Header:
    """The header of an open file of `size` bytes. Use `read_header` for a file that may be damaged."""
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


class Weights(Protocol):
    """A stored model, read one piece at a time under the names of its `state_dict`."""

    def keys(self) -> Collection[str]: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        """The tensor, or a part of it, on the CPU. Nothing stays in memory once the result is dropped."""


class TensorFile:
    """One file. It is open only during a read, so any thread or forked process may use this."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = read_header(path)
        self._modified = path.stat().st_mtime_ns

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        """The tensor, or a part of it. Only the rows that the part spans come from the disk."""
        shape = self.header.shapes[name]
        if not part:
            return self._numbers(name, 0, prod(shape)).reshape(shape)
        first, last, step = part[0].indices(shape[0])
        count, width = max(0, last - first), prod(shape[1:])
        rows = self._numbers(name, first * width, count * width).reshape(count, *shape[1:])
        wanted = rows[(slice(None, None, step), *part[1:])]
        return rows if wanted.shape == rows.shape else wanted.clone()  # A view would keep all of `rows` alive.

    def _numbers(self, name: str, first: int, count: int) -> Tensor:
        if (dtype := DTYPES.get(self.header.dtypes[name])) is None:
            raise UserError(
                f"{self.path} stores {name} as {self.header.dtypes[name]}, which cannot be read. "
                "Use an fp32, fp16 or bf16 version of it."
            )
        numbers = torch.empty(count, dtype=dtype, device="cpu")
        try:
            with self.path.open("rb") as file:
                file.seek(self.header.offsets[name] + first * dtype.itemsize)
                whole = file.readinto(numbers.view(torch.uint8).numpy().data) == numbers.nbytes
            touched = self.path.stat().st_mtime_ns != self._modified
        except OSError as error:
            raise UserError(f"{self.path} can no longer be read: {error}. Restore it, and run this again.") from None
        if not whole or (touched and read_header(self.path) != self.header):
            raise UserError(f"{self.path} changed while it was in use. Restore it, and run this again.")
        return numbers


class SafetensorsWeights:
    """The tensors of one or more files. Names that contain a word of `ignore` are left out."""

    def __init__(self, files: Iterable[Path], ignore: Collection[str] = ()) -> None:
        self.files = tuple(files)
        file_of = {name: file for file in map(TensorFile, self.files) for name in file.header.shapes}
        self._file_of = {name: file for name, file in file_of.items() if not any(word in name for word in ignore)}

    def keys(self) -> Collection[str]:
        return self._file_of.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._file_of[name].header.shapes[name]

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        return self._file_of[name].read(name, part)

    def elements(self) -> dict[str, int]:
        """How many numbers are stored in each dtype, under its safetensors name, such as `BF16`."""
        counts: Counter[str] = Counter()
        for name, file in self._file_of.items():
            counts[file.header.dtypes[name]] += prod(file.header.shapes[name])
        return counts


def linear_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """(out, in) of every linear layer, by the name of its weight."""
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear))
    return {f"{name}.weight": tuple(layer.weight.shape) for name, layer in layers}
