"""Shots and pictures that are there twice, even at another size or in another encoding."""

from collections.abc import Sequence

import numpy as np

from finetune.footage.shots import Shot

_SAME_SECONDS = 0.1
# Strict, since two takes from one tripod differ only where the actor is.
_SAME_MEAN, _SAME_PIXEL = 4, 20  # levels


def find_duplicates(shots: Sequence[Shot]) -> dict[int, int]:
    """For each shot that repeats an earlier one: its index, and that of the first."""
    looks = np.array([np.frombuffer(bytes.fromhex(shot.look), np.uint8) for shot in shots], np.int16)
    levels = np.array([look.mean() for look in looks])
    seconds = np.array([shot.end - shot.start for shot in shots])
    found: dict[int, int] = {}
    for index in range(1, len(shots)):
        as_bright = np.abs(levels[:index] - levels[index]) <= _SAME_MEAN
        candidates = np.flatnonzero(as_bright & (np.abs(seconds[:index] - seconds[index]) <= _SAME_SECONDS))
        differences = np.abs(looks[candidates] - looks[index])
        same = candidates[(differences.max(1) <= _SAME_PIXEL) & (differences.mean(1) <= _SAME_MEAN)]
        if len(same):
            found[index] = found.get(int(same[0]), int(same[0]))
    return found
