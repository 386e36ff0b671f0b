"""The order of training: an endless stream of epochs, as a pure function of the samples and the seed."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np

from finetune.data.sample import Bucket, Sample


@dataclass(frozen=True)
class MicroBatch:
    bucket: Bucket
    samples: tuple[Sample, ...]  # fewer than the bucket's batch size where the bucket does not divide


def content_order(samples: Iterable[Sample]) -> list[Sample]:
    """Sorted by what they hold, so that renaming files or listing them another way leaves a run as it was."""
    return sorted(samples, key=lambda sample: sample.sort_key)


class BatchSampler:
    """Each epoch holds every sample once, in micro-batches of one bucket each.

    With `group`, each run of that many micro-batches in the stream holds lengths that are as alike as they can be.
    """

    def __init__(self, samples: Iterable[Sample], seed: int, group: int = 1) -> None:
        self._seed, self._group = seed, group
        self._buckets: dict[Bucket, list[Sample]] = {}
        for sample in content_order(samples):
            self._buckets.setdefault(sample.bucket, []).append(sample)
        if not self._buckets:
            raise ValueError("A sampler needs at least one sample.")
        self.batches_per_epoch = sum(ceil(len(held) / bucket.batch_size) for bucket, held in self._buckets.items())
        self._epoch = lru_cache(maxsize=2)(self._arrange)

    def batches(self, start: int, count: int, first_epoch: int = 0) -> list[MicroBatch]:
        """Items `start` to `start + count` of the stream whose epochs are numbered from `first_epoch`."""
        found: list[MicroBatch] = []
        while len(found) < count:
            passed, place = divmod(start + len(found), self.batches_per_epoch)
            lead = -passed * self.batches_per_epoch % self._group
            found += self._epoch(first_epoch + passed, lead)[place : place + count - len(found)]
        return found

    def _arrange(self, epoch: int, lead: int) -> list[MicroBatch]:
        """One epoch. Its first `lead` micro-batches complete the group that the last epoch left open."""
        # NumPy promises that raw bits stay the same across releases, which it does not for its shuffles.
        bits = np.random.PCG64([self._seed, epoch])

        def order(count: int) -> list[int]:
            return np.argsort(bits.random_raw(count), kind="stable").tolist()

        batches = []
        for bucket, held in sorted(self._buckets.items()):
            mixed, size = [held[index] for index in order(len(held))], bucket.batch_size
            batches += [MicroBatch(bucket, tuple(mixed[at : at + size])) for at in range(0, len(mixed), size)]
        batches = [batches[index] for index in order(len(batches))]
        if self._group == 1:
            return batches
        end = lead + max(0, len(batches) - lead) // self._group * self._group
        alike = sorted(batches[lead:end], key=lambda batch: batch.bucket.frames)
        starts = [index * self._group for index in order(len(alike) // self._group)]
        return batches[:lead] + [batch for at in starts for batch in alike[at : at + self._group]] + batches[end:]
