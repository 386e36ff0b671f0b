"""Pipeline parallelism, on `torch.distributed.pipelining`: a model cut down to one stage, and the stages' schedule."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from finetune.core.splits import PipelineSplit
from finetune.parallel.runtime import Runtime

Specs = list[tuple[torch.Size, torch.dtype]]  # of the tensors that travel between stages


def cut_stage(model: nn.Module, split: PipelineSplit, stage: int, stages: int) -> None:
    """Remove the other stages' parts, keeping every name, and give the model a stage's `forward`.

    That takes the tensors of the stage before, if any, and the usual keyword arguments. With `entry_only`, the first
    stage stops before its blocks, which shows the shapes that will travel.
    """
    first, last = stage == 0, stage == stages - 1
    blocks = list(getattr(model, split.blocks))
    own = range(len(blocks) * stage // stages, len(blocks) * (stage + 1) // stages)
    setattr(model, split.blocks, nn.ModuleDict({str(index): blocks[index] for index in own}))
    for name in (() if first else split.first) + (() if last else split.last):
        setattr(model, name, None)

    def forward(*carried: Tensor, entry_only: bool = False, **arguments: Any) -> Any:
        if first:
            carried = split.enter(model, arguments)
        if not entry_only:
            carried = split.run(model, list(getattr(model, split.blocks).values()), carried, arguments)
        return split.leave(model, carried, arguments) if last else tuple(tensor.contiguous() for tensor in carried)

    model.forward = forward


class Stage:
    """This rank's place in its pipeline. All stages make the same calls."""

    def __init__(self, runtime: Runtime) -> None:
        assert runtime.stage_group is not None
        self._runtime, self._group = runtime, runtime.stage_group
        self.is_first, self.is_last = self._group.rank() == 0, self._group.rank() == self._group.size() - 1
        self._specs: dict[Hashable, Specs] = {}

    def specs(self, key: Hashable, enter: Callable[[], tuple[Tensor, ...]]) -> Specs:
        """Once for each `key`, the first stage calls `enter`, and tells the others what it made."""
        if key not in self._specs:
            specs: list[Any] = [None]
            if self.is_first:
                with torch.no_grad():
                    specs = [[(tensor.shape, tensor.dtype) for tensor in enter()]]
            dist.broadcast_object_list(specs, group=self._group, group_src=0)
            self._specs[key] = specs[0]
        return self._specs[key]

    def run(self, forward: Callable[[int, tuple[Tensor, ...]], Any], count: int, specs: Specs) -> None:
        """Run `count` micro-batches of one shape, forward and, if gradients are on, backward.

        `forward` takes a micro-batch's index and what the stage before made of it. On the last it returns the loss.
        """
        indices = torch.arange(count)  # the schedule deals these out, in place of the micro-batches

        def call(*carried: Tensor, index: Tensor) -> Any:
            output = forward(int(index), () if self.is_first else carried)
            return output[None] if self.is_last else output

        # With the shapes stated, torch makes no trial pass through the blocks to find them.
        carried = tuple(torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape, dtype in specs)
        stage = PipelineStage(
            _Opaque(call),
            self._group.rank(),
            self._group.size(),
            self._runtime.device,
            input_args=indices[:1] if self.is_first else carried,
            output_args=torch.empty(1, device="meta") if self.is_last else carried,
            group=self._group,
        )
        # With fewer micro-batches than stages there is nothing for 1F1B to interleave, and the two orders are one.
        interleave = self._runtime.settings.pipeline_schedule == "1f1b" and count >= self._group.size()
        kind = Schedule1F1B if interleave else ScheduleGPipe
        schedule = kind(stage, count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
        step = schedule.step if torch.is_grad_enabled() else schedule.eval
        step(*([indices] if self.is_first else []), target=indices, return_outputs=False, index=indices)


class _Opaque(nn.Module):
    """Hides the model from torch's stage, which would clear its gradients and take over its gradient sync."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward
