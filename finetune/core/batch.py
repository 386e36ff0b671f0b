"""What one forward pass is given."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Samples of one shape, noised. A still has F = 1. Latents and levels are fp32."""

    clean: Tensor  # [B,C,F,H,W], normalised latents
    noise: Tensor  # [B,C,F,H,W]
    noisy: Tensor  # [B,C,F,H,W], scaled as the denoiser takes it
    target: Tensor  # [B,C,F,H,W]
    levels: Tensor  # [B,F], from 0 (clean) to 1 (noise)
    given: Tensor  # [B,F] bool: frames that are context, and are not scored
    mask: Tensor  # [B,1,F,H,W]: how much each element counts in the loss
    per_frame: bool = False  # whether this run's levels can differ between a sample's frames
    conditions: Tensors = field(default_factory=dict)  # the family's own, each [B,...]
    extras: Tensors = field(default_factory=dict)  # the user's columns: [B] or [B,pixel frames,...]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """A copy with `change` applied to every tensor."""

        def visit(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: change(tensor) for name, tensor in value.items()}
            return change(value) if isinstance(value, Tensor) else value

        return replace(self, **{item.name: visit(getattr(self, item.name)) for item in fields(self)})

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=tensor.is_pinned()))
