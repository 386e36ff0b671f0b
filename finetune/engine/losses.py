"""Adding the losses up over chunks and ranks with one transfer from the device."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import fsum, isfinite
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from finetune.core.audio import AUDIO
from finetune.core.batch import VIDEO
from finetune.errors import UserError
from finetune.methods.method import Loss
from finetune.methods.work_item import WorkItem
from finetune.parallel.runtime import Runtime


@dataclass
class Losses:
    """The same on all ranks. Losses and levels are by position in the update."""

    by_position: dict[int, float] = field(default_factory=dict)
    levels: dict[int, float] = field(default_factory=dict)  # the mean over a sample's scored frames
    values: dict[str, float] = field(default_factory=dict)
    # In a run with sound: `video` and `audio`, without any weight. A silent sample has no place in the second.
    by_stream: dict[str, dict[int, float]] = field(default_factory=dict)

    @property
    def mean(self) -> float:
        return sum(self.by_position.values()) / len(self.by_position)

    @property
    def culprits(self) -> set[int]:
        return {position for position, loss in self.by_position.items() if not isfinite(loss)}

    def of_stream(self, name: str) -> list[float | None] | None:
        """One for each sample. None in a run without sound."""
        return [self.by_stream[name].get(position) for position in self.by_position] if self.by_stream else None


class LossRecorder:
    """Keeps the losses of one rank's work items on the device, until all of them are done."""

    def __init__(self, scale: float = 1.0) -> None:
        self._scale = scale
        self._items: list[tuple[tuple[int, ...], tuple[bool, ...], list[str]]] = []
        self._numbers: list[Tensor] = []

    def add(self, item: WorkItem, loss: Loss) -> Tensor:
        """Returns the scalar to differentiate."""
        losses = _checked(loss, item)
        if item.filler:
            return losses.sum() * 0.0
        if item.sample_weights is not None:
            losses = losses * item.sample_weights
        scored = ~item.batch.given
        self._items.append((item.rng.positions, item.batch.silent, [str(name) for name in loss.values]))
        self._numbers += [losses.detach(), (item.batch.levels * scored).sum(1), scored.sum(1).float()]
        self._numbers += [_by_sample(name, value, len(losses)).to(losses.device) for name, value in loss.values.items()]
        return losses.sum() * self._scale

    def totals(self, runtime: Runtime, norm: Tensor | None = None) -> tuple[Losses, float]:
        """The totals over all ranks, and the value of `norm`, which rides along on the one host sync."""
        norm = torch.zeros(()) if norm is None else norm
        numbers = iter(torch.cat([part.to(runtime.device) for part in (norm[None], *self._numbers)]).tolist())
        norm_value = next(numbers)
        rows = []
        for positions, silent, names in self._items:
            losses, levels, frames = ([next(numbers) for _ in positions] for _ in range(3))
            columns = {name: [next(numbers) for _ in positions] for name in names}
            for index, position in enumerate(positions):
                values = {name: column[index] for name, column in columns.items()}
                if silent and silent[index]:
                    values.pop(AUDIO, None)
                rows.append((position, losses[index], levels[index], frames[index], values, bool(silent)))
        shares = runtime.update_comm.each(lambda: (rows if runtime.layout.reports(runtime.rank) else [], norm_value))
        # Rank 0's norm decides for all, so that not even a rounding difference can split them.
        return _add_up([row for share, _ in shares for row in share]), shares[0][1]


def _checked(loss: object, item: WorkItem) -> Tensor:
    count = len(item.rng.positions)
    if not isinstance(loss, Loss) or not isinstance(loss.per_sample, Tensor):
        raise UserError("A method's `loss` must return `finetune.methods.Loss(per_sample)`, with a tensor inside.")
    if loss.per_sample.shape != (count,):
        raise UserError(
            f"The method's loss has the shape {list(loss.per_sample.shape)}. It must have one value for each sample, "
            f"[{count}]: the engine averages them, since a rank holds only some. `item.mean(errors)` gives that."
        )
    if torch.is_grad_enabled() and not loss.per_sample.requires_grad:
        remedy = "Treat a filler like any item: all ranks need the same passes." if item.filler else "Do not detach it."
        raise UserError(f"The method's loss depends on no prediction of the role whose turn it is. {remedy}")
    return loss.per_sample.float()


def _by_sample(name: str, value: Any, count: int) -> Tensor:
    """[B]. Where a value is not one for each sample already, all get its mean."""
    try:
        numbers = torch.as_tensor(value).detach().float()
        return numbers if numbers.shape == (count,) else numbers.mean().expand(count)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"The custom loss named a {type(value).__name__} as {name!r}. Give a number or a tensor."
        ) from None


def _add_up(rows: list[Any]) -> Losses:
    by_position, by_name = defaultdict(list), defaultdict(list)
    by_stream: dict[str, dict[int, float]] = {VIDEO: {}, AUDIO: {}}
    for position, loss, level, frames, values, with_sound in sorted(rows, key=itemgetter(0)):
        by_position[position].append((loss, level, frames))
        for name, value in values.items():
            by_name[name].append(value)
            if with_sound and name in by_stream:
                by_stream[name][position] = by_stream[name].get(position, 0.0) + value
    totals = Losses(values={name: sum(values) / len(values) for name, values in by_name.items()})
    totals.by_stream = by_stream if by_stream[VIDEO] else {}
    for position in by_position:
        losses, levels, frames = zip(*by_position[position], strict=True)
        totals.by_position[position] = sum(losses)
        totals.levels[position] = fsum(levels) / max(1.0, fsum(frames))
    return totals
