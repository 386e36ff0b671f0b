"""LTX-Video's forward pass with less work: modulation per frame, and text without most of its masked padding."""

from typing import Any

import torch
from torch import Tensor

from finetune.core.tuning import Arguments, FastPath, Redundancy
from finetune.families.parts.shortcuts import add_gated, fewer_timesteps, scale_and_shift, trimmed

_MASKED = -10000.0  # what the stock model adds to the scores of padding


def tuning(model: Any) -> FastPath:
    parts = dict.fromkeys(model.transformer_blocks, _block)
    return FastPath(
        shorten=_shorten, forward=_forward, parts=parts, embedders=(model.time_embed, model.caption_projection)
    )


def _shorten(arguments: Arguments, redundancy: Redundancy) -> Arguments:
    return trimmed(
        fewer_timesteps(arguments, redundancy), redundancy, "encoder_hidden_states", "encoder_attention_mask"
    )


def _forward(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    encoder_attention_mask: Tensor,
    return_dict: bool,
    **positions: Any,
) -> tuple[Tensor]:
    """`timestep` is [B], or [B,G] for G groups of tokens."""
    rotary = model.rope(hidden_states, **positions)
    bias = (1 - encoder_attention_mask.to(hidden_states.dtype))[:, None] * _MASKED
    tokens, text = model.proj_in(hidden_states), model.caption_projection(encoder_hidden_states)
    embedded = model.time_embed(timestep.flatten(), batch_size=len(tokens), hidden_dtype=tokens.dtype)
    modulation, time = (part.unflatten(0, (len(tokens), -1)) for part in embedded)
    for block in model.transformer_blocks:
        tokens = block(
            hidden_states=tokens,
            encoder_hidden_states=text,
            temb=modulation,
            image_rotary_emb=rotary,
            encoder_attention_mask=bias,
        )
    shift, scale = (model.scale_shift_table + time[:, :, None]).unbind(2)
    return (model.proj_out(scale_and_shift(model.norm_out(tokens), scale, shift)),)


def _block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    encoder_attention_mask: Tensor | None = None,
) -> Tensor:
    """The tokens are fp32 inside the block, as the norms want them, and are rounded once."""
    tokens, text, dtype = hidden_states.float(), encoder_hidden_states, temb.dtype
    table = block.scale_shift_table + temb.float().unflatten(2, (6, -1))
    shift, scale, gate, ff_shift, ff_scale, ff_gate = table.unbind(2)

    normed = scale_and_shift(block.norm1(tokens), scale, shift).to(dtype)
    tokens = add_gated(tokens, block.attn1(hidden_states=normed, image_rotary_emb=image_rotary_emb), gate)
    tokens = tokens + block.attn2(tokens.to(dtype), encoder_hidden_states=text, attention_mask=encoder_attention_mask)
    normed = scale_and_shift(block.norm2(tokens), ff_scale, ff_shift).to(dtype)
    return add_gated(tokens, block.ff(normed), ff_gate).to(torch.promote_types(dtype, block.scale_shift_table.dtype))
