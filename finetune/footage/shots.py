"""The shots of each file, found in one pass over its frames and remembered by its content."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import takewhile
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from finetune.core.communicator import Communicator
from finetune.data.file_index import FileIndex, key_of
from finetune.data.media.facts import Location, Media, Probe
from finetune.data.media.reading import open_frames
from finetune.data.media.tasks import Reply
from finetune.data.progress import progress
from finetune.data.workers import run_jobs, worker_count
from finetune.footage.bars import Bars, Lines, find_bars, measure_lines
from finetune.footage.transitions import is_blank, split_into_shots

_INDEX = "shots-1"  # raise it when a change to the detection changes what is found
_THUMBNAIL, _LOOK = 32, 12  # pixels a side
_LINES_EVERY = 0.5  # seconds
_LARGE_CHANGE = 7  # mean levels between two thumbnails
_STILL = 6  # levels by which a codec's noise moves a pixel of a thumbnail
_PIXELS_PER_SECOND = 1e8


class Shot(NamedTuple):
    start: float  # seconds; both are 0 in a still
    end: float
    bars: Bars
    is_still: bool
    is_blank: bool  # only where the whole file is
    look: str  # its first, middle and last frame without the bars, tiny and in hexadecimal


def find_shots(
    files: Mapping[Media, float | None], cache_dir: Path, workers: int | None
) -> dict[Media, list[Shot] | str]:
    """The shots of each file up to a time (None: to its end), or why it cannot be read."""
    keys = {media: key_of(media.digest, until) for media, until in files.items()}
    with FileIndex(cache_dir, _INDEX) as index:
        found = {key: index.get(key) for key in keys.values()}
        unknown = list({key: media for media, key in keys.items() if found[key] is None}.values())
        jobs = [(media.location, media.probe, files[media]) for media in unknown]
        seconds = sum(pixels_until(media.probe, files[media]) for media in unknown) / _PIXELS_PER_SECOND
        answers = run_jobs(f"{__name__}:scan_job", jobs, worker_count(workers, len(jobs), seconds))
        with closing(answers), progress("Finding shots", len(jobs), Communicator()) as bar:
            for job, reply in answers:
                if reply is not None:
                    key = keys[unknown[job]]
                    found[key] = reply.trouble or reply.damage or reply.value
                    if not reply.trouble:
                        index.put(key, found[key])
                    bar.update()
    return {media: _restored(found[key]) for media, key in keys.items()}


def pixels_until(probe: Probe, until: float | None) -> float:
    """How many must be decoded to get there."""
    share = 1.0 if until is None or until >= probe.duration else until / probe.duration
    return probe.width * probe.height * probe.frames * share


def scan_job(location: list[Any], probe: list[Any], until: float | None) -> Iterator[Reply]:
    yield Reply(scan(Location(*location), Probe(*probe), inf if until is None else until))


def scan(location: Location, probe: Probe, until: float = inf) -> list[Shot]:
    times: list[float] = []
    thumbnails: list[np.ndarray] = []
    lines: dict[int, Lines] = {}
    measured_at = -inf
    with open_frames(location, probe) as frames:
        for time, render in takewhile(lambda frame: frame[0] <= until, frames):
            thumbnail = render(_THUMBNAIL, _THUMBNAIL, 255).copy()
            change = np.abs(thumbnail.astype(np.int16) - thumbnails[-1]).mean() if thumbnails else 0
            if time >= measured_at + _LINES_EVERY or change > _LARGE_CHANGE:
                lines[len(times)], measured_at = measure_lines(render, probe), time
            times.append(time)
            thumbnails.append(thumbnail)
    times.append(max(times[-1], min(until, probe.duration)))
    whole = [range(len(thumbnails))]
    spans = (probe.fps and split_into_shots(thumbnails, probe.fps)) or whole
    measured = list(lines)
    all_bars = find_bars([[lines[frame] for frame in _within(measured, span)] for span in spans])
    return [
        _shot(thumbnails[span.start : span.stop], times[span.start], times[span.stop], bars, probe)
        for span, bars in zip(spans, all_bars, strict=True)
    ]


def _within(measured: list[int], span: range) -> list[int]:
    """The measured frames of a shot. One that is too short to have any takes the last before it."""
    first, end = bisect_left(measured, span.start), bisect_left(measured, span.stop)
    return measured[first:end] or [measured[first - 1]]


def _shot(thumbnails: list[np.ndarray], start: float, end: float, bars: Bars, probe: Probe) -> Shot:
    first = thumbnails[0].astype(np.int16)
    is_still = probe.frames > 1 and all(np.abs(thumbnail - first).max() <= _STILL for thumbnail in thumbnails)
    across, down = _THUMBNAIL / probe.width, _THUMBNAIL / probe.height
    box = bars.left * across, bars.top * down, _THUMBNAIL - bars.right * across, _THUMBNAIL - bars.bottom * down
    shown = (thumbnails[0], thumbnails[len(thumbnails) // 2], thumbnails[-1])
    look = b"".join(Image.fromarray(one).resize((_LOOK, _LOOK), box=box).tobytes() for one in shown)
    return Shot(start, end, bars, is_still, all(map(is_blank, thumbnails)), look.hex())


def _restored(stored: Any) -> list[Shot] | str:
    if isinstance(stored, str):
        return stored
    return [Shot(start, end, Bars(*bars), *rest) for start, end, bars, *rest in stored]
