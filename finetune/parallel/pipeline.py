"""The executor for pipeline parallelism, on `torch.distributed.pipelining`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from finetune.families.base import Family
from finetune.parallel.executor import Around, Executor, Score, WorkItem
from finetune.parallel.runtime import Runtime

_Specs = list[tuple[torch.Size, torch.dtype]]


class _Opaque(nn.Module):
    """Hides the model from torch's stage, which would clear its gradients and take over its gradient sync."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward


class PipelineExecutor(Executor):
    """Runs each group of items as one schedule. A schedule takes one shape, so an update has several."""

    def __init__(self, runtime: Runtime, family: Family, dtype: torch.dtype, around: Around, *, lora: bool) -> None:
        super().__init__(runtime, family, dtype, around, lora=lora)
        assert runtime.stage_group is not None
        self._group = runtime.stage_group
        self._stage, self._stages = self._group.rank(), self._group.size()
        self._specs: dict[tuple[Any, ...], _Specs] = {}

    def _run(self, model: nn.Module, group: list[WorkItem], score: Score) -> None:
        self.current = group[0]
        items = [item.to(self.runtime.device) for item in group]
        first, last = self._stage == 0, self._stage == self._stages - 1
        indices = torch.arange(len(items))  # the schedule deals these out, and each stage looks its item up

        def forward(*carried: Tensor, index: Tensor) -> Any:
            item = items[int(index)]
            output = self._call(model, item, *(() if first else carried))
            return self.family.unpack(output, item.batch) if last else output

        def loss(prediction: Tensor, index: Tensor) -> Tensor:
            return score(prediction, items[int(index)])

        # With the shapes stated, torch makes no trial pass through the blocks to find them.
        carried = tuple(
            torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
            for shape, dtype in self._carried(model, items[0])
        )
        stage = PipelineStage(
            _Opaque(forward),
            self._stage,
            self._stages,
            self.runtime.device,
            input_args=indices[:1] if first else carried,
            output_args=items[0].batch.target if last else carried,
            group=self._group,
        )
        # With fewer items than stages there is nothing for 1F1B to interleave, and the two orders are one.
        interleave = self.runtime.settings.pipeline_schedule == "1f1b" and len(items) >= self._stages
        schedule = (Schedule1F1B if interleave else ScheduleGPipe)(stage, len(items), loss_fn=loss, scale_grads=False)
        step = schedule.step if torch.is_grad_enabled() else schedule.eval
        step(*([indices] if first else []), target=indices, return_outputs=False, index=indices)

    def _carried(self, model: nn.Module, item: WorkItem) -> _Specs:
        """The shapes that travel between stages. The first stage finds them, once for each shape of item."""
        key = (model, item.batch.noisy.shape, item.batch.per_frame, item.text_tokens, model.training)
        if key not in self._specs:
            specs: list[Any] = [None]
            if self._stage == 0:
                with torch.no_grad():
                    specs = [[(tensor.shape, tensor.dtype) for tensor in self._call(model, item, entry_only=True)]]
            dist.broadcast_object_list(specs, group=self._group, group_src=0)
            self._specs[key] = specs[0]
        return self._specs[key]
