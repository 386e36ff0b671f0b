"""Batches of the shapes that a run will see, without its data."""

from collections.abc import Callable, Iterable
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor

from finetune.config.objective import CausalSettings
from finetune.core.audio import AUDIO
from finetune.core.batch import VIDEO, Batch, Stream, Tensors
from finetune.core.geometry import Size
from finetune.data import Cache, Sample
from finetune.data.sample import Attachment
from finetune.data.table import Samples
from finetune.families.base import Family
from finetune.memory.estimate.fake_tensors import FakeTensors
from finetune.memory.estimate.weightless import faked, weightless
from finetune.memory.policy import Shape
from finetune.methods.causal import causal_batch

_LOOKED_AT = 256  # samples


def fullest(samples: Samples) -> Sample:
    """The one with the largest free inputs and then the longest caption, since some models pad neither.

    Start-up never goes through all the samples, so of many it looks at an even spread.
    """

    def size(sample: Sample) -> tuple[int, int]:
        pixels = sum(prod(one.cut.size) for one in sample.inputs if one.kind == "free")
        return pixels, max(map(len, sample.captions))

    return max(samples.in_content_order()[:: ceil(len(samples) / _LOOKED_AT)], key=size)


class Inputs:
    """The shapes of a family's conditions: from the cache, or without one from its encoders, run on fake tensors."""

    def __init__(
        self,
        family: Family,
        sample: Sample,
        cache: Cache | None,
        fakes: FakeTensors,
        causal: CausalSettings | None,
        fps: float | None = None,
    ) -> None:
        self._family, self._sample, self._fakes = family, sample, fakes
        self._causal, self._fps = causal, fps or family.geometry.fps
        self._media: Tensors = {}  # a latent as `mean`, and the conditions that came with it
        self._text: Tensors = {}
        if self._blank(sample.bucket.size) is not None:
            return
        if cache is not None:
            cached = cache.read(sample)
            text, self._media = cache.text(sample.captions[0]), {"mean": cached.mean, **cached.conditions}
        else:
            text = self._encode_text()
        self._text = family.restore_text({name: _ones(value.shape, value.dtype) for name, value in text.items()})

    def batch(self, shape: Shape, *, per_frame: bool) -> Batch:
        """Its captions have the full length, and none of its clips is silent."""
        batch = self._batch(shape, per_frame)
        if self._text and not self._media:
            try:
                with self._fakes:
                    self._family.pack(batch, torch.float32)
            except KeyError:  # Even on fake tensors a VAE is slow, so it runs only if a condition is missed.
                self._media = self._encode_media()
                batch = self._batch(shape, per_frame)
        if causal := self._causal:
            with self._fakes:
                return causal_batch(batch, causal, self._family)
        return batch

    def _batch(self, shape: Shape, per_frame: bool) -> Batch:
        count, geometry = shape.batch, self._family.geometry
        pixel_frames = geometry.pixel_frames(shape.frames)
        own = self._text or self._blank((pixel_frames, shape.height * geometry.space, shape.width * geometry.space))
        conditions = {name: _ones((count, *value.shape), value.dtype) for name, value in (own or {}).items()}
        for name, value in self._media.items():
            if name not in ("mean", "std"):
                conditions[name] = _ones((count, *self._resized(value, shape)), value.dtype)
        extras = {name: (pixel_frames, *rows[1:]) if rows else () for name, rows, _ in self._sample.extras}
        streams = {one.name: self._stream(self._input_shape(one, shape)) for one in self._sample.inputs}
        if audio := self._family.audio if self._family.trains_audio else None:
            channels, *size = audio.latent_shape(pixel_frames, self._fps)
            streams[AUDIO] = self._stream(Shape(count, *size), channels)
        return Batch(
            **vars(self._stream(shape)),
            streams=streams,
            silent=(False,) * count if audio else (),
            per_frame=per_frame,
            conditions=conditions,
            extras={name: _ones((count, *rows), torch.float32) for name, rows in extras.items()},
        )

    def _blank(self, size: Size) -> Tensors | None:
        inputs = {one.name: one.cut.size for one in self._sample.inputs}
        return self._family.blank_conditions(max(self._sample.captions, key=len), size, inputs)

    def _stream(self, shape: Shape, channels: int | None = None) -> Stream:
        count, channels, empty = shape.batch, channels or self._family.geometry.channels, self._fakes.empty
        clean, noise, noisy, target = (empty(count, channels, *shape.size) for _ in range(4))
        levels, given = torch.full((count, shape.frames), 0.5), torch.zeros(count, shape.frames, dtype=torch.bool)
        mask = empty(count, 1, *shape.size)
        return Stream(clean=clean, noise=noise, noisy=noisy, target=target, levels=levels, given=given, mask=mask)

    def _input_shape(self, attachment: Attachment, shape: Shape) -> Shape:
        """A free input keeps its own length."""
        frames, _, _ = self._family.geometry.latent_size(attachment.cut.size)
        if (spec := self._family.streams.get(attachment.name)) and spec.downscale > 1:
            shape = shape._replace(height=shape.height // spec.downscale, width=shape.width // spec.downscale)
        return shape._replace(frames=frames) if attachment.kind == "free" else shape

    def _resized(self, condition: Tensor, shape: Shape) -> tuple[int, ...]:
        """A condition that has the size of its own latent grows with the latent."""
        _, frames, *area = self._media["mean"].shape
        if condition.ndim != 4 or list(condition.shape[2:]) != area:
            return tuple(condition.shape)
        channels, own = condition.shape[:2]
        return channels, shape.frames if own == frames else own, shape.height, shape.width

    def _encode_text(self) -> Tensors:
        encode = self._encoder(self._family.encode_text, self._family.text_components)
        with self._fakes, torch.no_grad():
            return encode("a clip")

    def _encode_media(self) -> Tensors:
        family = self._family
        rows, columns = family.geometry.multiple
        pixels = torch.zeros(1, 3, family.geometry.frame_step + 1, 2 * rows, 2 * columns)
        encode = self._encoder(family.encode_media, family.media_components)
        names = [one.name for one in self._sample.inputs]
        with self._fakes, torch.no_grad():
            encoded = clip = encode(pixels)
            for name in filter(family.streams.__contains__, names):
                read = {name, *family.streams[name].reads} & {VIDEO, *names}
                # Only the shapes count, so the clip's latents stand for those of every input.
                encoded = family.encode_input(lambda _: clip, name, dict.fromkeys(read, pixels[0])) | encoded
        return encoded

    def _encoder(self, encode: Any, components: Iterable[str]) -> Callable[[Any], Tensors]:
        source = weightless(self._family).source
        parts = faked({name: source.load(name) for name in components}, self._fakes)
        return lambda value: {name: item[0] for name, item in encode(parts, value).items()}


def _ones(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    """Values that no one takes for padding, in no memory."""
    return torch.ones((), dtype=dtype).expand(tuple(shape))
