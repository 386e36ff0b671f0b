"""Running one rank's share of an update: forward and backward for each work item."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from finetune.core.batch import Batch
from finetune.core.seeding import derive_seed
from finetune.families.base import Family
from finetune.parallel.norms import scale_gradients_
from finetune.parallel.runtime import Runtime
from finetune.parallel.shards import reshard


@dataclass(frozen=True, kw_only=True)
class WorkItem:
    """One forward pass: a micro-batch, a chunk of one, or a filler."""

    batch: Batch
    weights: Tensor  # [B,1,F,H,W]: a sample's loss is the sum of its weighted errors, over all its chunks
    positions: tuple[int, ...]  # its samples' places in the update; a filler has none
    seed: int  # for dropout inside the model
    text_tokens: int | None = None  # of the longest caption, where the family knows

    def to(self, device: torch.device) -> "WorkItem":
        weights = self.weights.to(device, non_blocking=self.weights.is_pinned())
        return replace(self, batch=self.batch.to(device), weights=weights)


Groups = list[list[WorkItem]]  # every data rank has the same number of groups, of the same lengths
Score = Callable[[Tensor, WorkItem], Tensor]  # from a prediction to the scalar to differentiate
Around = Callable[[WorkItem, dict[str, Any]], AbstractContextManager[None]]  # a forward pass, given its arguments


class StopRequested(Exception):
    """Some rank was asked to stop, so all of them left the update between two passes."""


class Executor:
    def __init__(self, runtime: Runtime, family: Family, dtype: torch.dtype, around: Around, *, lora: bool) -> None:
        self.runtime, self.family, self.dtype, self.lora = runtime, family, dtype, lora
        self.current: WorkItem | None = None  # the last item that was begun
        self._around = around
        self._unfinished: set[nn.Module] = set()

    def train(self, model: nn.Module, groups: Groups, score: Score, stop: Callable[[], bool]) -> None:
        """Leave on the parameters the gradient of the sum of `score` over the items of all data ranks.

        Backward always runs, even on a NaN: skipping it on one rank would hang or corrupt the others.
        """
        if model in self._unfinished:
            self._discard_hidden_gradients(model, groups[0])
        model.train()
        self._unfinished.add(model)
        try:
            for index, group in enumerate(groups):
                if index and self.runtime.update_comm.any(stop()):
                    raise StopRequested
                with self._gradient_sync(model, last=index == len(groups) - 1):
                    self._run(model, group, score)
        finally:
            model.eval()
            reshard(model)
        self._unfinished.remove(model)
        # DDP and FSDP2 average over ranks. Undone here, in fp32: on the loss, it would change where fp16 overflows.
        if (averaged_over := self.runtime.layout.data_ranks * self.runtime.layout.context) > 1:
            scale_gradients_(model.parameters(), averaged_over)

    @torch.no_grad()
    def evaluate(self, model: nn.Module, groups: Groups, score: Score) -> None:
        """Call `score` on the prediction for each item."""
        for group in groups:
            self._run(model, group, score)
        reshard(model)

    def _run(self, model: nn.Module, group: list[WorkItem], score: Score) -> None:
        for item in group:
            self.current = item
            item = item.to(self.runtime.device)
            loss = score(self.family.unpack(self._call(model, item), item.batch), item)
            if torch.is_grad_enabled():
                self.runtime.accelerator.backward(loss)

    def _call(self, model: nn.Module, item: WorkItem, *carried: Tensor, **options: Any) -> Any:
        # Stages and context ranks hold different values and draw apart. Tensor ranks hold the same, and must agree.
        layout, rank = self.runtime.layout, self.runtime.rank
        torch.manual_seed(derive_seed(item.seed, layout.stage(rank), layout.context_rank(rank)))
        arguments = self.family.pack(item.batch, self.dtype)
        with self._around(item, arguments):
            return model(*carried, **arguments, **options)

    @contextmanager
    def _gradient_sync(self, model: Any, *, last: bool) -> Iterator[None]:
        if last:
            yield
        elif self.lora or not self.runtime.layout.fsdp:
            with self.runtime.accelerator.no_sync(model):
                yield
        else:
            # Without the reduce-scatter every rank would hold whole fp32 gradients. Only the replicas can wait.
            model.set_requires_all_reduce(False)
            try:
                yield
            finally:
                model.set_requires_all_reduce(True)

    def _discard_hidden_gradients(self, model: nn.Module, group: list[WorkItem]) -> None:
        """FSDP2 keeps deferred gradients out of reach until a synchronised backward hands them over."""
        if self.runtime.layout.fsdp:
            self._run(model, group[:1], lambda prediction, _: prediction.sum() * 0)
            model.zero_grad()
