"""Flow matching, v-prediction and EDM.

Each target is scaled so that the loss which its authors prescribe is a plain squared error.
"""

import math

import torch
from torch import Tensor

from finetune.config.objective import ObjectiveSettings
from finetune.core.objective import Objective, Process
from finetune.objectives.levels import LevelDistribution

_BELL_FLOOR = math.exp(-0.5)
_BELL_MEAN = math.sqrt(math.pi / 2) * math.erf(math.sqrt(0.5)) - _BELL_FLOOR


def training_shift(settings: ObjectiveSettings, process: Process, tokens: int) -> float:
    """The recipe's own, or else the model's for a sample of this many tokens, up to `max_shift`."""
    return settings.shift or min(process.shift(tokens), settings.max_shift or math.inf)


class Diffusion(Objective):
    """What the three share: the recipe's distribution of levels, and its loss weights."""

    def __init__(self, settings: ObjectiveSettings, process: Process) -> None:
        self.settings = settings
        self.process = process

    def draw_levels(
        self, count: int, generator: torch.Generator, *, tokens: int, bounds: tuple[float, float] = (0.0, 1.0)
    ) -> Tensor:
        settings = self.settings
        shift = training_shift(settings, self.process, tokens)
        levels = LevelDistribution(
            kind=settings.timesteps, mean=settings.logit_mean, std=settings.logit_std, shift=shift
        )
        return levels.draw(count, generator, bounds)

    def weight(self, levels: Tensor) -> Tensor:
        if self.settings.weighting == "uniform":
            return torch.ones_like(levels)
        # A Gaussian around the middle, lowered to zero at both ends, with a mean of one over [0, 1].
        return (torch.exp(-2 * (levels - 0.5) ** 2) - _BELL_FLOOR).clamp(min=0) / _BELL_MEAN


class FlowMatching(Diffusion):
    """A straight line from the latent to the noise. The target is its direction."""

    def corrupt(self, clean: Tensor, noise: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        level = _over_latents(levels)
        return (1 - level) * clean + level * noise, noise - clean


class VPrediction(Diffusion):
    """A variance-preserving process with a table of steps (Salimans and Ho, 2022)."""

    def corrupt(self, clean: Tensor, noise: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        steps = self.process.steps(levels)
        assert self.process.alphas_cumprod is not None
        alpha = _over_latents(self.process.alphas_cumprod.to(levels.device)[steps])
        signal, spread = alpha.sqrt().to(clean.dtype), (1 - alpha).sqrt().to(clean.dtype)
        return signal * clean + spread * noise, signal * noise - spread * clean


class EDM(Diffusion):
    """The preconditioned network of Karras et al. (2022), at sigma = level / (1 - level).

    Written in levels, not in sigmas, its input and target are finite at both ends.
    """

    def corrupt(self, clean: Tensor, noise: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        level, data = _over_latents(levels), self.process.sigma_data
        std = torch.hypot(level, data * (1 - level))
        return ((1 - level) * clean + level * noise) / std, (level * clean / data - data * (1 - level) * noise) / std


def _over_latents(values: Tensor) -> Tensor:
    """[B,F] as [B,1,F,1,1]."""
    return values[:, None, :, None, None]
