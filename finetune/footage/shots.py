"""The shots of each file, found in one pass over its frames and remembered by its content."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import closing
from math import ceil, inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from finetune.core.communicator import Communicator
from finetune.data.file_index import FileIndex, key_of
from finetune.data.media.facts import Location, Media, Probe, Render
from finetune.data.media.reading import open_frames
from finetune.data.media.tasks import Reply
from finetune.data.progress import progress
from finetune.data.workers import run_jobs, worker_count
from finetune.footage.bars import Bars, Lines, find_bars, measure_lines
from finetune.footage.transitions import distance, is_blank, split_into_shots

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
        left = [_end(media.probe, files[media]) or 1.0 for media in unknown]  # a still counts as a second
        with closing(answers), progress("Finding shots (seconds)", sum(map(ceil, left)), Communicator()) as bar:
            for job, reply in answers:
                if reply is None:
                    bar.update(ceil(left[job]))
                elif isinstance(reply.value, int):
                    left[job] -= reply.value
                    bar.update(reply.value)
                else:
                    key = keys[unknown[job]]
                    found[key] = reply.trouble or reply.damage or reply.value
                    if not reply.trouble:
                        index.put(key, found[key])
    return {media: _restored(found[key]) for media, key in keys.items()}


def pixels_until(probe: Probe, until: float | None) -> float:
    """How many must be decoded to get there."""
    share = 1.0 if until is None or until >= probe.duration else until / probe.duration
    return probe.width * probe.height * probe.frames * share


def scan_job(location: list[Any], facts: list[Any], until: float | None) -> Iterator[Reply]:
    """It replies with the whole seconds of footage that it has seen since its last reply, and then with the shots."""
    probe, told = Probe(*facts), 0
    scan = _Scan(probe)
    with open_frames(Location(*location), probe) as frames:
        for time, render in frames:
            if until is not None and time > until:
                break
            scan.add(time, render)
            if int(time) > told:
                yield Reply(int(time) - told)
                told = int(time)
    yield Reply(scan.shots(_end(probe, until)))


def _end(probe: Probe, until: float | None) -> float:
    return probe.duration if until is None else min(until, probe.duration)


class _Scan:
    """What is kept of a file's frames: a thumbnail of each, and the lines of some."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._measured_at = probe, -inf
        self._times: list[float] = []
        self._thumbnails: list[np.ndarray] = []
        self._lines: dict[int, Lines] = {}

    def add(self, time: float, render: Render) -> None:
        thumbnail = render(_THUMBNAIL, _THUMBNAIL, 255).copy()
        if time >= self._measured_at + _LINES_EVERY or distance(thumbnail, self._thumbnails[-1]) > _LARGE_CHANGE:
            self._lines[len(self._times)], self._measured_at = measure_lines(render, self._probe), time
        self._times.append(time)
        self._thumbnails.append(thumbnail)

    def shots(self, end: float) -> list[Shot]:
        probe, thumbnails, measured = self._probe, self._thumbnails, list(self._lines)
        times = [*self._times, max(self._times[-1], end)]
        spans = split_into_shots(thumbnails, probe.fps) if probe.fps else []
        spans = spans or [range(len(thumbnails))]
        all_bars = find_bars([[self._lines[frame] for frame in _within(measured, span)] for span in spans])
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
