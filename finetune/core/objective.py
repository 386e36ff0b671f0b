"""The interface of an objective: pure maths that never sees the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Process:
    """The noising process that a model was pretrained on, as its family reads it from the checkpoint."""

    kind: Literal["flow", "v_prediction", "edm"] = "flow"
    shift: Callable[[int], float] = lambda tokens: 1.0  # the usual shift for a sample of this many tokens
    alphas_cumprod: Tensor | None = None  # v-prediction
    sigma_data: float = 0.5  # EDM

    def steps(self, levels: Tensor) -> Tensor:
        """v-prediction: each level's integer timestep. Uniform levels give every step the same chance."""
        if self.alphas_cumprod is None:
            raise ValueError("Only a process with `alphas_cumprod` has integer timesteps.")
        count = len(self.alphas_cumprod)
        return (levels * count).long().clamp(max=count - 1)

    def sigmas(self, levels: Tensor) -> Tensor:
        """EDM: each level's ratio of noise to signal, kept finite and above zero so that it has a logarithm."""
        return (levels / (1 - levels)).clamp(1e-6, 1e6)


class Objective(ABC):
    """Noise levels run from 0 (clean) to 1 (noise) for every objective."""

    @abstractmethod
    def draw_levels(
        self, count: int, generator: torch.Generator, *, tokens: int, bounds: tuple[float, float] = (0.0, 1.0)
    ) -> Tensor:
        """`count` independent fp32 levels, after any shift, inside `bounds`, for a sample of `tokens` tokens."""

    @abstractmethod
    def corrupt(self, clean: Tensor, noise: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        """The denoiser's input and its target, for latents [B,C,F,H,W] and levels [B,F]."""

    def weight(self, levels: Tensor) -> Tensor:
        """The loss weight of each level, [B,F]."""
        return torch.ones_like(levels)
