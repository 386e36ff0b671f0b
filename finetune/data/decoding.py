"""The frames of many samples, with each file decoded once."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

import numpy as np

from finetune.data.ledger import stamp_of
from finetune.data.media.facts import Cut, Media
from finetune.data.workers import run_jobs, worker_count
from finetune.errors import UserError

_PIXELS_PER_SECOND = 1e8  # roughly what one core decodes


def decode(wanted: Sequence[tuple[Media, Cut]], workers: int | None) -> Iterator[tuple[int, np.ndarray | str]]:
    """For each wanted cut, in any order: its index, and uint8 frames [F,H,W,3] or why they cannot be had."""
    by_file: dict[Media, list[int]] = {}
    for index, (media, _) in enumerate(wanted):
        by_file.setdefault(media, []).append(index)
    files = list(by_file.items())
    jobs = [(media.location, media.probe, [wanted[index][1] for index in indices]) for media, indices in files]
    pixels = sum(probe.width * probe.height * probe.frames for _, probe, _ in jobs)
    done: set[int] = set()
    with closing(run_jobs("decode", jobs, worker_count(workers, len(jobs), pixels / _PIXELS_PER_SECOND))) as answers:
        for job, reply in answers:
            if reply is None:
                continue
            media, indices = files[job]
            if trouble := reply.trouble or _changed(media):
                raise UserError(f"{media.location.file}: {trouble}. Run the same command again once it is in place.")
            if reply.pixels is not None:
                done.add(indices[reply.value])
                yield indices[reply.value], reply.pixels
            else:
                yield from ((index, str(reply.damage)) for index in indices if index not in done)


def _changed(media: Media) -> str | None:
    """New pixels must never be stored under the digest of the old ones."""
    with suppress(OSError):
        if stamp_of(media.location.file).split()[:2] == media.stamp.split()[:2]:
            return None
    return "it changed while the cache was being built"
