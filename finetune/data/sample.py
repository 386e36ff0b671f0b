"""One thing to train on, and the shape that it trains at."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from finetune.config.data import AttachmentKind, SourceRole
from finetune.core.geometry import Size
from finetune.data.file_index import key_of
from finetune.data.media.facts import Cut, Media
from finetune.data.sources.record import Extra

# Raise it when a change to decoding changes pixels. Entries and remembered failures are then redone.
PREPROCESSING_VERSION = 1
PROMPT = "prompt:"  # begins the digest of a sample that is a caption and a size alone


@dataclass(frozen=True, order=True, slots=True)
class Bucket:
    frames: int
    height: int
    width: int
    batch_size: int = 1

    @property
    def size(self) -> Size:
        return self.frames, self.height, self.width


class Attachment(NamedTuple):
    """Further media of a sample: its loss mask, or one of `data.inputs`."""

    name: str
    kind: AttachmentKind
    media: Media
    cut: Cut  # the clip's window and size, unless it is free
    letterboxed: bool = False  # a free still that is fitted whole inside the size, and not cropped to fill it


class SourceOptions(NamedTuple):
    """How the samples of a source are used."""

    role: SourceRole = "train"
    weight: float = 1.0  # a factor on the loss
    caption_dropout: float | None = None  # None: that of `data`


_USUAL_OPTIONS = SourceOptions()


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """A still, or one window of a clip."""

    path: str  # as users know it
    captions: tuple[str, ...]  # with the source's prefix; training draws one
    bucket: Bucket
    media: Media
    cut: Cut
    source: str  # the path of the source that listed it
    attachments: tuple[Attachment, ...] = ()  # the mask if it has one, then the inputs by name
    extras: tuple[Extra, ...] = ()
    options: SourceOptions = _USUAL_OPTIONS

    @property
    def is_prompt(self) -> bool:
        return self.media.digest.startswith(PROMPT)

    @property
    def pixel_key(self) -> str:
        """Names the frames that the VAE gets, wherever their file lies."""
        return key_of(PREPROCESSING_VERSION, self.media.digest, self.cut, *(self.media.crop or ()))

    def attachment_key(self, attachment: Attachment) -> str:
        """Names an attachment's frames. Those of a free input do not depend on the clip, so samples share them."""
        name, kind, media, cut, letterboxed = attachment
        if letterboxed:
            return key_of(PREPROCESSING_VERSION, name, media.digest, cut, "letterboxed")
        if kind == "free":
            return key_of(PREPROCESSING_VERSION, name, media.digest, cut)
        if kind == "aligned":
            return key_of(self.pixel_key, name, media.digest, cut.background)
        return key_of(self.pixel_key, name, media.digest)

    @property
    def keys(self) -> list[str]:
        """Of its own frames and those of each attachment."""
        return [self.pixel_key, *map(self.attachment_key, self.attachments)]

    @property
    def mask(self) -> Attachment | None:
        return next((attachment for attachment in self.attachments if attachment.kind == "mask"), None)

    @property
    def inputs(self) -> list[Attachment]:
        return [attachment for attachment in self.attachments if attachment.kind != "mask"]

    @property
    def sort_key(self) -> tuple[Any, ...]:
        """What it holds, and nothing of where its files lie. Changing this changes the order of every run."""
        mask = self.attachment_key(self.mask) if self.mask else ""
        inputs = [attachment.media.digest for attachment in self.inputs]
        return self.media.digest, self.cut, self.bucket, self.captions, mask, self.extras, inputs, self._unusual()

    @property
    def fingerprint(self) -> str:
        """Changes with anything that training sees of it. Checkpoints hold it, so inputs enter only where present."""
        parts = self.media.digest, self.cut, self.bucket.batch_size, self.captions
        inputs = [(name, kind, media.digest, cut) for name, kind, media, cut, _ in self.inputs]
        return key_of(*parts, self.mask and self.mask.media.digest, self.extras, *inputs, *self._unusual())

    def _unusual(self) -> list[str]:
        """What most samples lack. It counts only where present, so that their order and fingerprints stay the same."""
        found = [f"letterboxed {attachment.name}" for attachment in self.attachments if attachment.letterboxed]
        if self.media.crop:
            found.append(f"crop {self.media.crop}")
        if self.options != _USUAL_OPTIONS:
            found.append(f"options {tuple(self.options)}")
        return found


class Skipped(NamedTuple):
    path: str
    reason: str
