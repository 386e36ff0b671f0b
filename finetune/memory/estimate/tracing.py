"""One forward and backward pass of a denoiser on fake tensors, and the memory that it takes above the weights."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from finetune.config.training import TrainSettings
from finetune.core.batch import VIDEO, Batch, Tensors
from finetune.core.tuning import Redundancy
from finetune.families.base import Family
from finetune.memory.estimate.fake_tensors import FakeTensors, GpuCasts
from finetune.methods.roles import unpack_streams
from finetune.models.fast_path import install_fast_path, shortened, timestep_span
from finetune.models.meta import DTYPES
from finetune.models.recompute import last_block_mode, recomputed
from finetune.parallel.context import split_tokens_alone
from finetune.parallel.layout import Layout

_LEADING = 2  # The first block of a kind may need no gradient for its input, so the second is the typical one.


@dataclass(frozen=True)
class Trace:
    """Bytes."""

    peak: int
    kept: tuple[int, ...]  # by each block, from the forward pass to the backward pass
    carried: int  # from one block to the next
    batch: int

    def towards(self, other: "Trace", share: float) -> "Trace":
        def between(own: int, theirs: int) -> int:
            return round(own + share * (theirs - own))

        return Trace(
            peak=between(self.peak, other.peak),
            kept=tuple(map(between, self.kept, other.kept)),
            carried=between(self.carried, other.carried),
            batch=between(self.batch, other.batch),
        )

    def ending_as(self, faster: "Trace", count: int) -> "Trace":
        """With its last `count` blocks in a faster mode.

        The peak is then where the backward pass begins, or else among the earlier blocks, and so no higher than before.
        """
        kept = self.kept[:-count] + faster.kept[-count:]
        return replace(self, peak=max(self.peak, faster.peak - sum(faster.kept) + sum(kept)), kept=kept)


class Tracer:
    """Of each series of like blocks only the first two and the last run. The others count as the second does.

    Memory is linear in the number of blocks passed, so its peak lies in one of those that run.
    """

    def __init__(
        self,
        model: nn.Module,
        family: Family,
        train: TrainSettings,
        layout: Layout,
        fakes: FakeTensors,
        *,
        offloads: bool,
        guided: bool,
        gpu: bool,
    ) -> None:
        """`guided`: whether a pass without gradients comes first, as with `objective.guidance`."""
        self._guided = guided
        self._model, self._family, self._fakes = model.train(), family, fakes
        self._last_mode = partial(last_block_mode, layout=layout, offloads=offloads)
        self._dtype, self._context = DTYPES[train.precision], layout.context
        self._fast_path = install_fast_path(model, family) if train.tuning else None
        self._casts: Callable[[], Any] = GpuCasts if gpu and self._dtype != torch.float32 else nullcontext
        self._series = like_blocks(family, model)
        self._forwards = {block: self._with_casts(block.forward) for series in self._series for block in series}
        self._calls: dict[nn.Module, Callable[..., Any]] = {}  # what each block does in this trace
        for block in self._forwards:
            block.forward = partial(self._call, block)
        if layout.context > 1 and (split := family.context_split(model)):
            split_tokens_alone(model, split, layout.context)
        self._gradient_share, self._kept, self._carried = 0.0, [0], 0
        self._entered: int | None = None  # live bytes before the previous block, if it ran
        self._output: Any = None
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._take_gradient)

    def trace(self, batch: Batch, mode: str, gradient_share: float) -> Trace:
        """`gradient_share` of each fp32 gradient stays once it is made, and is part of the peak."""
        self._gradient_share, self._carried = gradient_share, 0
        for series in self._series:
            for index, block in enumerate(series):
                last = block is self._series[-1][-1]
                forward = recomputed(self._forwards[block], self._last_mode(mode) if last else mode)
                skipped = _LEADING <= index < len(series) - 1
                self._calls[block] = partial(self._skip, block) if skipped else partial(self._run, forward)
        streams = [vars(stream) for stream in (batch, *batch.streams.values())]
        size = sum(tensor.nbytes for tensor in tree_leaves(streams) if isinstance(tensor, Tensor))
        self._fakes.forget()
        with self._fakes:
            self._loss(batch).backward()
        return Trace(self._fakes.peak, tuple(self._kept), self._carried, size)

    def _loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            null = self._predict(batch) if self._guided else {}
        predictions, streams = self._predict(batch), {VIDEO: batch, **batch.streams}
        predictions |= {name: torch.lerp(one, predictions[name], 0.5) for name, one in null.items()}
        errors = ((one - streams[name].target).square() * streams[name].mask for name, one in predictions.items())
        return torch.stack([error.sum() for error in errors]).sum()

    def _predict(self, batch: Batch) -> Tensors:
        self._kept = []
        arguments = self._family.pack(batch, self._dtype)
        if self._fast_path:
            span = timestep_span(batch, self._family.geometry, self._context)
            arguments = shortened(self._fast_path, arguments, Redundancy(text=None, span=span))
        with torch.autocast("cpu", self._dtype, enabled=self._dtype != torch.float32), self._casts():
            output = self._model(**arguments)
        self._output = None
        return unpack_streams(self._family, output, batch)

    def _with_casts(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def cast(*args: Any, **kwargs: Any) -> Any:
            with self._casts():  # Recomputation runs outside of the model's own forward pass.
                return forward(*args, **kwargs)

        return cast

    def _call(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._calls[block](*args, **kwargs)

    def _run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._output = None  # If the model has let go of it, freeing it must not count in this block's favour.
        self._entered = before = self._fakes.live
        self._output = forward(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(self._output) if isinstance(leaf, Tensor)]
        self._carried = max(self._carried, sum(tensor.nbytes for tensor in outputs))
        self._kept.append(self._fakes.live - before if any(tensor.requires_grad for tensor in outputs) else 0)
        return self._output

    def _skip(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._output
        if self._entered is not None:  # Only now has the previous block's input been freed, unless it was kept.
            self._kept[-1], self._entered = max(0, self._fakes.live - self._entered), None
        kept, gradients = self._kept[-1], sum(map(self._gradient, block.parameters()))
        self._kept.append(kept)
        self._fakes.add(kept)
        needed = [leaf for leaf in tree_leaves(self._output) if isinstance(leaf, Tensor) and leaf.requires_grad]
        if needed:
            needed[0].register_hook(lambda _: self._fakes.add(gradients - kept))
        return self._output

    def _gradient(self, parameter: Tensor) -> int:
        return round(4 * parameter.numel() * self._gradient_share) if parameter.requires_grad else 0

    def _take_gradient(self, parameter: Tensor) -> None:
        parameter.grad = None
        self._fakes.add(self._gradient(parameter))


def like_blocks(family: Family, model: nn.Module) -> list[list[nn.Module]]:
    return [list(series) for _, series in groupby(family.blocks(model), _kind)]


def _kind(block: nn.Module) -> tuple[Any, ...]:
    return type(block), [(name, value.shape, value.requires_grad) for name, value in block.named_parameters()]
