"""Says what a video of the demo's world shows, from its pixels alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from finetune.demo import shapes

MIN_CONTRAST = 70  # a pixel this far from the background, in 0..255, belongs to the shape
AREA = (0.04, 0.3)  # of a frame; outside these bounds there is no single shape to read
MIN_TRAVEL = 8  # pixels, a third of a true clip's


@dataclass(frozen=True)
class Reading:
    colour: str | None = None
    direction: str | None = None
    ring: bool = False


@dataclass(frozen=True)
class Score:
    """Shares of a set of videos."""

    ring: float  # that show a ring
    colour: float  # that have the prompt's colour
    direction: float  # that move in the prompt's direction


def score(videos: Iterable[NDArray[np.uint8]], asked: Sequence[shapes.Scene]) -> Score:
    pairs = list(zip(map(read, videos), asked, strict=True))
    return Score(
        ring=sum(seen.ring for seen, _ in pairs) / len(pairs),
        colour=sum(seen.colour == scene.colour for seen, scene in pairs) / len(pairs),
        direction=sum(seen.direction == scene.direction for seen, scene in pairs) / len(pairs),
    )


def read(video: NDArray[np.uint8]) -> Reading:
    """The colour, direction and hollowness of the one shape in `video` [F,H,W,3]. Noise reads as nothing."""
    filled = np.linalg.norm(video - np.array(shapes.BACKGROUND), axis=-1) > MIN_CONTRAST
    areas = filled.mean(axis=(1, 2))
    if areas.min() < AREA[0] or areas.max() > AREA[1]:
        return Reading()
    centres = np.array([np.argwhere(frame).mean(axis=0)[::-1] for frame in filled])
    rings = [_is_ring(frame, centre) for frame, centre in zip(filled, centres, strict=True)]
    return Reading(_colour(video[filled]), _direction(centres[-1] - centres[0]), ring=sum(rings) > len(rings) / 2)


def _colour(pixels: NDArray[np.uint8]) -> str | None:
    """The colour that at least three quarters of `pixels` [N,3] are nearest in hue."""
    palette = np.array(list(shapes.COLOURS.values())) - shapes.BACKGROUND
    likeness = (pixels - np.array(shapes.BACKGROUND)) @ (palette.T / np.linalg.norm(palette, axis=1))
    votes = np.bincount(likeness.argmax(axis=1))
    return list(shapes.COLOURS)[votes.argmax()] if votes.max() >= 0.75 * len(pixels) else None


def _direction(travel: NDArray) -> str | None:
    """The direction within 30 degrees of `travel`, (x, y)."""
    for name, heading in shapes.DIRECTIONS.items():
        if travel @ heading >= max(MIN_TRAVEL, np.cos(np.pi / 6) * np.linalg.norm(travel)):
            return name
    return None


def _is_ring(filled: NDArray[np.bool_], centre: NDArray) -> bool:
    """Whether the middle of the shape is empty, and a band closes around it with next to nothing beyond."""
    y, x = np.indices(filled.shape) - centre[::-1, None, None]
    distance = np.hypot(x, y)
    sector = ((np.arctan2(y, x) / (2 * np.pi) + 0.5) * 16).astype(int) % 16
    band = np.bincount(sector[filled & (distance < 18)], minlength=16)
    return bool(filled[distance < 4].mean() < 0.2 and band.min() >= 8 and band.sum() > 0.9 * filled.sum())
