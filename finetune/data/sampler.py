"""The order of training: an endless stream of epochs, as a pure function of the samples and the seed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from finetune.core.geometry import Size
from finetune.data.sample import Bucket, Sample
from finetune.data.table import Samples


@dataclass(frozen=True)
class MicroBatch:
    bucket: Bucket
    samples: tuple[Sample, ...]  # fewer than the bucket's batch size where the bucket does not divide


class BatchSampler:
    """Each epoch holds every sample once, in micro-batches of one bucket each.

    With `group`, each run of that many micro-batches in the stream holds lengths that are as alike as they can be.
    Given the `cost` of a sample of each size, it is their costs that are alike.
    """

    def __init__(
        self, samples: Iterable[Sample], seed: int, group: int = 1, cost: Callable[[Size], int] | None = None
    ) -> None:
        self._seed, self.group, self._cost = seed, group, cost
        ordered = Samples.of(samples).in_content_order()
        if not ordered:
            raise ValueError("A sampler needs at least one sample.")
        self._table = table = ordered.table
        numbers = table.bucket[ordered.rows]
        self._rows = {b: ordered.rows[numbers == table.facts.buckets.index(b)] for b in sorted(ordered.buckets)}
        # With the buckets' rows laid end to end, micro-batch `i` lies between bounds `i` and `i + 1`.
        bounds, start = [], 0
        for bucket, rows in self._rows.items():
            bounds.append(np.arange(start, start + len(rows), bucket.batch_size, dtype=np.int32))
            start += len(rows)
        self._bounds = np.concatenate([*bounds, [start]], dtype=np.int32)
        self._batch_counts = [len(starts) for starts in bounds]
        self.batches_per_epoch = sum(self._batch_counts)
        self._epoch = lru_cache(maxsize=2)(self._arrange)

    def batches(self, start: int, count: int, first_epoch: int = 0) -> list[MicroBatch]:
        """Items `start` to `start + count` of the stream whose epochs are numbered from `first_epoch`."""
        found: list[MicroBatch] = []
        while len(found) < count:
            passed, place = divmod(start + len(found), self.batches_per_epoch)
            lead = -passed * self.batches_per_epoch % self.group
            rows, batches = self._epoch(first_epoch + passed, lead)
            for batch in batches[place : place + count - len(found)].tolist():
                samples = tuple(map(self._table.sample, rows[self._bounds[batch] : self._bounds[batch + 1]].tolist()))
                found.append(MicroBatch(samples[0].bucket, samples))
        return found

    def _arrange(self, epoch: int, lead: int) -> tuple[np.ndarray, np.ndarray]:
        """One epoch: the rows, mixed within each bucket, and the order of the micro-batches.

        Its first `lead` micro-batches complete the group that the last epoch left open.
        """
        # NumPy promises that raw bits stay the same across releases, which it does not for its shuffles.
        bits = np.random.PCG64([self._seed, epoch])

        def order(count: int) -> np.ndarray:
            return np.argsort(bits.random_raw(count), kind="stable").astype(np.int32)

        rows = np.concatenate([held[order(len(held))] for held in self._rows.values()])
        batches = order(self.batches_per_epoch)
        if self.group > 1:
            whole = batches[lead : lead + max(0, len(batches) - lead) // self.group * self.group]
            groups = whole[np.argsort(self._likeness()[whole], kind="stable")].reshape(-1, self.group)
            whole[:] = groups[order(len(groups))].ravel()
        return rows, batches

    def _likeness(self) -> np.ndarray:
        """For each micro-batch, the number by which groups are sorted."""
        if self._cost is None:
            return np.repeat([bucket.frames for bucket in self._rows], self._batch_counts)
        costs = [float(self._cost(bucket.size)) for bucket in self._rows]
        return np.repeat(costs, self._batch_counts) * np.diff(self._bounds)
