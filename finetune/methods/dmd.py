"""`method: dmd`: distribution matching distillation (Yin et al., 2024), without a regression or a GAN loss.

The student makes videos in a few steps. The critic learns to denoise those videos, and the teacher can denoise real
ones. Where the two disagree is the gradient of the KL divergence between the student's videos and the teacher's.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from finetune.config.recipe import Recipe
from finetune.core.batch import VIDEO, Batch
from finetune.errors import UserError
from finetune.methods.causal import Predict, causal_batch, plain_batch
from finetune.methods.few_steps import denoised, last_input, noised, student_levels
from finetune.methods.method import Loss, Method
from finetune.methods.roles import Models, Role
from finetune.methods.work_item import Rng, WorkItem

_LEAST_ERROR = 1e-6  # keeps the gradient finite where the teacher agrees with the student exactly


class DMD(Method):
    """Its arguments are the recipe's `method` keys.

    Args:
        guidance: the teacher's CFG scale, which the student then has built in. 1 is none.
        negative_prompt: what that guidance steers away from. By default, what the model's makers recommend.
        student_every: the student takes every so-manyth update, and the critic all others.
        critic_lr: in place of `optimizer.lr`, which is the student's.
        teacher: a LoRA or a pipeline. By default, the model that the student starts as.
        critic: likewise, what the critic starts as. By default, the teacher.
        from_clips: whether the student's step starts from a noised clip, and not from its own earlier steps.
        normalize: whether a sample's gradient is divided by the teacher's mean error on it.
    """

    defaults: ClassVar[Mapping[str, Any]] = {
        # Near 0 and 1, neither denoiser says much about the video.
        "objective": {"student_steps": 4, "timesteps": "uniform", "level_range": [0.02, 0.98]},
        "data": {"caption_dropout": 0.0},  # the student is never asked without a prompt
    }

    def __init__(
        self,
        guidance: Annotated[float, Field(ge=1, le=1000)] = 4.0,
        negative_prompt: str | None = None,
        student_every: Annotated[int, Field(ge=2)] = 5,
        critic_lr: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None,
        teacher: str | None = None,
        critic: str | None = None,
        from_clips: bool = False,
        normalize: bool = True,
    ) -> None:
        self.guidance, self.negative_prompt, self.student_every = guidance, negative_prompt, student_every
        self.critic_lr, self.teacher, self.critic = critic_lr, teacher, critic
        self.needs_clips, self.normalize = from_clips, normalize

    def configure(self, recipe: Recipe) -> None:
        if not (self.family.student and recipe.objective.student_steps):
            raise UserError(
                "Distillation needs the student's number of steps. Set `objective.student_steps`, say to 4."
            )
        if recipe.objective.chunks or recipe.objective.frames_per_timestep:
            key = "chunks" if recipe.objective.chunks else "frames_per_timestep"
            raise UserError(
                f"Distillation scores a whole video at one noise level. Remove `objective.{key}`; an autoregressive "
                "student takes `objective.causal`."
            )
        self._check_causal(recipe)
        self.levels = student_levels(self.family.student.steps, self.family.student.shift)
        teacher = self.teacher or self._usual_teacher(recipe)
        critic = Role("critic", lr=self.critic_lr, start=self.critic or teacher)
        self.roles = (Role("student"), critic, Role("teacher", trains=False, start=teacher))
        if self.guidance > 1:
            usual = self.family.negative_prompt or ""
            self.prompts = (usual if self.negative_prompt is None else self.negative_prompt,)

    def turn(self, step: int) -> str:
        return "critic" if step % self.student_every else "student"

    def prepare(self, item: WorkItem, rng: Rng) -> WorkItem:
        """Teacher and critic see a whole video at once, at the level that was drawn for its first scored frame."""
        batch = plain_batch(item.batch, self.family)
        level = batch.levels.gather(1, batch.given.int().argmin(1, keepdim=True))
        weights = item.weights[VIDEO][:, :, -batch.noisy.shape[2] :]
        if self.family.causal:  # `objective.weighting` followed each block's own level
            weights = batch.mask * self.objective.weight(level)[:, :, None, None, None]
            weights = weights / (batch.mask.sum((1, 2, 3, 4), keepdim=True) * batch.clean.shape[1]).clamp(min=1e-12)
        batch = noised(batch, batch.clean, batch.noise, level, self.objective)
        return replace(item, batch=batch, weights={VIDEO: weights})

    def loss(self, item: WorkItem, models: Models, rng: Rng) -> Loss:
        # Sharded ranks need equal numbers of passes, so the whole update stops at one step.
        steps = 1 + int(torch.randint(len(self.levels), (), generator=rng.per_step("exit step")))
        video = self.generate(item, self.levels[:steps], models, rng)
        batch = noised(item.batch, video.detach(), rng.randn_like(video, "scored"), item.batch.levels, self.objective)
        by_critic = models.predict("critic", batch)
        if models.turn == "critic":
            return Loss(item.mean((by_critic - batch.target).square()))

        by_teacher = denoised(batch, self._guided(batch, models))
        gradient = denoised(batch, by_critic) - by_teacher
        if self.normalize:
            by_frame = (batch.clean - by_teacher).abs().mean((1, 3, 4))  # 0 in given frames
            error = by_frame.sum(1) / (~batch.given).sum(1)
            gradient = gradient / error.clamp(min=_LEAST_ERROR)[:, None, None, None, None]
        # Its derivative by the video is `gradient`.
        return Loss(item.mean((video - video.detach() + gradient).square()) / 2)

    def generate(self, item: WorkItem, levels: list[float], models: Models, rng: Rng) -> Tensor:
        """The student's video after a step at each of `levels`. On its turn, gradients flow through the last step."""
        batch = item.batch
        if self.needs_clips:
            return self._last_step(noised(batch, batch.clean, batch.noise, levels[-1], self.objective), models)
        predict = partial(models.predict, "student", grad=False)
        return self._last_step(self._last_input(batch, levels, predict, rng), models)

    def _last_input(self, batch: Batch, levels: list[float], predict: Predict, rng: Rng) -> Batch:
        def fresh_noise(step: int) -> Tensor:
            return rng.randn_like(batch.noise, f"step {step} from frame {batch.start}")

        return last_input(batch, levels, predict, fresh_noise, self.objective)

    def _last_step(self, batch: Batch, models: Models) -> Tensor:
        packed = causal_batch(batch, self.family.causal, self.family) if self.family.causal else batch
        return denoised(batch, models.predict("student", packed)[:, :, -batch.noisy.shape[2] :])

    def _guided(self, batch: Batch, models: Models) -> Tensor:
        prediction = models.predict("teacher", batch)
        if self.guidance == 1:
            return prediction
        text = self.texts[self.prompts[0]]
        negative = {name: one.to(prediction.device).expand(len(prediction), *one.shape) for name, one in text.items()}
        unguided = models.predict("teacher", replace(batch, conditions=batch.conditions | negative))
        return torch.lerp(unguided, prediction, self.guidance)

    def _check_causal(self, recipe: Recipe) -> None:
        if recipe.objective.causal and not self.needs_clips:
            raise UserError(
                "A causal student needs earlier blocks to look at. For its own, choose `method: self_forcing`. For "
                "those of your clips, set `method.from_clips: true`."
            )

    def _usual_teacher(self, recipe: Recipe) -> str | None:
        """None is the student's own start. A causal student's start has unlearned how to see a whole video."""
        if not recipe.objective.causal:
            return None
        if self.family.added_modules(self.family.denoisers[0].name):
            raise UserError(
                f"The teacher must know the modules that {self.family.name} adds, and must not be causal. Train one "
                "without `objective.causal`, and name its export in `method.teacher`."
            )
        if not (recipe.lora and recipe.lora.init_from):
            raise UserError(
                "The student starts as `model.path`, and its teacher must be a model that is not causal. Name that "
                "one in `method.teacher`; or name the LoRA of the causal stage in `lora.init_from`, and the teacher is "
                "the model under it."
            )
        return recipe.model.path
