"""What is known of a media file, and what is asked of it. Tuples, so that they travel as JSON."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MAX_PIXELS = 1 << 27  # per frame: twice a 64-megapixel photo, four times 8K video
NOISE_LEVEL = 5  # a level this near to black or white may be just that, with a codec's noise

# Draws a frame upright at a height and width, over a grey level: uint8 [H,W,3].
Render = Callable[[int, int, int], np.ndarray]
Timeline = tuple[tuple[int, float], ...]  # the number and the time of each frame at which a file's rate changes


class BadMedia(Exception):
    """The file's content cannot be used. The message says why."""


class Location(NamedTuple):
    """A local file, or a stretch of one, such as a member of a tar shard."""

    file: str
    offset: int = 0
    size: int | None = None


class Probe(NamedTuple):
    """A file as a player shows it. Times are seconds from its first frame."""

    width: int
    height: int
    frames: int = 1
    last: float = 0.0  # when the last frame appears
    duration: float = 0.0
    hdr: str | None = None  # "PQ" or "HLG"
    alpha: bool = False
    interlaced: bool = False

    @property
    def fps(self) -> float | None:
        return (self.frames - 1) / self.last if self.frames > 1 else None


class Inspection(NamedTuple):
    """All that one look at a file finds. Samples keep only the probe."""

    probe: Probe
    timeline: Timeline = ()
    notices: tuple[str, ...] = ()


class Crop(NamedTuple):
    """A part of the picture, in pixels as a player shows them."""

    x: int
    y: int
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.x}:{self.y}:{self.width}:{self.height}"


class Media(NamedTuple):
    location: Location
    stamp: str  # of the file, when it was read
    digest: str  # of its content
    probe: Probe  # of the whole file
    crop: Crop | None = None  # the part of the picture that is used, if that is not all of it

    @property
    def shown(self) -> Probe:
        """The file as the crop leaves it."""
        return self.probe._replace(width=self.crop.width, height=self.crop.height) if self.crop else self.probe


class Cut(NamedTuple):
    """The frames of one sample. A still has no `start` or `fps`, and an opaque file no `background`."""

    start: float
    fps: float
    frames: int
    height: int
    width: int
    background: int = 0

    @property
    def size(self) -> tuple[int, int, int]:
        return self.frames, self.height, self.width


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadMedia(f"its frames are {width}x{height}, over the limit of {MAX_PIXELS:,} pixels; scale it down")
