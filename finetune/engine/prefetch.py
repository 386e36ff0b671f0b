"""This rank's work for each step, prepared one step ahead on a thread."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from finetune.data import BatchSampler
from finetune.engine.executors import Groups
from finetune.engine.plan import Pass, Slot, Update, build_update, share_out, whose_turn
from finetune.engine.progress import Progress
from finetune.errors import UserError
from finetune.methods.batches import BatchBuilder, Drawn, longest_text
from finetune.methods.method import Method
from finetune.methods.work_item import Rng, WorkItem
from finetune.models.forwards import TensorWatch
from finetune.parallel.runtime import Runtime


class Prefetcher:
    def __init__(
        self, sampler: BatchSampler, builder: BatchBuilder, method: Method, runtime: Runtime, batches_per_step: int
    ) -> None:
        self._sampler, self._builder, self._method, self._runtime = sampler, builder, method, runtime
        self.batches_per_step = batches_per_step
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._ahead: dict[tuple[int, int, int], Future[tuple[Update, Groups]]] = {}

    def next(self, progress: Progress) -> tuple[Update, Groups]:
        """The update that follows `progress`. It does not advance it."""
        now = (progress.step + 1, progress.position, progress.first_epoch)
        then = (progress.step + 2, progress.position + self.batches_per_step, progress.first_epoch)
        ready = self._ahead.get(now) or self._thread.submit(self._prepare, *now)
        self._ahead = {then: self._thread.submit(self._prepare, *then)}
        return ready.result()

    def plan(self, step: int, position: int, first_epoch: int) -> Update:
        """The whole update, for all ranks."""
        family, role = self._builder.family, self._method.turn(step)
        if role not in (trained := [one.name for one in self._method.roles if one.trains]):
            raise UserError(f"The method's `turn` gives step {step} to {role!r}. It must be {' or '.join(trained)}.")
        batches = self._sampler.batches(position, self.batches_per_step, first_epoch)
        truncate = self._builder.settings.chunks is not None and self._runtime.settings.frame_sync == "truncate"
        return build_update(step, batches, whose_turn(family.denoisers, step), role, family, truncate=truncate)

    def work(self, update: Update, *, level: float | None = None) -> Groups:
        """This rank's share of any update. A fixed `level` is for the held-out loss, which no method changes."""
        layout, device, builder = self._runtime.layout, self._runtime.device, self._builder
        shares = share_out(update.slots, builder.settings.chunks, layout.data_ranks, layout.group_size)
        own = shares[layout.data_rank(self._runtime.rank)]
        drawn: dict[Slot, list[Drawn]] = {}
        for slot in {one.slot for passes in own for one in passes}:
            pairs = zip(slot.samples, slot.positions, strict=True)
            drawn[slot] = [builder.draw(sample, update.step, at, update.denoiser, level) for sample, at in pairs]
        groups = []
        for passes, together in zip(own, zip(*shares, strict=True), strict=True):
            # A group's passes must have one shape, so its longest caption counts for all.
            text_tokens = longest_text(sample for one in passes for sample in drawn[one.slot])
            items = [self._item(update, one, drawn[one.slot], text_tokens, weighted=level is None) for one in passes]
            if layout.fsdp:
                longest = max(one.shape[1] for group in together for one in group)
                items = [replace(item, longest=longest) for item in items]
            groups.append([self._through_method(item) for item in items] if level is None else items)
        if device.type not in ("cuda", "xpu"):
            return groups
        # Otherwise this thread would open a context on device 0 from every rank.
        with torch.accelerator.device_index(device.index):
            return [[item.map(torch.Tensor.pin_memory) for item in group] for group in groups]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _prepare(self, step: int, position: int, first_epoch: int) -> tuple[Update, Groups]:
        update = self.plan(step, position, first_epoch)
        return update, self.work(update)

    def _item(
        self, update: Update, one: Pass, samples: list[Drawn], text_tokens: int | None, *, weighted: bool
    ) -> WorkItem:
        slot = one.slot
        rng = Rng(seed=self._builder.seed, step=update.step, positions=slot.positions, frame=one.chunk.scored)
        bucket, frames = slot.samples[0].bucket, slot.size[0]
        item = self._builder.build(samples, one.chunk, frames, bucket, rng, filler=one.filler, weighted=weighted)
        item = replace(item, text_tokens=text_tokens)
        return _with_source_options(item, slot, update) if weighted else item

    def _through_method(self, item: WorkItem) -> WorkItem:
        conditions = TensorWatch(item.batch.conditions)
        prepared = self._method.prepare(item, item.rng)
        if not isinstance(prepared, WorkItem):
            raise UserError(f"A method's `prepare` must return the work item, not a {type(prepared).__name__}.")
        # The length of the item's text says nothing about other conditions.
        return prepared if conditions.unchanged(prepared.batch.conditions) else replace(prepared, text_tokens=None)


def _with_source_options(item: WorkItem, slot: Slot, update: Update) -> WorkItem:
    options = [sample.options for sample in slot.samples]
    if any(one.weight != 1 for one in options):
        item = replace(item, sample_weights=torch.tensor([float(one.weight) for one in options]))
    # Sharded ranks need equal numbers of passes, so one such sample gives all of the update a pass of the base model.
    if update.preserves:
        item = replace(item, preserved=torch.tensor([one.role == "preserve" for one in options]))
    return item
