"""One thing to train on, and the shape that it trains at."""

from dataclasses import dataclass
from typing import NamedTuple

from finetune.core.geometry import Size
from finetune.data.file_index import key_of
from finetune.data.media.facts import Cut, Media
from finetune.data.sources.record import Extra

# Raise it when a change to decoding changes pixels. Entries and remembered failures are then redone.
PREPROCESSING_VERSION = 1


@dataclass(frozen=True, order=True, slots=True)
class Bucket:
    frames: int
    height: int
    width: int
    batch_size: int = 1

    @property
    def size(self) -> Size:
        return self.frames, self.height, self.width


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """A still, or one window of a clip."""

    path: str  # as users know it
    captions: tuple[str, ...]  # with the source's prefix; training draws one
    bucket: Bucket
    media: Media
    cut: Cut
    source: str  # the path of the source that listed it
    mask: Media | None = None
    extras: tuple[Extra, ...] = ()

    @property
    def pixel_key(self) -> str:
        """Names the frames that the VAE gets, wherever their file lies."""
        return key_of(PREPROCESSING_VERSION, self.media.digest, self.cut)

    @property
    def mask_key(self) -> str | None:
        return key_of(self.pixel_key, "mask", self.mask.digest) if self.mask else None


class Skipped(NamedTuple):
    path: str
    reason: str
