"""Generating with the forward pass that trained the model, for videos that its stock pipeline cannot make.

Those are videos made in chunks or causal blocks, to any length, and videos with given frames, inputs or extras that it
cannot take.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.config.objective import ObjectiveSettings
from finetune.core.batch import VIDEO, Batch, Tensors
from finetune.core.seeding import generator
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.families.parts.schedule import shifted_scheduler
from finetune.families.requests import Generated, SampleRequest
from finetune.methods.batches import condition_stream
from finetune.methods.causal import Predict, roll_out
from finetune.methods.custom import settings_vary_by_frame
from finetune.methods.few_steps import denoised, last_input, student_levels
from finetune.methods.roles import unpack_streams
from finetune.models.meta import DTYPES
from finetune.objectives import build_objective, training_shift
from finetune.objectives.chunks import Chunk, chunks_of
from finetune.sampling.conditioning import encode_given
from finetune.sampling.specs import needs_rollout


def generate(
    family: Family,
    pipeline: Any,
    request: SampleRequest,
    settings: ObjectiveSettings,
    precision: str,
    device: torch.device,
) -> Generated:
    """By the stock pipeline where it can, and else rolled out, which makes the picture alone."""
    if not needs_rollout(request, settings, family):
        return family.generate_with_audio(pipeline, request)
    # For the family's refusals, such as a safety checker's, which a rollout must meet too.
    family.call_arguments(pipeline, replace(request, last_image=None, inputs={}))
    blocks = Rollout(family, pipeline, request, settings, precision, device).blocks()
    return Generated(torch.cat(list(family.decode_blocks(pipeline, blocks))))


class Rollout:
    """One video. Each chunk has draws of its own, so a longer video starts with the latents of a shorter one."""

    def __init__(
        self,
        family: Family,
        pipeline: Any,
        request: SampleRequest,
        settings: ObjectiveSettings,
        precision: str,
        device: torch.device,
    ) -> None:
        self._settings, self._chunks, self._family, self._dtype = settings, settings.chunks, family, DTYPES[precision]
        self._pipeline, self._request, self._device = pipeline, request, device
        self._objective = build_objective(settings, family.process)
        self._size = family.geometry.latent_size((request.frames, request.height, request.width))
        self._guidance = _usual_guidance(pipeline) if request.guidance is None else request.guidance
        texts = [request.text, request.negative] if self._guidance > 1 else [request.text]
        self._texts = [{name: value[None].to(device) for name, value in text.items()} for text in texts]
        self._expert = self._expert_at(1.0)  # the denoiser of the step that is under way
        self._given = encode_given(request, family, device)

    def latents(self) -> Tensor:
        """Normalised, [1,C,F,H,W]."""
        return torch.cat(list(self.blocks()), dim=2)

    @torch.no_grad()
    def blocks(self) -> Iterator[Tensor]:
        """The same in parts, each as soon as it is finished."""
        frames, causal = self._size[0], self._settings.causal
        predictors = [partial(self._predict, text) for text in self._texts]
        chunks = chunks_of(frames, self._chunks)
        count = ceil(frames / causal.frames) if causal else len(chunks)
        latents = self._given.latents.clone()
        with self._pipeline.progress_bar(total=count * self._request.steps) as bar:
            denoise = partial(self._denoise, bar)
            if causal:
                video = self._batch(latents, chunks[0])
                yield from roll_out(video, causal, self._family, predictors, denoise, self._device)
                return
            for chunk in chunks:
                made = denoise(self._batch(latents, chunk).to(self._device), predictors)[
                    :, :, chunk.scored - chunk.start :
                ]
                latents[:, :, chunk.scored : chunk.stop] = made.cpu()
                yield made

    def _denoise(self, bar: Any, context: Batch, predictors: Sequence[Predict]) -> Tensor:
        """The batch's clean latents, with those that are not given filled in."""
        wanted = [place for place, given in enumerate(context.given[0].tolist()) if not given]
        if not wanted:
            bar.update(self._request.steps)
            return context.clean
        if self._family.student:
            return self._denoise_as_student(bar, context, predictors)

        def filled(latents: Tensor, sample: Tensor) -> Tensor:
            latents = latents.clone()
            latents[:, :, wanted] = sample
            return latents

        scheduler, sample = self._scheduler(), context.noise[:, :, wanted]
        for timestep, level in zip(scheduler.timesteps, scheduler.sigmas.tolist(), strict=False):
            self._expert = self._expert_at(level)
            levels = context.levels.masked_fill(~context.given, level)
            batch = replace(context, noisy=filled(context.noisy, sample), levels=levels)
            prediction = self._guided(predictors, batch)[:, :, wanted]
            sample = scheduler.step(prediction, timestep, sample, return_dict=False)[0]
            bar.update()
        return filled(context.clean, sample)

    def _denoise_as_student(self, bar: Any, context: Batch, predictors: Sequence[Predict]) -> Tensor:
        def predict(batch: Batch) -> Tensor:
            prediction = self._guided(predictors, batch)
            bar.update()
            return prediction

        def fresh_noise(step: int) -> Tensor:
            draw = generator(self._request.seed, context.start, step, "student")
            return torch.randn(context.noise.shape, generator=draw).to(context.noise)

        assert self._family.student is not None
        levels = student_levels(self._request.steps, self._request.shift or self._family.student.shift)
        last = last_input(context, levels, predict, fresh_noise, self._objective)
        return denoised(last, predict(last))

    def _guided(self, predictors: Sequence[Predict], batch: Batch) -> Tensor:
        prediction, *negative = (predict(batch) for predict in predictors)
        return torch.lerp(negative[0], prediction, self._guidance) if negative else prediction

    def _batch(self, latents: Tensor, chunk: Chunk) -> Batch:
        """On the CPU. What is still unknown, the target and the clean latents of the frames to be made, is zero."""
        family, span, context = self._family, slice(chunk.start, chunk.stop), slice(0, chunk.scored - chunk.start)
        clean, given = latents[:, :, span].clone(), self._given.known[None, span].clone()
        draws = (generator(self._request.seed, at, chunk.scored, "rollout") for at in range(chunk.start, chunk.stop))
        noise = torch.stack([torch.randn(clean[:, :, 0].shape, generator=draw) for draw in draws], dim=2)
        levels = torch.zeros(given.shape)
        if self._chunks:
            # The middle of the range that training drew from. A given frame is clean until it becomes context.
            given[:, context], levels[:, context] = True, self._chunks.context_noise / 2
        streams = {
            name: condition_stream(latents[:, :, span] if family.streams[name].aligned else latents, self._objective)
            for name, latents in self._given.inputs.items()
        }
        pixels = chunk.pixels(family.geometry)
        return Batch(
            clean=clean,
            noise=noise,
            noisy=self._objective.corrupt(clean, noise, levels)[0],
            target=torch.zeros_like(clean),
            levels=levels,
            given=given,
            mask=torch.ones_like(clean[:, :1]) * ~given[:, None, :, None, None],
            per_frame=bool(self._given.known.any()) or settings_vary_by_frame(self._settings, family),
            conditions=self._given.conditions,
            extras={name: (rows[pixels] if rows.ndim else rows)[None] for name, rows in self._request.extras.items()},
            streams=streams,
            start=chunk.start,
        )

    def _expert_at(self, level: float) -> Any:
        boundary = self._family.source.index.get("boundary_ratio")
        return getattr(self._pipeline, "transformer_2" if boundary and level < boundary else "transformer")

    def _predict(self, text: Tensors, batch: Batch) -> Tensor:
        batch = replace(batch, conditions=batch.conditions | text)
        try:
            arguments = self._family.pack(batch, self._dtype)
        except KeyError as error:
            raise UserError(
                f"{self._family.name} reads {error}, which this video is not given. Give it among its `inputs` or "
                "`extras`."
            ) from error
        return unpack_streams(self._family, self._expert(**arguments), batch)[VIDEO]

    def _scheduler(self) -> Any:
        """A fresh stock scheduler whose sigmas are noise levels. Solvers remember their steps, so chunks share none."""
        from diffusers import FlowMatchEulerDiscreteScheduler

        own, steps, shift = self._pipeline.scheduler, self._request.steps, self._request.shift
        if own.config.get("use_flow_sigmas"):
            scheduler = shifted_scheduler(own, shift)
            scheduler.set_timesteps(steps, device=self._device)
        else:
            # Pipelines space Euler's steps in their own code, some of them in other units than levels.
            frames, height, width = self._size
            frames = self._chunks.frames + self._chunks.context if self._chunks else frames
            tokens = self._family.geometry.tokens((frames, height, width))
            scheduler = FlowMatchEulerDiscreteScheduler(
                shift=shift or training_shift(self._settings, self._family.process, tokens),
                shift_terminal=own.config.get("shift_terminal") if steps > 1 else None,
            )
            scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), device=self._device)
        scheduler.set_begin_index(0)
        return scheduler


def _usual_guidance(pipeline: Any) -> float:
    parameter = inspect.signature(pipeline.__call__).parameters.get("guidance_scale")
    return float(parameter.default) if parameter and isinstance(parameter.default, int | float) else 1.0
