"""A few steps of an optimizer that is not ours, on small tensors, to learn before any weights load what it does.

It cannot prove an optimizer right. It finds the usual ways of being wrong in this loop, each of which would otherwise
show late or never: state that no checkpoint holds, random draws, a rate read only once, and sums across a shard.
"""

import inspect
import io
from collections.abc import Collection, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from finetune.config.training import OptimizerSettings, ParameterGroup
from finetune.core.seeding import generator
from finetune.errors import UserError
from finetune.optim.groups import Builder, GroupedOptimizer
from finetune.optim.lazy_state import LazyState

_MATRIX = (32, 256)  # large enough for 8-bit optimizers to quantise it
_STEPS = 4
_WHOLE, _HALVES = slice(None), (slice(None, 16), slice(16, None))


@dataclass(frozen=True)
class Findings:
    state_bytes: float  # for each trained number
    repeats: bool  # the same gradients give the same weights
    resumes: bool
    follows_schedule: bool
    elementwise: bool  # two halves of each tensor, stepped apart, end as the whole does


def dry_run(build: Builder, settings: OptimizerSettings, *, vectors: bool = False) -> Findings:
    """On the CPU, or on the accelerator for an optimizer that works only there."""
    accelerator = torch.accelerator.current_accelerator()
    errors = []
    for device in filter(None, [torch.device("cpu"), accelerator]):
        try:
            with redirect_stdout(io.StringIO()), torch.random.fork_rng(devices=[]):
                return _examine(build, settings, device, vectors)
        except UserError:
            raise
        except Exception as error:
            errors.append(error)
    raise UserError(
        f"{settings.name} fails in a dry run on small tensors: {type(errors[0]).__name__}: {errors[0]}. "
        "Check the keys of `optimizer` against its documentation, or choose another optimizer."
    ) from errors[0]


def check_dry_run(build: Builder, settings: OptimizerSettings, names: Collection[str], *, sharded: bool) -> None:
    found = dry_run(build, settings, vectors=any(name.endswith(".bias") for name in names))
    if not found.repeats:
        raise UserError(
            f"{settings.name} takes different steps from the same gradients, so replicas would drift apart and no "
            "resume would be exact. Switch off its random draws in `optimizer.args`, or choose another optimizer."
        )
    if not found.resumes:
        raise UserError(
            f"{settings.name} keeps state that no checkpoint would hold, so a resumed run would differ. Keep all that "
            "changes in its `state`, `param_groups` or `state_dict()`, or choose another optimizer."
        )
    varies = settings.schedule != "constant" or settings.warmup_steps or any(g.lr is not None for g in settings.groups)
    if varies and not found.follows_schedule:
        raise UserError(
            f"{settings.name} does not read its groups' `lr` at each step. Remove `optimizer.schedule`, "
            "`optimizer.warmup_steps` and the rates in `optimizer.groups`, or choose another optimizer."
        )
    if sharded and not found.elementwise:
        raise UserError(
            f"{settings.name} says that it is `elementwise`, but takes other steps on two halves of a tensor than on "
            "the whole. Start with accelerate_configs/ddp.yaml or on one GPU."
        )


class _Toy:
    """A matrix for each of the recipe's groups and one outside them, or some rows of each."""

    def __init__(
        self, build: Builder, settings: OptimizerSettings, device: torch.device, vectors: bool, rows: slice = _WHOLE
    ) -> None:
        groups: list[ParameterGroup] = []
        self._shapes: dict[str, tuple[int, ...]] = {"toy/weight": _MATRIX}
        for index, group in enumerate(settings.groups):
            groups.append(group.model_copy(update={"match": f"group{index}"}))
            self._shapes[f"toy/group{index}"] = _MATRIX
        if vectors:
            self._shapes["toy/bias"] = _MATRIX[:1]
        self._device, self._rows = device, rows
        self.lr = max(settings.lr or 0.0, 1e-3)  # a smaller step could round away
        self.weights = {name: nn.Parameter(0.1 * self._draw(name, "start")) for name in self._shapes}
        self.grouped = GroupedOptimizer(build, self.weights, settings.model_copy(update={"groups": groups}))
        _check_protocol(self.grouped.optimizer, settings.name)
        self.state = LazyState(self.grouped, "optimizer", "toy")

    def train(self, steps: range, share: float = 1.0) -> dict[str, Tensor]:
        for step in steps:
            for name, weight in self.weights.items():
                weight.grad = self._draw(name, "slope") + 0.5 * self._draw(name, step)
            self.grouped.step(share * self.lr)
        return _copies(self.weights)

    def restore(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.detach().copy_(weights[name])
        self.state.restore(_copies(state))

    def _draw(self, name: str, purpose: int | str) -> Tensor:
        """Later rows are larger, so that the halves have unlike statistics."""
        values = torch.randn(self._shapes[name], generator=generator(name, purpose), device="cpu")
        values[_HALVES[1]] *= 3
        return values[self._rows].to(self._device)


def _examine(build: Builder, settings: OptimizerSettings, device: torch.device, vectors: bool) -> Findings:
    def toy(rows: slice = _WHOLE) -> _Toy:
        return _Toy(build, settings, device, vectors, rows)

    before, after, both = range(_STEPS), range(_STEPS, 2 * _STEPS), range(2 * _STEPS)
    straight, resumed, slowed = toy(), toy(), toy()
    halfway, saved = straight.train(before), _copies(straight.state.tensors())
    expected = straight.train(after)
    resumed.restore(halfway, saved)
    repeats = _equal(slowed.train(before), halfway)
    halves = [toy(rows).train(both) for rows in _HALVES]
    joined = {name: torch.cat([half[name] for half in halves]) for name in expected}
    held = sum(tensor.nbytes for name, tensor in saved.items() if name.startswith("optimizer.") and tensor.ndim)
    return Findings(
        state_bytes=held / sum(map(torch.numel, expected.values())),
        repeats=repeats,
        resumes=_equal(resumed.train(after), expected),
        follows_schedule=not _equal(slowed.train(after, share=0.5), expected),
        elementwise=all((joined[n] - expected[n]).norm() <= 1e-3 * (expected[n] - halfway[n]).norm() for n in joined),
    )


def _check_protocol(optimizer: torch.optim.Optimizer, name: str) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UserError(
            f"{name} needs a closure, to compute the loss again within a step, and an update computes it once. "
            "Choose an optimizer that steps from one gradient."
        )
    if callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None)):
        raise UserError(
            f"{name} switches between weights to train and weights to use, as schedule-free optimizers do, so "
            "samples and exports would get the wrong ones. Use `adamw` or `prodigy`, with `train.ema` for an average."
        )


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _equal(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> bool:
    return all(torch.allclose(tensor, other[name], rtol=0, atol=0, equal_nan=True) for name, tensor in one.items())
