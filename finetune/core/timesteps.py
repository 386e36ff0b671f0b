"""Timesteps per token."""

from collections.abc import Sequence

import torch
from torch import Tensor


def expand_token_timesteps(timesteps: Tensor, latent_size: Sequence[int], patch_size: Sequence[int]) -> Tensor:
    """One fp32 timestep per token, [B,S], in frame, row, column order.

    Args:
        timesteps: one per sample, [B], or one per latent frame, [B,F].
        latent_size: (F, H, W) of the latent.
        patch_size: (pt, ph, pw) of the model.

    Raises:
        ValueError: if the patch does not divide the latent, or timesteps differ inside a temporal patch.
    """
    if len(latent_size) != 3 or len(patch_size) != 3 or min(*latent_size, *patch_size) < 1:
        raise ValueError(f"Sizes must be three positive numbers each, not {latent_size} and {patch_size}.")
    if any(size % patch for size, patch in zip(latent_size, patch_size, strict=True)):
        raise ValueError(f"The patch {tuple(patch_size)} does not divide the latent size {tuple(latent_size)}.")
    frames, rows, columns = (size // patch for size, patch in zip(latent_size, patch_size, strict=True))
    timesteps = timesteps.to(torch.float32)
    if timesteps.ndim == 1:
        return timesteps[:, None].repeat(1, frames * rows * columns)
    if timesteps.ndim != 2 or timesteps.shape[1] != latent_size[0]:
        raise ValueError(f"Timesteps must be [B] or [B,{latent_size[0]}], not {list(timesteps.shape)}.")
    patches = timesteps.unflatten(1, (frames, patch_size[0]))
    # The comparison waits for the device, so it is made only where it can fail.
    if patch_size[0] > 1 and bool((patches != patches[..., :1]).any()):
        raise ValueError(f"Timesteps differ inside a temporal patch. Give each {patch_size[0]} frames one value.")
    return patches[..., 0].repeat_interleave(rows * columns, dim=1)
