"""What a method is given: one micro-batch, and random numbers that are the same on any hardware."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from finetune.core.batch import VIDEO, Batch, Tensors
from finetune.core.seeding import generator
from finetune.data import Bucket


@dataclass(frozen=True, kw_only=True)
class Rng:
    """Draws that depend on the seed, the step, the sample's place in the update and a `purpose`, and on nothing else.

    So the same purpose gives the same numbers again. Use another for each draw.
    """

    seed: int
    step: int
    positions: tuple[int, ...]  # of the samples in their update
    frame: int  # the first that is scored, which tells a clip's chunks apart

    def per_sample(self, purpose: str) -> list[torch.Generator]:
        """A CPU generator for each sample."""
        return [generator(self.seed, self.step, one, self.frame, "method", purpose) for one in self.positions]

    def randn_like(self, tensor: Tensor, purpose: str) -> Tensor:
        """Gaussian noise like `tensor`, whose first dimension counts the samples."""
        draws = [torch.randn(tensor.shape[1:], generator=source) for source in self.per_sample(purpose)]
        return torch.stack(draws).to(tensor)

    def per_step(self, purpose: str) -> torch.Generator:
        """One CPU generator for the whole update, for a choice that all ranks must make alike."""
        return generator(self.seed, self.step, "method", purpose)


@dataclass(frozen=True, kw_only=True)
class WorkItem:
    """A micro-batch, a chunk of one, or a filler."""

    batch: Batch
    weights: Tensors  # of each scored stream, [B,1,F,H,W]: its mask and loss weighting, over the sample's size
    rng: Rng
    bucket: Bucket
    filler: bool = False  # it keeps a rank in step with the others, and its loss is thrown away
    text_tokens: int | None = None  # of the longest caption, where the family knows
    longest: int = 0  # under FSDP2, the most latent frames among the items that the ranks run together with this one
    sample_weights: Tensor | None = None  # [B]: the sources' `weight`, which the engine multiplies the losses by
    preserved: Tensor | None = None  # [B] bool: of `role: preserve`. None, on all ranks, if the update holds none.
    guidance: float = 1.0  # `objective.guidance`
    null_text: Tensors = field(default_factory=dict)  # above 1: the null prompt, in place of the conditions so named

    def mean(self, errors: Tensor, stream: str = VIDEO) -> Tensor:
        """Errors [B,C,F,H,W] as each sample's weighted mean, [B]. The chunks of a clip add up to the clip's mean."""
        return (errors * self.weights[stream]).flatten(1).sum(1)

    def map(self, change: Callable[[Tensor], Tensor]) -> "WorkItem":
        """A copy with `change` applied to every tensor."""
        weights = {name: change(tensor) for name, tensor in self.weights.items()}
        null_text = {name: change(tensor) for name, tensor in self.null_text.items()}
        by_sample = {"sample_weights": self.sample_weights, "preserved": self.preserved}
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in by_sample.items() if tensor is not None}
        return replace(self, batch=self.batch.map(change), weights=weights, null_text=null_text, **changed)

    def to(self, device: torch.device) -> "WorkItem":
        return self.map(lambda tensor: tensor.to(device, non_blocking=tensor.is_pinned()))
