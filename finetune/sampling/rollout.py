"""Generating chunk by chunk, to any length, with the context and the forward pass that trained the model."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.config.objective import ObjectiveSettings
from finetune.core.batch import VIDEO, Batch, Tensors
from finetune.core.seeding import generator
from finetune.families.base import Family, SampleRequest
from finetune.families.parts.schedule import shifted_scheduler
from finetune.methods.roles import unpack_streams
from finetune.models.meta import DTYPES
from finetune.objectives import build_objective, training_shift
from finetune.objectives.chunks import Chunk, chunks_of


def generate(
    family: Family,
    pipeline: Any,
    request: SampleRequest,
    settings: ObjectiveSettings,
    precision: str,
    device: torch.device,
) -> Tensor:
    """uint8 frames [F,H,W,3] on the CPU: rolled out if the run trains in chunks, and else by the stock pipeline."""
    if settings.chunks is None:
        return family.generate(pipeline, request)
    # For the family's refusals, such as a safety checker's, which a rollout must meet too.
    family.call_arguments(pipeline, request)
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
        assert settings.chunks is not None
        self._settings, self._chunks, self._family, self._dtype = settings, settings.chunks, family, DTYPES[precision]
        self._pipeline, self._request, self._device = pipeline, request, device
        self._model = getattr(pipeline, family.denoisers[0].name)
        self._objective = build_objective(settings, family.process)
        self._size = family.geometry.latent_size((request.frames, request.height, request.width))
        self._guidance = _usual_guidance(pipeline) if request.guidance is None else request.guidance
        texts = [request.text, request.negative] if self._guidance > 1 else [request.text]
        self._texts = [{name: value[None].to(device) for name, value in text.items()} for text in texts]

    @torch.no_grad()
    def latents(self) -> Tensor:
        """Normalised, [1,C,F,H,W]."""
        latents = torch.zeros(1, self._family.geometry.channels, *self._size, device=self._device)
        known = 0
        if self._request.image is not None:
            latents[0, :, :1], known = self._encode_image(), 1
        todo = [chunk for chunk in chunks_of(self._size[0], self._chunks) if chunk.stop > known]
        with self._pipeline.progress_bar(total=len(todo)) as bar:
            for chunk in todo:
                first = max(chunk.scored, known)
                latents[:, :, first : chunk.stop] = self._denoise(latents, chunk, first)
                bar.update()
        return latents

    def _encode_image(self) -> Tensor:
        pixels = torch.from_numpy(np.array(self._request.image)).permute(2, 0, 1)[:, None] / 127.5 - 1
        return self._family.media_encoder(self._device)(pixels)["mean"]

    def _denoise(self, latents: Tensor, chunk: Chunk, first: int) -> Tensor:
        """The latent frames from `first` to the chunk's end, given those before them."""
        clean, given = latents[:, :, chunk.start : chunk.stop], first - chunk.start
        draws = (
            generator(self._request.seed, frame, chunk.scored, "rollout") for frame in range(chunk.start, chunk.stop)
        )
        noise = torch.stack([torch.randn(clean[:, :, 0].shape, generator=draw) for draw in draws], dim=2).to(
            self._device
        )
        levels = torch.zeros(1, clean.shape[2], device=self._device)
        # The middle of the range that training drew from. A given first frame is clean until it becomes context.
        levels[:, : chunk.scored - chunk.start] = self._chunks.context_noise / 2
        context = self._objective.corrupt(clean, noise, levels)[0][:, :, :given]
        scheduler, sample = self._scheduler(), noise[:, :, given:]
        for timestep, level in zip(scheduler.timesteps, scheduler.sigmas.tolist(), strict=False):
            levels[:, given:] = level
            noisy = torch.cat([context, sample], dim=2)
            prediction, *negative = (
                self._predict(_batch(clean, noise, noisy, levels.clone(), given, text, chunk))[:, :, given:]
                for text in self._texts
            )
            if negative:
                prediction = torch.lerp(negative[0], prediction, self._guidance)
            sample = scheduler.step(prediction, timestep, sample, return_dict=False)[0]
        return sample

    def _predict(self, batch: Batch) -> Tensor:
        output = self._model(**self._family.pack(batch, self._dtype))
        return unpack_streams(self._family, output, batch)[VIDEO]

    def _scheduler(self) -> Any:
        """A fresh stock scheduler whose sigmas are noise levels. Solvers remember their steps, so chunks share none."""
        from diffusers import FlowMatchEulerDiscreteScheduler

        own, steps, shift = self._pipeline.scheduler, self._request.steps, self._request.shift
        if own.config.get("use_flow_sigmas"):
            scheduler = shifted_scheduler(own, shift)
            scheduler.set_timesteps(steps, device=self._device)
        else:
            # Pipelines space Euler's steps in their own code, some of them in other units than levels.
            _, height, width = self._size
            tokens = self._family.geometry.tokens((self._chunks.frames + self._chunks.context, height, width))
            scheduler = FlowMatchEulerDiscreteScheduler(
                shift=shift or training_shift(self._settings, self._family.process, tokens),
                shift_terminal=own.config.get("shift_terminal") if steps > 1 else None,
            )
            scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), device=self._device)
        scheduler.set_begin_index(0)
        return scheduler


def _batch(
    clean: Tensor, noise: Tensor, noisy: Tensor, levels: Tensor, given: int, text: Tensors, chunk: Chunk
) -> Batch:
    """What is still unknown, the target and the chunk's clean latents, is zero."""
    is_given = (torch.arange(levels.shape[1], device=levels.device) < given)[None]
    return Batch(
        clean=clean,
        noise=noise,
        noisy=noisy,
        target=torch.zeros_like(noisy),
        levels=levels,
        given=is_given,
        mask=torch.ones_like(noisy[:, :1]) * ~is_given[:, None, :, None, None],
        per_frame=True,
        conditions=text,
        start=chunk.start,
    )


def _usual_guidance(pipeline: Any) -> float:
    parameter = inspect.signature(pipeline.__call__).parameters.get("guidance_scale")
    return float(parameter.default) if parameter and isinstance(parameter.default, int | float) else 1.0
