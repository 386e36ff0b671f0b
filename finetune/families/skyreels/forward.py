"""SkyReels' forward pass with Wan's shortcuts. The stock one repeats each frame's modulation for all its tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from finetune.core.tuning import FastPath
from finetune.families.parts import wan_block


def tuning(model: Any) -> FastPath:
    return FastPath(
        shorten=partial(wan_block.collapsed, model),
        forward=_forward,
        parts=wan_block.stand_ins(model.blocks, _block),
        embedders=(model.condition_embedder,),
    )


def _forward(
    model: Any,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    fps: list[int],
    text_bias: Tensor | None = None,
    **constants: bool,
) -> tuple[Tensor]:
    """`timestep` is [B,F]. The causal mask comes with the positions."""
    positions = model.rope(hidden_states)
    tokens = model.patch_embedding(hidden_states).flatten(2).transpose(1, 2).contiguous()
    time, modulation, text, _ = model.condition_embedder(timestep, encoder_hidden_states)
    if model.config.inject_sample_info:
        rate = torch.full((1,), fps[0], device=tokens.device)
        modulation = modulation + model.fps_projection(model.fps_embedding(rate))
    modulation = modulation.unflatten(-1, (6, -1)).transpose(1, 2)
    for block in model.blocks:
        tokens = block(tokens, text, modulation, positions, None, text_bias=text_bias)
    return (wan_block.head(model, tokens, time, hidden_states),)


def _block(block: Any, tokens: Tensor, text: Tensor, modulation: Tensor, *rest: Any, **options: Any) -> Tensor:
    """Here the six parts of the modulation come before the frames."""
    modulation = modulation.transpose(1, 2) if modulation.ndim == 4 else modulation
    return wan_block.block_forward(block, tokens, text, modulation, *rest, **options)
