"""This rank's work for each step, prepared one step ahead on a thread."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from finetune.data import BatchSampler
from finetune.engine.batches import BatchBuilder
from finetune.engine.plan import Update, build_update, share_out, whose_turn
from finetune.engine.progress import Progress
from finetune.parallel.executor import Groups, WorkItem
from finetune.parallel.runtime import Runtime


class Prefetcher:
    def __init__(self, sampler: BatchSampler, drawer: BatchBuilder, runtime: Runtime) -> None:
        self._sampler, self._drawer, self._runtime = sampler, drawer, runtime
        self.batches_per_step = int(drawer.recipe.train.batches_per_step)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="feed")
        self._ahead: dict[tuple[int, int, int], Future[tuple[Update, Groups]]] = {}

    def next(self, progress: Progress) -> tuple[Update, Groups]:
        """The update that follows `progress`. It does not advance it."""
        now = (progress.step + 1, progress.position, progress.first_epoch)
        then = (progress.step + 2, progress.position + self.batches_per_step, progress.first_epoch)
        ready = self._ahead.get(now) or self._thread.submit(self._prepare, *now)
        self._ahead = {then: self._thread.submit(self._prepare, *then)}
        return ready.result()

    def work(self, plan: Update, *, level: float | None = None) -> Groups:
        """This rank's share of any plan."""
        runtime, chunks = self._runtime, self._drawer.recipe.objective.chunks
        shares = share_out(plan.slots, chunks, runtime.layout.data_ranks, runtime.layout.group_size)
        groups = self._drawer.items(plan, shares[runtime.layout.data_rank(runtime.rank)], level=level)
        if runtime.device.type not in ("cuda", "xpu"):
            return groups
        # Otherwise this thread would open a context on device 0 from every rank.
        with torch.accelerator.device_index(runtime.device.index):
            return [[_pinned(item) for item in group] for group in groups]

    def plan(self, step: int, position: int, first_epoch: int) -> Update:
        recipe, family = self._drawer.recipe, self._drawer.family
        return build_update(
            step,
            self._sampler.batches(position, self.batches_per_step, first_epoch),
            whose_turn(family.denoisers, step),
            family.geometry,
            truncate=recipe.objective.chunks is not None and recipe.parallel.frame_sync == "truncate",
        )

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _prepare(self, step: int, position: int, first_epoch: int) -> tuple[Update, Groups]:
        plan = self.plan(step, position, first_epoch)
        return plan, self.work(plan)


def _pinned(item: WorkItem) -> WorkItem:
    return replace(item, batch=item.batch.map(torch.Tensor.pin_memory), weights=item.weights.pin_memory())
