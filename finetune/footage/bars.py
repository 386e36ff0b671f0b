"""Black bars around a picture: letterbox, pillarbox or both.

A bar is a band of black lines that ends at a straight edge. A night sky, or an object on black, has no such edge.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from finetune.data.media.facts import Probe, Render

BLACK = 24  # the brightest level of a bar: video black is 16 in a file whose range is tagged wrongly
_BLOCKS = 48  # along a line; averaging over each hides noise
_UNLIT = 0.02  # the share of a bar's line that may be brighter
_EDGE, _LONE_EDGE = 0.5, 0.9  # the share of the first line past a bar that is lit, with and without a bar opposite
_BLUR = 3  # lines over which scaling and compression smear an edge
_LEAST_PICTURE = 0.25  # of a side; an upright phone clip fills 0.32 of a wide frame


class Bars(NamedTuple):
    """The thickness of each, in displayed pixels."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0


class Lines(NamedTuple):
    """For each row [H,2] and each column [W,2]: the share of it that is lit, and its mean level."""

    rows: np.ndarray
    columns: np.ndarray


def measure_lines(render: Render, probe: Probe) -> Lines:
    """Drawn over white, so that a transparent margin is no bar."""
    rows, columns = render(probe.height, _BLOCKS, 255), render(_BLOCKS, probe.width, 255).swapaxes(0, 1)
    return Lines(_profile(rows), _profile(columns))


def find_bars(shots: Sequence[Sequence[Lines]]) -> list[Bars]:
    """The bars of each shot of one file, from the lines of some of its frames."""
    means = [Lines(*(np.stack(axis).mean(0, np.float32) for axis in zip(*frames, strict=True))) for frames in shots]
    own = [Bars(*_pair(lines.rows), *_pair(lines.columns)) for lines in means]
    usual = max(set(filter(any, own)), key=lambda bars: (own.count(bars), bars), default=Bars())
    # A dark shot shows no edge. It gets the file's usual bars if it is black there.
    return [
        usual if not any(bars) and _is_black(lines, usual) else bars for bars, lines in zip(own, means, strict=True)
    ]


def _profile(lines: np.ndarray) -> np.ndarray:
    levels = np.maximum(np.maximum(lines[..., 0], lines[..., 1]), lines[..., 2])
    return np.stack([(levels > BLACK).mean(1), levels.mean(1)], 1).astype(np.float16)


def _pair(lines: np.ndarray) -> tuple[int, int]:
    """The bars at both ends of one axis."""
    (near, near_edge), (far, far_edge) = _band(lines), _band(lines[::-1])
    # Subtitles, a logo or a dark scene hide the edge of one bar. The bar opposite then tells its thickness.
    if near_edge >= _EDGE and far_edge >= _EDGE:
        pair = near, far
    elif near_edge >= _EDGE and _mostly_unlit(lines[-near:]):
        pair = near, near
    elif far_edge >= _EDGE and _mostly_unlit(lines[:far]):
        pair = far, far
    else:
        pair = (near if near_edge >= _LONE_EDGE else 0), (far if far_edge >= _LONE_EDGE else 0)
    return pair if len(lines) - sum(pair) >= _LEAST_PICTURE * len(lines) else (0, 0)


def _band(lines: np.ndarray) -> tuple[int, float]:
    """How many lines at the start are black or smeared with black, and how much of the edge after them is lit."""
    lit, level = lines.T
    black = int(np.argmax(lit > _UNLIT))
    if black == 0 or black + 3 * _BLUR >= len(lines):
        return 0, 0.0
    edge = level[black : black + _BLUR + 1]
    # A picture that only grows darker towards its border passes the level of black without a step.
    if edge[-1] < max(2 * level[max(0, black - _BLUR)], 0.6 * level[black + 3 * _BLUR]):
        return 0, 0.0
    return black + int(np.argmax(edge >= 0.8 * edge[-1])), float(lit[black + _BLUR])


def _mostly_unlit(lines: np.ndarray) -> bool:
    return bool((lines[:, 0] <= _UNLIT).mean() >= 0.4)


def _is_black(lines: Lines, bars: Bars) -> bool:
    bands = (lines.rows, lines.rows[::-1], lines.columns, lines.columns[::-1])
    return all(_mostly_unlit(band[:thickness]) for band, thickness in zip(bands, bars, strict=True) if thickness)
