"""Distributions of noise levels."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


def shifted(levels: Tensor, shift: float) -> Tensor:
    """Multiply the ratio of noise to signal by `shift`, as the stock flow schedulers do. 1 / shift undoes it."""
    return shift * levels / (1 + (shift - 1) * levels)


@dataclass(frozen=True, kw_only=True)
class LevelDistribution:
    """A distribution on [0, 1], followed by a shift."""

    kind: Literal["uniform", "logit_normal"]
    mean: float
    std: float
    shift: float

    def cdf(self, levels: Tensor) -> Tensor:
        unshifted = shifted(levels, 1 / self.shift).clamp(0, 1)
        return unshifted if self.kind == "uniform" else torch.special.ndtr((unshifted.logit() - self.mean) / self.std)

    def quantile(self, shares: Tensor) -> Tensor:
        if self.kind == "logit_normal":
            shares = (self.mean + self.std * torch.special.ndtri(shares)).sigmoid()
        return shifted(shares, self.shift)

    def draw(self, count: int, generator: torch.Generator, bounds: tuple[float, float]) -> Tensor:
        """`count` fp32 levels in [low, high). The inverse CDF uses one random number for each, whatever the bounds."""
        edges = torch.tensor(bounds, dtype=torch.float64)
        start, end = self.cdf(edges)
        shares = start + (end - start) * torch.rand(count, generator=generator, dtype=torch.float64)
        # One step inwards, so that rounding to fp32 never hands a level to the neighbouring expert.
        low, high = torch.nextafter(edges.float(), edges.float().flip(0))
        return self.quantile(shares).float().clamp(low, high)
