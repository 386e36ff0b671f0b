"""What a source lists, before any media is opened."""

from typing import NamedTuple

from finetune.data.media.facts import Location

MAX_CAPTION = 100_000  # characters


class Unusable(Exception):
    """One record cannot be used. The message is the reason that users see beside its path."""


class Extra(NamedTuple):
    """A declared column of one record: a scalar, or the digest of an fp32 array [source frames, ...] in the store."""

    name: str
    shape: tuple[int, ...]
    value: float | str


class Record(NamedTuple):
    path: str  # as users know it
    location: Location | None = None
    captions: tuple[str, ...] = ()
    start: float | None = None
    end: float | None = None
    mask: Location | None = None
    extras: tuple[Extra, ...] = ()
    problem: str | None = None  # why it cannot be used
