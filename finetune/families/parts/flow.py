"""Noise levels as the timesteps of a flow model."""

from collections.abc import Sequence

from torch import Tensor

from finetune.core.batch import Batch
from finetune.core.timesteps import expand_token_timesteps


def timesteps(batch: Batch, patch: Sequence[int]) -> Tensor:
    """fp32, from 0 to 1000: [B], or [B,S] in a run whose frames can have unlike levels."""
    if batch.per_frame:
        return expand_token_timesteps(1000 * batch.levels, batch.noisy.shape[2:], patch)
    return 1000 * batch.levels[:, 0]
