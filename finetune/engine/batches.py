"""From cached samples to noised work items.

Every draw is made per sample, on the CPU, at full shape, from a generator keyed by (seed, step, position, purpose).
Nothing here knows of ranks, which is why the layout cannot change a run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil

import torch
from torch import Tensor

from finetune.config.recipe import Recipe
from finetune.core.batch import Batch, Tensors
from finetune.core.objective import Objective
from finetune.core.seeding import derive_seed, generator
from finetune.data import Cache, Sample
from finetune.engine.plan import Pass, Slot, Update
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.methods.custom import Functions
from finetune.models.fast_path import is_tuned
from finetune.parallel.executor import Groups, WorkItem

_EXTRA = "extras."


@dataclass(frozen=True, kw_only=True)
class Drawn:
    """One sample with all its draws."""

    clean: Tensor  # [C,F,H,W]
    noise: Tensor  # [C,F,H,W]
    levels: Tensor  # [F]
    given: Tensor  # [F]
    mask: Tensor  # [1,F,H,W]
    context_levels: Tensor  # [F]: for the chunk that starts at each frame
    conditions: Tensors
    extras: Tensors
    text_tokens: int | None


@dataclass(frozen=True, kw_only=True)
class BatchBuilder:
    recipe: Recipe
    family: Family
    objective: Objective
    cache: Cache
    functions: Functions
    per_frame: bool

    def items(self, plan: Update, groups: list[list[Pass]], *, level: float | None = None) -> Groups:
        """One rank's work. A fixed `level` is for validation, which also drops no caption."""
        drawn: dict[Slot, list[Drawn]] = {}
        for slot in {one.slot for group in groups for one in group}:
            pairs = zip(slot.samples, slot.positions, strict=True)
            drawn[slot] = [self._draw(plan, sample, position, level) for sample, position in pairs]
        items = []
        for group in groups:
            # A group's passes must have one shape, so its longest caption counts for all.
            lengths = [sample.text_tokens for one in group for sample in drawn[one.slot]]
            text_tokens = max((length for length in lengths if length is not None), default=None)
            items.append([self._item(plan, one, drawn[one.slot], text_tokens) for one in group])
        return items

    def _draw(self, plan: Update, sample: Sample, position: int, level: float | None) -> Drawn:
        source = partial(generator, self.recipe.seed, plan.step, position)
        settings = self.recipe.objective

        def chance(purpose: str) -> float:
            return torch.rand((), generator=source(purpose)).item()

        stored = dict(self.cache.media(sample))
        mean, std = stored.pop("mean"), stored.pop("std")
        frames = mean.shape[1]
        mask = stored.pop("mask", torch.ones(1, *mean.shape[1:])).float()
        extras = {name.removeprefix(_EXTRA): stored.pop(name) for name in list(stored) if name.startswith(_EXTRA)}
        dropped = level is None and chance("caption dropout") < self.recipe.data.caption_dropout
        caption = "" if dropped else sample.captions[int(chance("caption") * len(sample.captions))]
        given = torch.zeros(frames, dtype=torch.bool)
        given[0] = frames > 1 and chance("first frame") < settings.first_frame
        levels = self._levels(plan, mean, source) if level is None else torch.full((frames,), level)
        context_noise = settings.chunks.context_noise if settings.chunks else 0.0
        text = self.cache.text(caption)
        return Drawn(
            clean=mean + std * torch.randn(mean.shape, generator=source("posterior")),
            noise=torch.randn(mean.shape, generator=source("noise")),
            levels=levels.masked_fill(given, 0.0),
            given=given,
            mask=mask * ~given[:, None, None],
            context_levels=context_noise * torch.rand(frames, generator=source("context")),
            conditions=stored | self.family.restore_text(text),
            extras=extras,
            text_tokens=self.family.text_tokens(text) if is_tuned(self.recipe, self.family) else None,
        )

    def _levels(self, plan: Update, latent: Tensor, source: Callable[[str], torch.Generator]) -> Tensor:
        _, frames, height, width = latent.shape
        if self.functions.noise_levels:
            return self._custom_levels(plan, frames, source("levels"))
        settings, chunks = self.recipe.objective, self.recipe.objective.chunks
        run = settings.frames_per_timestep or (chunks.frames if chunks else frames)
        seen = min(frames, chunks.frames + chunks.context) if chunks else frames
        tokens = self.family.geometry.tokens((seen, height, width))
        levels = self.objective.draw_levels(
            ceil(frames / run), source("levels"), tokens=tokens, bounds=plan.denoiser.levels
        )
        return levels.repeat_interleave(run)[:frames]

    def _custom_levels(self, plan: Update, frames: int, source: torch.Generator) -> Tensor:
        levels = self.functions.levels_for(plan.denoiser, frames, source)
        if levels.numel() > 1 and not self.per_frame:
            raise UserError("The custom `noise_levels` returns now one level and now one per frame. Keep to one.")
        return levels.expand(frames)

    def _item(self, plan: Update, one: Pass, samples: list[Drawn], text_tokens: int | None) -> WorkItem:
        start, scored, stop = one.chunk

        def stacked(name: str, dim: int = 1) -> Tensor:
            return torch.stack([getattr(sample, name).narrow(dim, start, stop - start) for sample in samples])

        def collated(name: str, change: Callable[[Tensor], Tensor]) -> Tensors:
            columns = [getattr(sample, name) for sample in samples]
            joined = {key: torch.stack([change(column[key]) for column in columns]) for key in columns[0]}
            return {key: _tamed(value) for key, value in joined.items()} if one.filler else joined

        clean, noise, mask = stacked("clean"), stacked("noise"), stacked("mask")
        levels, given = stacked("levels", 0), stacked("given", 0)
        context = slice(0, scored - start)
        levels[:, context] = torch.stack([sample.context_levels[scored] for sample in samples])[:, None]
        given[:, context], mask[:, :, context] = True, 0.0
        if one.filler:
            clean, mask = torch.zeros_like(clean), torch.zeros_like(mask)
        noisy, target = self.objective.corrupt(clean, noise, levels)
        # A chunk's first latent frame stands for one pixel frame, as a clip's does.
        pixels = slice(start * self.family.geometry.time, (stop - 1) * self.family.geometry.time + 1)
        batch = Batch(
            clean=clean,
            noise=noise,
            noisy=noisy,
            target=target,
            levels=levels,
            given=given,
            mask=mask,
            per_frame=self.per_frame,
            conditions=collated("conditions", lambda value: value),
            extras=collated("extras", lambda value: value[pixels] if value.ndim else value),
        )
        # The denominator is the whole clip's, so that its chunks add up to one mean.
        scored_elements = torch.stack([sample.mask[:, : one.slot.size[0]].sum() for sample in samples]) * clean.shape[1]
        weights = self.objective.weight(levels) / scored_elements.clamp(min=1e-12)[:, None]
        return WorkItem(
            batch=batch,
            weights=mask * weights[:, None, :, None, None],
            positions=() if one.filler else one.slot.positions,
            seed=derive_seed(self.recipe.seed, plan.step, one.slot.positions[0], scored, "dropout"),
            text_tokens=text_tokens,
        )


def _tamed(value: Tensor) -> Tensor:
    """A filler borrows its conditions from a sample that may be the faulty one. Masks of 0 and 1 stay valid."""
    return value.nan_to_num(0.0, 0.0, 0.0).clamp(-1, 1) if value.is_floating_point() else value
