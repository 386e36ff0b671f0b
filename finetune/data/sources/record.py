"""What a source lists, before any media is opened."""

from dataclasses import dataclass
from typing import NamedTuple

from finetune.data.media.facts import Location


class Extra(NamedTuple):
    """A declared column of one record: little-endian fp32 or int64 values, in row-major order."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True, slots=True)
class Record:
    path: str  # as users know it
    location: Location | None = None
    captions: tuple[str, ...] = ()
    start: float | None = None
    end: float | None = None
    mask: Location | None = None
    extras: tuple[Extra, ...] = ()
    problem: str | None = None  # why it cannot be used
