"""Wan's block and attention with less work: modulation per frame, collapsed padding, and RoPE in one fp32 pass."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor, nn

from finetune.core.tuning import Arguments, Slack, Tuning
from finetune.families.parts.shortcuts import add_gated, fewer_timesteps, padding_bias, scale_and_shift, trimmed
from finetune.families.wan import forward

Positions = tuple[Tensor, Tensor]  # cosines and sines, [1,S,1,d], each value twice in a row


def tuning(model: Any) -> Tuning:
    parts: dict[nn.Module, Any] = {}
    for block in model.blocks:
        parts |= {block: _block, block.attn1: _self_attention, block.attn2: _cross_attention}
    shorten = partial(_shorten, [block.attn2 for block in model.blocks])
    return Tuning(shorten=shorten, forward=forward.whole, parts=parts, embedders=(model.condition_embedder,))


def _shorten(readers: list[Any], arguments: Arguments, slack: Slack) -> Arguments:
    arguments, text = fewer_timesteps(arguments, slack), arguments["encoder_hidden_states"]
    if slack.text is None or slack.text >= text.shape[1] or not all(map(_is_stock, readers)):
        return arguments
    bias = padding_bias(slack.text, text.shape[1], text.dtype, text.device)
    return trimmed(arguments, slack, "encoder_hidden_states") | {"text_bias": bias}


def _block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Positions,
    text_bias: Tensor | None = None,
) -> Tensor:
    """`temb` is [B,6,D], or [B,G,6,D] for G groups of tokens."""
    tokens, dtype = hidden_states, hidden_states.dtype
    table = block.scale_shift_table + (temb if temb.ndim == 4 else temb[:, None]).float()
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = table.unbind(2)

    normed = scale_and_shift(block.norm1(tokens.float()), scale, shift).to(dtype)
    tokens = add_gated(tokens, block.attn1(normed, None, None, rotary_emb), gate).to(dtype)
    tokens = tokens + block.attn2(block.norm2(tokens.float()).to(dtype), encoder_hidden_states, text_bias, None)
    normed = scale_and_shift(block.norm3(tokens.float()), ffn_scale, ffn_shift).to(dtype)
    return add_gated(tokens, block.ffn(normed), ffn_gate).to(dtype)


def _self_attention(attn: Any, tokens: Tensor, text: None, mask: None, positions: Positions) -> Tensor:
    processor = attn.processor
    if not _is_stock(attn):
        return processor(attn, tokens, text, mask, positions)
    value = _heads(attn, attn.to_v(tokens))
    query = _rotated(_heads(attn, attn.norm_q(attn.to_q(tokens))), *positions).type_as(value)
    key = _rotated(_heads(attn, attn.norm_k(attn.to_k(tokens))), *positions).type_as(value)
    mixed = dispatch_attention_fn(
        query, key, value, mask, backend=processor._attention_backend, parallel_config=processor._parallel_config
    )
    return attn.to_out[1](attn.to_out[0](mixed.flatten(2)))


def _cross_attention(attn: Any, tokens: Tensor, context: Tensor, bias: Tensor | None, positions: None) -> Tensor:
    """`context` is the image's tokens, if any, and then the text. The stock code takes the text to be 512 long."""
    if bias is None or attn.add_k_proj is None:
        return attn.processor(attn, tokens, context, bias, positions)
    image, text = context[:, : -bias.shape[-1]], context[:, -bias.shape[-1] :]
    query = _heads(attn, attn.norm_q(attn.to_q(tokens))).transpose(1, 2)

    def attend(key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        key, value = _heads(attn, key).transpose(1, 2), _heads(attn, value).transpose(1, 2)
        return F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)

    mixed = attend(attn.norm_k(attn.to_k(text)), attn.to_v(text), bias)
    mixed = mixed + attend(attn.norm_added_k(attn.add_k_proj(image)), attn.add_v_proj(image))
    return attn.to_out[1](attn.to_out[0](mixed))


def _is_stock(attn: Any) -> bool:
    """A processor that a user has set, or projections that they have fused, keep their own code."""
    return type(attn.processor) is WanAttnProcessor and not attn.fused_projections


def _heads(attn: Any, tokens: Tensor) -> Tensor:
    return tokens.unflatten(2, (attn.heads, -1))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each pair (a, b) becomes (a cos - b sin, b cos + a sin). The tables are fp64, which most GPUs are slow at."""
    sin = sin[..., ::2].float()
    signed = torch.stack([-sin, sin], dim=-1).flatten(-2)
    return torch.addcmul(heads * cos.float(), heads.unflatten(-1, (-1, 2)).flip(-1).flatten(-2), signed)
