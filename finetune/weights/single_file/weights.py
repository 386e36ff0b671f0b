"""A single file, read as if it were the component's folder in a diffusers pipeline."""

from collections import Counter
from collections.abc import Collection
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.weights.header import read_header
from finetune.weights.single_file.matching import find_layout, needed_shapes
from finetune.weights.single_file.scales import FP8, scale_name
from finetune.weights.tensors import SafetensorsWeights


class _Piece(NamedTuple):
    """Rows `start` to `stop` of a model's tensor are in the file's tensor `stored`, from row `offset` on."""

    start: int
    stop: int
    stored: str
    offset: int


class SingleFileWeights(SafetensorsWeights):
    """Renames, splits and dequantises only the rows that are asked for. fp8 comes out as fp32, which is exact."""

    def __init__(self, path: Path, model: Any, origin: str) -> None:
        """`model` is the component on the meta device. Raises a UserError if the file holds anything else."""
        self.path = path
        self.header = read_header(path)
        self._shapes = needed_shapes(model)
        self._pieces: dict[str, list[_Piece]] = {name: [] for name in self._shapes}
        for stored, pieces in find_layout(path, self.header, model, origin).items():
            offset = 0
            for name, start, stop in pieces:
                self._pieces[name].append(_Piece(start, stop, stored, offset))
                offset += stop - start
        super().__init__([path])

    def keys(self) -> Collection[str]:
        return self._shapes.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        shape, pieces = self._shapes[name], sorted(self._pieces[name])
        if not shape:
            return super().read(pieces[0].stored).float().reshape(())
        first, last, step = (part[0] if part else slice(None)).indices(shape[0])
        blocks = []
        for start, stop, stored, offset in pieces:
            low, high = max(first, start), min(last, stop)
            if low < high:
                blocks.append(self._rows(stored, slice(low - start + offset, high - start + offset), part[1:]))
        # An empty part, as a rank's share of a small tensor can be, still has the dtype and width of the others.
        blocks = blocks or [self._rows(pieces[0].stored, slice(0, 1), part[1:])[:0]]
        tensor = torch.cat(blocks) if len(blocks) > 1 else blocks[0]
        return tensor.reshape(tensor.shape[: len(shape)])[::step].contiguous()

    def elements(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for name, pieces in self._pieces.items():
            dtype = self.header.dtypes[pieces[0].stored]
            counts["F32" if dtype in FP8 else dtype] += prod(self._shapes[name])
        return counts

    def _rows(self, stored: str, rows: slice, rest: tuple[slice, ...]) -> Tensor:
        tensor = super().read(stored, (rows, *rest))
        if name := scale_name(stored, self.header):
            scale = super().read(name).float().flatten()
            return tensor.float().mul_(
                (scale if len(scale) == 1 else scale[rows]).reshape(-1, *[1] * (tensor.ndim - 1))
            )
        return tensor.float() if self.header.dtypes[stored] in FP8 else tensor
