"""When each frame of a file appears, in few numbers: only the frames at which the rate changes are kept."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from finetune.data.media.facts import Probe, Timeline

_TOLERANCE = 0.1  # of the usual time between frames
_ROUNDING = 0.0011  # seconds; Matroska counts milliseconds


def timeline_of(times: Sequence[float]) -> Timeline:
    """From every frame's time. The frames between two that are kept lie evenly (Douglas-Peucker)."""
    if len(times) < 3:
        return ()
    actual = np.asarray(times)
    tolerance = max(_TOLERANCE * float(np.median(np.diff(actual))), _ROUNDING)
    kept, spans = [], [(0, len(actual) - 1)]
    while spans:
        first, last = spans.pop()
        errors = np.abs(actual[first : last + 1] - np.linspace(actual[first], actual[last], last - first + 1))
        if errors.max() > tolerance:
            kept.append(worst := first + int(errors.argmax()))
            spans += [(first, worst), (worst, last)]
    return tuple((number, round(times[number], 6)) for number in sorted(kept))


def time_of(number: int, probe: Probe, timeline: Timeline) -> float:
    """When a frame of a clip appears. Past the clip's end, frames are counted on at its mean rate."""
    if number >= probe.frames:
        return probe.duration * number / probe.frames
    numbers, times = zip(*_with_ends(probe, timeline), strict=True)
    return float(np.interp(number, numbers, times))


def stalls(probe: Probe, timeline: Timeline, seconds: float) -> Iterator[tuple[float, float]]:
    """The start and the end of each stretch in which a frame stays for more than `seconds`."""
    for (first, start), (last, end) in pairwise(_with_ends(probe, timeline)):
        if end - start > seconds * (last - first):
            yield start, end


def _with_ends(probe: Probe, timeline: Timeline) -> Timeline:
    return (0, 0.0), *timeline, (probe.frames - 1, probe.last), (probe.frames, probe.duration)
