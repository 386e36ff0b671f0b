"""Where one shot ends and the next begins: hard cuts, fades and dissolves. All are told from thumbnails."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import av
import av.filter
import numpy as np

from finetune.footage.bars import BLACK

Thumbnails = Sequence[np.ndarray]  # uint8 [H,W,3] for each frame

_CUT_SCORE = 3.0  # on the scale of FFmpeg's `scdet`: a percentage of the whole range of levels
_CUT_RATIO, _UNLIKE_CUT_RATIO = (
    2.5,
    2.0,
)  # of the change at a cut to those around it; the second, between unlike pictures
# How far around, in frames or in seconds if that is more: animation and raised frame rates repeat their pictures.
_AROUND_FRAMES, _AROUND_SECONDS = 6, 0.25
_FLASH_SECONDS = 0.15
_WHITE = 243
_FADE_SECONDS, _FADE_RATE = 4.0, 0.25  # the longest fade, and the least gain of contrast in a second of one
_RESIDUAL = 0.35  # of the way between two pictures: how far a frame of their dissolve may lie from their mix
_DISSOLVE_SECONDS = (0.4, 0.8, 1.6)


def split_into_shots(thumbnails: Thumbnails, fps: float) -> list[range]:
    """The frames of each shot. Those of fades and dissolves, and blank ones, belong to none."""
    cuts = _hard_cuts(thumbnails, fps)
    between = _fades(thumbnails, fps, cuts)
    for seconds in _DISSOLVE_SECONDS:
        reach = round(seconds * fps / 2)
        for shot in _stretches(cuts, between) if reach >= 2 else ():
            for middle in shot[reach : -reach : max(1, reach // 4)]:
                if _is_blend(thumbnails[middle - reach], thumbnails[middle], thumbnails[middle + reach]):
                    between[middle - reach : middle + reach + 1] = True
    return _stretches(cuts, between)


def is_blank(thumbnail: np.ndarray) -> bool:
    """Black throughout, or white throughout apart from its bars."""
    if thumbnail.max() <= BLACK:
        return True
    if (thumbnail >= _WHITE).mean() < 0.25:
        return False
    levels = thumbnail.min(2).astype(np.float32)
    return bool(np.abs(levels - np.outer(levels.max(1), levels.max(0)) / 255).max() < 16)


def _stretches(cuts: set[int], between: np.ndarray) -> list[range]:
    bounds = sorted({0, len(between), *cuts, *(np.flatnonzero(np.diff(between)) + 1).tolist()})
    return [range(first, end) for first, end in pairwise(bounds) if not between[first]]


def _hard_cuts(thumbnails: Thumbnails, fps: float) -> set[int]:
    """The first frames after them. A fixed threshold would split fast motion, and miss cuts between dark scenes."""
    scores, changes = _scene_scores(thumbnails)
    cuts, reach = set(), max(_AROUND_FRAMES, round(_AROUND_SECONDS * fps))
    # Bars dilute a score up to four times.
    for frame in np.flatnonzero(scores >= _CUT_SCORE / 4).tolist():
        lit = (np.maximum(thumbnails[frame - 1], thumbnails[frame]).max(2) > BLACK).mean()
        around = [*changes[max(1, frame - reach) : frame], *changes[frame + 1 : frame + reach + 1]]
        usual = sorted(around)[-2] if len(around) > 1 else sum(around)  # the largest may be another cut
        ratio = _UNLIKE_CUT_RATIO if _are_unlike(thumbnails[frame - 1], thumbnails[frame]) else _CUT_RATIO
        stands_out = scores[frame] >= _CUT_SCORE * lit and changes[frame] >= ratio * usual
        if stands_out and not _is_flash(thumbnails, frame, max(1, round(_FLASH_SECONDS * fps))):
            cuts.add(frame)
    return cuts


def _scene_scores(thumbnails: Thumbnails) -> tuple[np.ndarray, np.ndarray]:
    """For each frame, `scdet`'s score, and its mean absolute difference from the frame before."""
    graph, (height, width, _) = av.filter.Graph(), thumbnails[0].shape
    graph.threads = 1
    source = graph.add_buffer(width=width, height=height, format="rgb24", time_base=Fraction(1))
    graph.link_nodes(source, graph.add("scdet", "threshold=100"), graph.add("buffersink")).configure()
    values = []
    for thumbnail in thumbnails:
        graph.vpush(av.VideoFrame.from_ndarray(thumbnail, format="rgb24"))
        found = graph.vpull().metadata
        values.append((float(found["lavfi.scd.score"]), float(found["lavfi.scd.mafd"])))
    scores, changes = np.array(values).T
    return scores, changes


def _is_flash(thumbnails: Thumbnails, frame: int, reach: int) -> bool:
    """Whether the picture from shortly before this change is back shortly after it."""
    pairs = [(frame - 1, frame + step) for step in range(1, reach + 1) if frame + step < len(thumbnails)]
    pairs += [(frame - 1 - step, frame) for step in range(1, reach + 1) if frame - 1 - step >= 0]
    change = distance(thumbnails[frame - 1], thumbnails[frame])
    return any(distance(thumbnails[before], thumbnails[after]) < change / 3 for before, after in pairs)


def _fades(thumbnails: Thumbnails, fps: float, cuts: set[int]) -> np.ndarray:
    """For each frame, whether it is blank, or on its way from or to a blank frame."""
    blank = np.array([is_blank(thumbnail) for thumbnail in thumbnails])
    faded, ahead = blank.copy(), max(1, round(0.15 * fps))
    for shot in _stretches(cuts, blank):
        for frames, beside in ((shot, shot[0] - 1), (shot[::-1], shot[-1] + 1)):
            if not (0 <= beside < len(blank) and blank[beside]):
                continue
            ramp = frames[: round(_FADE_SECONDS * fps)]
            contrast = [distance(thumbnails[frame], thumbnails[beside]) for frame in ramp]
            for frame, now, later in zip(ramp, contrast, contrast[ahead:], strict=False):
                if later <= now * (1 + _FADE_RATE * ahead / fps):
                    break
                faded[frame] = True
    return faded


def _is_blend(before: np.ndarray, middle: np.ndarray, after: np.ndarray) -> bool:
    """Whether `middle` is a mix of two unlike pictures. Motion also lies between them, but keeps its contrast."""
    if distance(before, after) < 5 or not _are_unlike(before, after):
        return False
    first, mixed, last = _patterns(before, middle, after)
    step = last - first
    share = np.vdot(mixed - first, step) / np.vdot(step, step)
    blend = first + share * step
    is_near = np.linalg.norm(mixed - blend) < _RESIDUAL * np.linalg.norm(step)
    return bool(0.3 < share < 0.7 and is_near and np.linalg.norm(mixed) < 1.08 * np.linalg.norm(blend))


def _are_unlike(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether their correlation is low, which a change of light does not make it."""
    first, second = _patterns(one, other)
    return bool(np.vdot(first, second) < 0.5 * np.linalg.norm(first) * np.linalg.norm(second))


def _patterns(*thumbnails: np.ndarray) -> list[np.ndarray]:
    """The pixels of each, less their mean colour, and without the bars that all share."""
    lit = np.max(thumbnails, axis=(0, 3)) > BLACK
    return [pixels - pixels.sum(0) / max(1, len(pixels)) for pixels in (thumbnail[lit] for thumbnail in thumbnails)]


def distance(one: np.ndarray, other: np.ndarray) -> float:
    """The mean absolute difference, in levels."""
    return float(np.abs(one.astype(np.int16) - other).mean())
