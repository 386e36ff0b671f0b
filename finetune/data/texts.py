"""What the text encoder reads of a sample: its captions, and for some models its pictures too."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from finetune.core.geometry import Size
from finetune.core.pictures import FIRST_FRAME, LAST_FRAME, Illustrated, PictureSets, Text
from finetune.data.decoding import Request, decode
from finetune.data.file_index import key_of
from finetune.data.sample import Sample
from finetune.errors import UserError

_FRAMES = {FIRST_FRAME: 0, LAST_FRAME: -1}


class SampleText(NamedTuple):
    """An `Illustrated` whose pictures are still in a sample's files."""

    caption: str
    sample: Sample
    pictures: tuple[str, ...]

    @property
    def key(self) -> str:
        """Samples that share their references share it, whatever their clips."""
        sample = self.sample
        keys = {one.name: sample.attachment_key(one) for one in sample.inputs}
        return key_of(*(keys.get(name) or (sample.pixel_key, name) for name in self.pictures))

    @property
    def sizes(self) -> list[Size]:
        return [_request(self.sample, name).cut.size for name in self.pictures]


def text_of(sample: Sample, caption: str, pictures: tuple[str, ...]) -> str | SampleText:
    return SampleText(caption, sample, pictures) if pictures else caption


def all_texts(samples: Iterable[Sample], picture_sets: PictureSets) -> Iterator[str | SampleText]:
    """All that training can draw, with repeats. A dropped caption, or the null prompt, keeps the sample's pictures."""
    yield ""
    for sample in samples:
        for pictures in picture_sets:
            yield from (text_of(sample, caption, pictures) for caption in ("", *sample.captions))


def with_pixels(texts: Iterable[Text | SampleText], workers: int | None) -> Iterator[Text]:
    """Decodes a sample's pictures in its turn, and once for all its texts that follow one another."""
    sample, decoded = None, dict[Request, np.ndarray]()
    for text in texts:
        if not isinstance(text, SampleText):
            yield text
            continue
        if text.sample != sample:
            sample, decoded = text.sample, {}
        pictures = []
        for name in text.pictures:
            if (request := _request(text.sample, name)) not in decoded:
                decoded[request] = _pixels(request, workers)
            pictures.append(decoded[request][_FRAMES.get(name, 0)].copy())
        yield Illustrated(text.caption, text.key, tuple(pictures))


def _pixels(request: Request, workers: int | None) -> np.ndarray:
    """As the VAE got them."""
    ((_, frames),) = decode([request], workers)
    if isinstance(frames, str):
        raise UserError(f"{request.media.location.file} can no longer be read: {frames}.")
    return frames.pixels


def _request(sample: Sample, picture: str) -> Request:
    holder = sample if picture in _FRAMES else next(one for one in sample.inputs if one.name == picture)
    return Request(holder.media, holder.cut)
