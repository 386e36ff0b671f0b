"""Changing the frame rate by timestamp, so that motion keeps its speed."""

from collections.abc import Iterable, Iterator, Sequence
from math import floor, inf
from typing import TypeVar

from finetune.data.media.facts import Cut, Probe

T = TypeVar("T")


def frames_in(seconds: float, fps: float) -> int:
    """How many frames at `fps` some footage fills. Rounded, since containers round their timestamps."""
    return max(1, floor(seconds * fps + 0.5))


def moments(cut: Cut, probe: Probe) -> list[float]:
    """The times at which to look at the source for each frame of `cut`."""
    if probe.fps is None or not cut.fps:
        return [0.0] * cut.frames
    # A little late, so that rounding or jitter in a timestamp does not show the frame before it again.
    late = 0.4 / max(cut.fps, probe.fps)
    return [cut.start + index / cut.fps + late for index in range(cut.frames)]


def shown_at(times: Sequence[float], frames: Iterable[tuple[float, T]]) -> Iterator[tuple[float, T]]:
    """For each of the rising `times`, the frame then on screen. Reads one frame past the last that it needs."""
    stream = iter(frames)
    if (shown := next(stream, None)) is None:
        return
    coming = next(stream, None)
    for time in times:
        while (coming[0] if coming else inf) <= time:
            shown, coming = coming or shown, next(stream, None)
        yield shown
