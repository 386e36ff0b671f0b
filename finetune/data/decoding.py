"""The frames of many samples, with each file decoded once."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from typing import NamedTuple

import numpy as np

from finetune.data.file_index import stamp_of
from finetune.data.media.facts import Crop, Cut, Media
from finetune.data.media.tasks import Reply
from finetune.data.workers import run_jobs, worker_count
from finetune.errors import UserError

_PIXELS_PER_SECOND = 1e8  # roughly what one core decodes


class Request(NamedTuple):
    media: Media
    cut: Cut
    source_frames: tuple[int, ...] | None = None  # these frames by number, in place of the cut's times


class Frames(NamedTuple):
    pixels: np.ndarray  # uint8 [F,H,W,3]
    source_frames: np.ndarray  # [F]: the number of each in its file


def decode(requests: Sequence[Request], workers: int | None) -> Iterator[tuple[int, Frames | str]]:
    """For each request, in any order: its index, and its frames or why they cannot be had."""
    # A pass holds all the cuts that are open, so those that many samples ask of one file are made once.
    by_file: dict[tuple[Media, bool], dict[tuple[Cut, tuple[int, ...] | None, Crop | None], list[int]]] = {}
    for index, (media, cut, numbers) in enumerate(requests):
        of_file = by_file.setdefault((media._replace(crop=None), numbers is None), {})
        of_file.setdefault((cut, numbers, media.crop), []).append(index)
    files = [(media, list(cuts.values())) for (media, _), cuts in by_file.items()]
    jobs = [(media.location, media.probe, list(cuts)) for (media, _), cuts in by_file.items()]
    pixels = sum(probe.width * probe.height * probe.frames for _, probe, _ in jobs)
    done: set[int] = set()
    with closing(run_jobs("decode", jobs, worker_count(workers, len(jobs), pixels / _PIXELS_PER_SECOND))) as answers:
        for job, reply in answers:
            media, askers = files[job]
            if reply is None:
                continue
            check_reply(reply, media)
            if reply.pixels is not None:
                at, taken = reply.value
                done.update(askers[at])
                yield from ((index, Frames(reply.pixels, np.array(taken, np.int64))) for index in askers[at])
            else:
                yield from ((index, str(reply.damage)) for index in chain(*askers) if index not in done)


def check_reply(reply: Reply, media: Media) -> None:
    """Raise UserError if it says nothing of the content that was probed."""
    if trouble := reply.trouble or _changed(media):
        raise UserError(f"{media.location.file}: {trouble}. Run the same command again once it is in place.")


def _changed(media: Media) -> str | None:
    """New pixels must never be stored under the digest of the old ones."""
    with suppress(OSError):
        if stamp_of(media.location.file).split()[:2] == media.stamp.split()[:2]:
            return None
    return "it changed while it was being read"
