"""What a source lists, before any media is opened."""

from typing import NamedTuple

from finetune.data.media.facts import Crop, Location

MAX_CAPTION = 100_000  # characters


class Unusable(Exception):
    """One record cannot be used. The message is the reason that users see beside its path."""


class Extra(NamedTuple):
    """A declared column of one record: a scalar, or the digest of a blob, an fp32 array [source frames, ...]."""

    name: str
    shape: tuple[int, ...]
    value: float | str


class FrameRange(NamedTuple):
    """Frames of a file by number, counted from 0. `end` is the first that is not used; None means the file's end."""

    start: int
    end: int | None


class Record(NamedTuple):
    path: str  # as users know it
    location: Location | None = None  # without one, and without a problem, it is a prompt alone
    captions: tuple[str, ...] = ()
    start: float | None = None
    end: float | None = None
    attachments: tuple[tuple[str, Location], ...] = ()  # the name and the file of each
    extras: tuple[Extra, ...] = ()
    problem: str | None = None  # why it cannot be used
    frames: FrameRange | None = None
    crop: Crop | None = None
    left_out: bool = False  # by the user, in a `skip` column

    @property
    def attached(self) -> list[Location]:
        return [location for _, location in self.attachments]

    @property
    def locations(self) -> list[Location]:
        """Its own file and those attached to it."""
        return [self.location, *self.attached] if self.location else self.attached


def unreadable(name: str, reason: str) -> str:
    return f"its {name} cannot be used: {reason}"
