"""Generating with the forward pass that trained the model, for videos that its stock pipeline cannot make.

Those are videos made chunk by chunk, to any length, and videos with given frames, inputs or extras that it cannot take.
"""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.config.objective import ObjectiveSettings
from finetune.core.batch import VIDEO, Batch, Tensors
from finetune.core.seeding import generator
from finetune.errors import UserError
from finetune.families.base import Family, SampleRequest
from finetune.families.parts.schedule import shifted_scheduler
from finetune.methods.batches import condition_stream
from finetune.methods.custom import settings_vary_by_frame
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
) -> Tensor:
    """uint8 frames [F,H,W,3] on the CPU: by the stock pipeline where it can, and else rolled out."""
    if not needs_rollout(request, settings, family):
        return family.generate(pipeline, request)
    # For the family's refusals, such as a safety checker's, which a rollout must meet too.
    family.call_arguments(pipeline, replace(request, last_image=None, inputs={}))
    return family.decode(pipeline, Rollout(family, pipeline, request, settings, precision, device).latents())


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
        self._given = encode_given(request, family, device)

    @torch.no_grad()
    def latents(self) -> Tensor:
        """Normalised, [1,C,F,H,W]."""
        latents, known = self._given.latents.clone(), self._given.known
        todo = [chunk for chunk in chunks_of(self._size[0], self._chunks) if not known[chunk.scored : chunk.stop].all()]
        with self._pipeline.progress_bar(total=len(todo) * self._request.steps) as bar:
            for chunk in todo:
                wanted = [frame for frame in range(chunk.scored, chunk.stop) if not known[frame]]
                latents[:, :, wanted] = self._denoise(latents, chunk, wanted, bar)
        return latents

    def _denoise(self, latents: Tensor, chunk: Chunk, wanted: list[int], bar: Any) -> Tensor:
        """The `wanted` latent frames, given the chunk's others."""
        frames, places = range(chunk.start, chunk.stop), [frame - chunk.start for frame in wanted]
        clean = latents[:, :, chunk.start : chunk.stop]
        draws = (generator(self._request.seed, frame, chunk.scored, "rollout") for frame in frames)
        noise = torch.stack([torch.randn(clean[:, :, 0].shape, generator=draw) for draw in draws], dim=2)
        noise, levels = noise.to(self._device), torch.zeros(1, len(frames), device=self._device)
        if self._chunks:
            # The middle of the range that training drew from. A given frame is clean until it becomes context.
            levels[:, : chunk.scored - chunk.start] = self._chunks.context_noise / 2
        given = torch.tensor([[frame not in wanted for frame in frames]], device=self._device)
        context = self._batch(clean, noise, levels, given, chunk)
        scheduler, sample = self._scheduler(), noise[:, :, places]
        for timestep, level in zip(scheduler.timesteps, scheduler.sigmas.tolist(), strict=False):
            noisy = context.noisy.clone()
            noisy[:, :, places] = sample
            batch = replace(context, noisy=noisy, levels=levels.masked_fill(~given, level))
            prediction, *negative = (self._predict(batch, text, level)[:, :, places] for text in self._texts)
            if negative:
                prediction = torch.lerp(negative[0], prediction, self._guidance)
            sample = scheduler.step(prediction, timestep, sample, return_dict=False)[0]
            bar.update()
        return sample

    def _batch(self, clean: Tensor, noise: Tensor, levels: Tensor, given: Tensor, chunk: Chunk) -> Batch:
        """What is still unknown, the target and the clean latents of the frames to be made, is zero."""
        family, span = self._family, slice(chunk.start, chunk.stop)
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
            extras={
                name: (rows[pixels] if rows.ndim else rows)[None].to(self._device)
                for name, rows in self._request.extras.items()
            },
            streams=streams,
            start=chunk.start,
        )

    def _predict(self, batch: Batch, text: Tensors, level: float) -> Tensor:
        batch = replace(batch, conditions=batch.conditions | text)
        boundary = self._family.source.index.get("boundary_ratio")
        model = getattr(self._pipeline, "transformer_2" if boundary and level < boundary else "transformer")
        try:
            arguments = self._family.pack(batch, self._dtype)
        except KeyError as error:
            raise UserError(
                f"{self._family.name} reads {error}, which this video is not given. Give it among its `inputs` or "
                "`extras`."
            ) from error
        return unpack_streams(self._family, model(**arguments), batch)[VIDEO]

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
