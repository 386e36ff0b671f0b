"""From cached samples to noised work items.

Every draw is made per sample, on the CPU, at full shape, from a generator keyed by (seed, step, position, purpose).
Nothing here knows of ranks, which is why the layout cannot change a run.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.config.objective import ObjectiveSettings
from finetune.core.audio import AUDIO
from finetune.core.batch import KEYFRAMES, VIDEO, Batch, Stream, Tensors
from finetune.core.objective import Objective
from finetune.core.seeding import generator
from finetune.data import Bucket, Cache, Sample
from finetune.data.cache import CachedSound
from finetune.data.texts import text_of
from finetune.errors import UserError
from finetune.families.base import Denoiser, Family
from finetune.methods.causal import causal_batch
from finetune.methods.custom import Functions
from finetune.methods.work_item import Rng, WorkItem
from finetune.objectives.chunks import Chunk, tokens_for_shift
from finetune.objectives.levels import shifted

Source = Callable[[str], torch.Generator]  # one sample's generator for each purpose


@dataclass(frozen=True, kw_only=True)
class DrawnSound:
    clean: Tensor  # [C,T,M,1]
    noise: Tensor
    levels: Tensor  # [T]
    mask: Tensor  # [1,T,M,1]


@dataclass(frozen=True, kw_only=True)
class Drawn:
    """One sample with all its draws."""

    clean: Tensors  # by stream, each [C,F,H,W]
    noise: Tensors  # of the streams that are scored
    levels: Tensor  # [F]
    given: Tensor  # [F]
    mask: Tensor  # [1,F,H,W]
    context_levels: Tensor  # [F]: for the chunk that starts at each frame
    conditions: Tensors
    null_text: Tensors  # with `objective.guidance`
    extras: Tensors
    text_tokens: int | None
    sound: DrawnSound | None = None  # with `data.audio`


@dataclass(frozen=True, kw_only=True)
class BatchBuilder:
    seed: int
    settings: ObjectiveSettings
    caption_dropout: float
    inputs: Mapping[str, str]  # `data.inputs`
    family: Family
    objective: Objective
    cache: Cache
    functions: Functions
    per_frame: bool
    counts_text: bool  # whether the model has a fast path, which needs each caption's length

    def draw(self, sample: Sample, step: int, position: int, denoiser: Denoiser, level: float | None = None) -> Drawn:
        """A fixed `level` is for validation, which also drops no caption."""
        source = partial(generator, self.seed, step, position)
        chance = partial(_chance, source)

        def gaussian(like: Tensor, purpose: str) -> Tensor:
            return torch.randn(like.shape, generator=source(purpose))

        cached = self.cache.read(sample)
        clean = {VIDEO: cached.mean + cached.std * gaussian(cached.mean, "posterior")}
        noise = {VIDEO: gaussian(cached.mean, "noise")}
        for name, (mean, std) in cached.inputs.items():
            clean[name] = mean + std * gaussian(mean, f"posterior of {name}")
            if name in self.family.streams and self.family.streams[name].scored:
                noise[name] = gaussian(mean, f"noise of {name}")

        dropout = self.caption_dropout if sample.options.caption_dropout is None else sample.options.caption_dropout
        dropped = level is None and chance("caption dropout") < dropout
        caption = "" if dropped else sample.captions[int(chance("caption") * len(sample.captions))]
        with_last = chance("last frame") < self.settings.last_frame
        pictures = self.family.text_pictures[-1 if with_last else 0]
        text, null_text = self.cache.text(text_of(sample, caption, pictures)), {}
        if self.settings.guided:
            null_text = self.family.restore_text(self.cache.text(text_of(sample, "", pictures)))

        frames = cached.mean.shape[1]
        conditions = cached.conditions | self.family.restore_text(text)
        conditions |= {f"{name}_noise": gaussian(conditions[name], f"noise of {name}") for name in pictures}
        if self.settings.last_frame and not self.family.takes_frames_anywhere:
            conditions["has_last_image"], with_last = torch.tensor(with_last), False
        given, appended = self._draw_given(frames, source, with_last=with_last)
        if self.family.appends_keyframes and (self.settings.last_frame or self.settings.keyframes):
            conditions[KEYFRAMES] = appended
        levels = self._draw_levels(cached.mean, denoiser, source) if level is None else torch.full((frames,), level)
        context_noise = self.settings.chunks.context_noise if self.settings.chunks else 0.0
        mask = torch.ones(1, *cached.mean.shape[1:]) if cached.mask is None else cached.mask.float()
        return Drawn(
            clean=clean,
            noise=noise,
            levels=levels.masked_fill(given, 0.0),
            given=given,
            mask=mask * ~given[:, None, None],
            context_levels=context_noise * torch.rand(frames, generator=source("context")),
            conditions=conditions,
            null_text=null_text,
            extras=cached.extras,
            text_tokens=self.family.text_tokens(text) if self.counts_text else None,
            sound=self._draw_sound(cached.sound, levels[~given].max(), source) if cached.sound else None,
        )

    def build(
        self, samples: list[Drawn], chunk: Chunk, frames: int, bucket: Bucket, rng: Rng, *, filler: bool, weighted: bool
    ) -> WorkItem:
        """One chunk of samples whose first `frames` latent frames train. Validation is not `weighted` by level."""
        span, context = slice(chunk.start, chunk.stop), slice(0, chunk.scored - chunk.start)
        levels = torch.stack([sample.levels[span] for sample in samples])
        given = torch.stack([sample.given[span] for sample in samples])
        mask = torch.stack([sample.mask[:, span] for sample in samples])
        levels[:, context] = torch.stack([sample.context_levels[chunk.scored] for sample in samples])[:, None]
        given[:, context] = True
        mask[:, :, context] = 0.0
        if filler:
            mask.zero_()
        # The denominator is the whole clip's, so that its chunks add up to one mean.
        scored_cells = torch.stack([sample.mask[:, :frames].sum() for sample in samples])

        streams, weights = {}, {}
        for name in samples[0].clean:
            cut = slice(None) if self.inputs.get(name) == "free" else span
            clean = torch.stack([sample.clean[name][:, cut] for sample in samples])
            if filler:
                clean.zero_()
            if name not in samples[0].noise:
                streams[name] = condition_stream(clean, self.objective)
                continue
            noise = torch.stack([sample.noise[name][:, cut] for sample in samples])
            own_levels = levels if name == VIDEO else shifted(levels, self.family.streams[name].shift)
            own_given, own_mask, cells = given, mask, scored_cells
            if self.inputs.get(name) == "free":
                # It has no place in the clip: all of it is scored, at one level, and a cell counts as a clip's does.
                own_levels = own_levels.amax(1, keepdim=True).repeat(1, clean.shape[2])
                own_given = torch.zeros_like(own_levels, dtype=torch.bool)
                own_mask = torch.full_like(clean[:, :1], 0.0 if filler else 1.0)
                cells = torch.full_like(scored_cells, frames * mask.shape[3] * mask.shape[4])
            streams[name] = self._noised(clean, noise, own_levels, own_given, own_mask)
            by_level = self.objective.weight(own_levels) if weighted else torch.ones_like(own_levels)
            by_frame = by_level / (cells * clean.shape[1]).clamp(min=1e-12)[:, None]
            weights[name] = own_mask * by_frame[:, None, :, None, None]

        sounds, silent = [sample.sound for sample in samples if sample.sound], tuple[bool, ...]()
        if sounds:
            streams[AUDIO], weights[AUDIO] = self._sound_stream(sounds, filler=filler, weighted=weighted)
            silent = tuple(not mask.any() for mask in streams[AUDIO].mask)

        pixels = chunk.pixels(self.family.geometry)
        extras = [{name: rows[pixels] if rows.ndim else rows for name, rows in one.extras.items()} for one in samples]
        batch = Batch(
            **vars(streams.pop(VIDEO)),
            per_frame=self.per_frame,
            conditions=_stacked([sample.conditions for sample in samples], filler),
            extras=_stacked(extras, filler),
            streams=streams,
            silent=silent,
            start=chunk.start,
        )
        if self.settings.causal:
            batch = causal_batch(batch, self.settings.causal, self.family)
            weights[VIDEO] = F.pad(weights[VIDEO], (0, 0, 0, 0, batch.noisy.shape[2] - frames, 0))
        return WorkItem(
            batch=batch,
            weights=weights,
            rng=rng,
            bucket=bucket,
            filler=filler,
            guidance=self.settings.guidance or 1.0,
            null_text=_stacked([sample.null_text for sample in samples], filler),
        )

    def _draw_sound(self, cached: CachedSound, level: Tensor, source: Source) -> DrawnSound:
        """`level` is the video's: that of its noisiest frame, where they differ."""
        assert self.family.audio
        _, length, width, _ = cached.latents.shape
        return DrawnSound(
            clean=cached.latents,
            noise=torch.randn(cached.latents.shape, generator=source(f"noise of {AUDIO}")),
            levels=shifted(level, self.family.audio.shift).expand(length),
            mask=cached.heard.float().view(1, length, 1, 1).expand(-1, -1, width, -1),
        )

    def _sound_stream(self, sounds: list[DrawnSound], *, filler: bool, weighted: bool) -> tuple[Stream, Tensor]:
        """With the weights that make each sample's loss a mean over what is heard of it."""
        parts = _stacked([vars(sound) for sound in sounds], filler=False)
        clean, levels, mask = parts["clean"], parts["levels"], parts["mask"]
        if filler:
            clean.zero_()
            mask.zero_()
        by_level = self.objective.weight(levels) if weighted else torch.ones_like(levels)
        by_latent = by_level / (mask.flatten(1).sum(1) * clean.shape[1]).clamp(min=1)[:, None]
        stream = self._noised(clean, parts["noise"], levels, torch.zeros_like(levels, dtype=torch.bool), mask)
        return stream, mask * by_latent[:, None, :, None, None]

    def _draw_given(self, frames: int, source: Source, *, with_last: bool) -> tuple[Tensor, Tensor]:
        """Which latent frames are given in their places, and which beside the clip, each [F].

        Each kind has its own draw, and some frame is always scored.
        """
        settings, (given, appended) = self.settings, torch.zeros(2, frames, dtype=torch.bool)
        later = appended if self.family.appends_keyframes else given
        given[0] = _chance(source, "first frame") < settings.first_frame
        later[-1] |= with_last
        if frames > 1 and _chance(source, "leading frames") < settings.leading_frames:
            given[: _count(min(settings.max_leading_frames, frames - 1), source("leading count"))] = True
        if frames > 2 and _chance(source, "keyframes") < settings.keyframes:
            between = 1 + torch.randperm(frames - 2, generator=source("keyframe places"))
            later[between[: _count(min(settings.max_keyframes, frames - 2), source("keyframe count"))]] = True
        appended &= ~given
        if given.all():
            given[frames // 2] = False
        return given, appended

    def _draw_levels(self, latent: Tensor, denoiser: Denoiser, source: Source) -> Tensor:
        _, frames, height, width = latent.shape
        if self.functions.noise_levels:
            levels = self.functions.levels_for(denoiser, frames, source("levels"))
            if levels.numel() > 1 and not self.per_frame:
                raise UserError("The custom `noise_levels` returns now one level and now one per frame. Keep to one.")
            return levels.expand(frames)
        chunks = self.settings.chunks
        blocks = chunks or self.settings.causal
        sharing = self.settings.frames_per_timestep or (blocks.frames if blocks else frames)
        tokens = tokens_for_shift((frames, height, width), self.family.geometry, chunks)
        count = ceil(frames / sharing)
        bounds = self.settings.levels_within(denoiser.levels)
        levels = self.objective.draw_levels(count, source("levels"), tokens=tokens, bounds=bounds)
        return levels.repeat_interleave(sharing)[:frames]

    def _noised(self, clean: Tensor, noise: Tensor, levels: Tensor, given: Tensor, mask: Tensor) -> Stream:
        noisy, target = self.objective.corrupt(clean, noise, levels)
        return Stream(clean=clean, noise=noise, noisy=noisy, target=target, levels=levels, given=given, mask=mask)


def condition_stream(clean: Tensor, objective: Objective) -> Stream:
    """An input that the model only reads: all of its frames are given, and none is scored."""
    levels, noise = clean.new_zeros(len(clean), clean.shape[2]), torch.zeros_like(clean)
    noisy, target = objective.corrupt(clean, noise, levels)
    mask = torch.zeros_like(clean[:, :1])
    return Stream(clean=clean, noise=noise, noisy=noisy, target=target, levels=levels, given=levels == 0, mask=mask)


def longest_text(samples: Iterable[Drawn]) -> int | None:
    return max((sample.text_tokens for sample in samples if sample.text_tokens is not None), default=None)


def _chance(source: Source, purpose: str) -> float:
    return torch.rand((), generator=source(purpose)).item()


def _count(most: int, source: torch.Generator) -> int:
    return int(torch.randint(1, most + 1, (), generator=source))


def _stacked(rows: list[Tensors], filler: bool) -> Tensors:
    stacked = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
    return {name: _tamed(tensor) for name, tensor in stacked.items()} if filler else stacked


def _tamed(value: Tensor) -> Tensor:
    """A filler borrows its conditions from a sample that may be the faulty one. Masks of 0 and 1 stay valid."""
    return value.nan_to_num(0.0, 0.0, 0.0).clamp(-1, 1) if value.is_floating_point() else value
