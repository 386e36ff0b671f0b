"""Reading safetensors files a piece at a time. Nothing is mapped, so a file may be larger than memory."""

from collections import Counter
from collections.abc import Collection, Iterable
from math import prod
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from finetune.errors import UserError
from finetune.weights.header import DTYPES, read_header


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
        homes = {name: file for file in map(TensorFile, self.files) for name in file.header.shapes}
        self._homes = {name: file for name, file in homes.items() if not any(word in name for word in ignore)}

    def keys(self) -> Collection[str]:
        return self._homes.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._homes[name].header.shapes[name]

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        return self._homes[name].read(name, part)

    def elements(self) -> dict[str, int]:
        """How many numbers are stored in each dtype, under its safetensors name, such as `BF16`."""
        counts: Counter[str] = Counter()
        for name, file in self._homes.items():
            counts[file.header.dtypes[name]] += prod(file.header.shapes[name])
        return counts


def linear_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """(out, in) of every linear layer, by the name of its weight."""
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear))
    return {f"{name}.weight": tuple(layer.weight.shape) for name, layer in layers}
