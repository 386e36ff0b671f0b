"""Scoring predictions, and adding the scores up over chunks and ranks with one transfer from the device."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import fsum, isfinite
from typing import Any

import torch
from torch import Tensor

from finetune.methods.custom import Functions
from finetune.parallel.executor import WorkItem
from finetune.parallel.runtime import Runtime


@dataclass
class Tally:
    """The same on all ranks. Losses and levels are by position in the update."""

    losses: dict[int, float] = field(default_factory=dict)
    levels: dict[int, float] = field(default_factory=dict)  # the mean over a sample's scored frames
    values: dict[str, float] = field(default_factory=dict)

    @property
    def loss(self) -> float:
        return sum(self.losses.values()) / len(self.losses)

    @property
    def culprits(self) -> set[int]:
        return {position for position, loss in self.losses.items() if not isfinite(loss)}


class Scorer:
    """The `score` of one pass over an update's items."""

    def __init__(self, functions: Functions, scale: float = 1.0) -> None:
        self._functions, self._scale = functions, scale
        self._items: list[tuple[tuple[int, ...], list[str]]] = []
        self._numbers: list[Tensor] = []

    def __call__(self, prediction: Tensor, item: WorkItem) -> Tensor:
        if not item.positions:
            return prediction.float().sum() * 0.0
        errors, values = self._functions.errors(prediction.float(), item.batch)
        losses = (errors * item.weights).flatten(1).sum(1)
        scored = ~item.batch.given
        self._items.append((item.positions, list(values)))
        self._numbers += [losses.detach(), (item.batch.levels * scored).sum(1), scored.sum(1).float()]
        self._numbers += [value.to(losses.device)[None] for value in values.values()]
        return losses.sum() * self._scale

    def tally(self, runtime: Runtime, norm: Tensor | None = None) -> tuple[Tally, float]:
        """The totals over all ranks, and the value of `norm`, which rides along on the one host sync."""
        norm = torch.zeros(()) if norm is None else norm
        numbers = iter(torch.cat([part.to(runtime.device) for part in (norm[None], *self._numbers)]).tolist())
        norm_value = next(numbers)
        rows = []
        for positions, names in self._items:
            losses, levels, frames = ([next(numbers) for _ in positions] for _ in range(3))
            values = {name: next(numbers) for name in names}
            rows += [(*row, values) for row in zip(positions, losses, levels, frames, strict=True)]
        shares = runtime.update_comm.each(lambda: (rows if runtime.layout.reports(runtime.rank) else [], norm_value))
        # Rank 0's norm decides for all, so that not even a rounding difference can split them.
        return _add_up([row for share, _ in shares for row in share]), shares[0][1]


def _add_up(rows: list[Any]) -> Tally:
    by_position, by_name = defaultdict(list), defaultdict(list)
    for position, loss, level, frames, values in rows:
        by_position[position].append((loss, level, frames))
        for name, value in values.items():
            by_name[name].append(value)
    tally = Tally(values={name: sum(values) / len(values) for name, values in by_name.items()})
    for position in sorted(by_position):
        losses, levels, frames = zip(*by_position[position], strict=True)
        tally.losses[position] = sum(losses)
        tally.levels[position] = fsum(levels) / max(1.0, fsum(frames))
    return tally
