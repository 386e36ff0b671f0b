"""The stock block-causal attention, for any number of frames.

The stock forward pass raises unless the block size divides the frames. Here the last block may be short, as it is
for a still, or for the last chunk of a clip. Where the block size does divide them, the mask is the stock one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def block_causal_mask(grid: Sequence[int], block: int, device: torch.device) -> Tensor | None:
    """[1,1,S,S] for a grid of (F, H, W) tokens. None where it would hide nothing, which keeps the fast kernels."""
    frames, rows, columns = grid
    if block == 1 or frames <= block:  # To the stock model, blocks of one frame mean no mask.
        return None
    blocks = torch.arange(frames * rows * columns, device=device) // (block * rows * columns)
    return (blocks[None] <= blocks[:, None])[None, None]


class BlockCausal:
    """Hooks that replace the model's mask. Its weights, its config and its arguments stay the stock ones."""

    def __init__(self, model: Any) -> None:
        self.trained = self.block = model.config.num_frame_per_block
        model.register_forward_pre_hook(self._hide_block_size)
        model.register_forward_hook(self._restore_block_size, always_call=True)
        model.rope.register_forward_hook(self._attach_mask)
        for block in model.blocks:
            block.register_forward_pre_hook(_detach_mask)

    def _hide_block_size(self, model: Any, args: Any) -> None:
        # A stock call with `causal_block_size` overwrites the config. That holds for sampling, never for training.
        self.block = self.trained if torch.is_grad_enabled() else model.config.num_frame_per_block
        model.register_to_config(num_frame_per_block=1)

    def _restore_block_size(self, model: Any, args: Any, output: Any) -> None:
        model.register_to_config(num_frame_per_block=self.block)

    def _attach_mask(self, rope: Any, args: tuple[Tensor], positions: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
        # The mask travels with the positions, so that a block which is recomputed later gets the same one.
        grid = [size // patch for size, patch in zip(args[0].shape[2:], rope.patch_size, strict=True)]
        return (*positions, block_causal_mask(grid, self.block, args[0].device))


def _detach_mask(block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    tokens, text, modulation, (cos, sin, mask), _ = args
    return tokens, text, modulation, (cos, sin), mask
