"""The sampler of a distilled student. Training and `generate` both call it.

Each step predicts the clean video outright, and the next step starts from that prediction under fresh noise.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from finetune.core.batch import Batch
from finetune.core.objective import Objective
from finetune.objectives.levels import shifted


def student_levels(steps: int, shift: float) -> list[float]:
    """The noise level at which each step starts: evenly spaced from 1, and then shifted."""
    return shifted(torch.arange(steps, 0, -1, dtype=torch.float64) / steps, shift).tolist()


def noised(batch: Batch, clean: Tensor, noise: Tensor, level: float | Tensor, objective: Objective) -> Batch:
    """The batch with another video in it, at `level`: one for all, or [B,F]. Given frames stay as they are."""
    levels = level * ~batch.given
    clean = torch.where(batch.given[:, None, :, None, None], batch.clean, clean)
    noisy, target = objective.corrupt(clean, noise, levels)
    return replace(batch, clean=clean, noise=noise, noisy=noisy, target=target, levels=levels)


def denoised(batch: Batch, prediction: Tensor) -> Tensor:
    """The clean latents that a flow-matching prediction points to."""
    return batch.noisy - batch.levels[:, None, :, None, None] * prediction


def last_input(
    batch: Batch,
    levels: Sequence[float],
    predict: Callable[[Batch], Tensor],
    fresh_noise: Callable[[int], Tensor],
    objective: Objective,
) -> Batch:
    """Start from the batch's noise, take all steps but the last of `levels`, and return what that one is given."""
    batch = noised(batch, torch.zeros_like(batch.clean), batch.noise, levels[0], objective)
    for step, level in enumerate(levels[1:], start=1):
        batch = noised(batch, denoised(batch, predict(batch)), fresh_noise(step), level, objective)
    return batch
