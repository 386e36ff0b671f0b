"""Wan's block, which SkyReels has too, with less work: modulation per frame, collapsed padding and RoPE in fp32."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_skyreels_v2 import SkyReelsV2AttnProcessor
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor, nn

from finetune.core.tuning import Arguments, Redundancy
from finetune.families.parts.shortcuts import add_gated, padding_bias, scale_and_shift, trimmed

Positions = tuple[Tensor, Tensor]  # cosines and sines, [1,S,1,d], each value twice in a row
Stops = tuple[int, ...]  # where each causal block of tokens ends; it attends to itself and to all before it


def stand_ins(blocks: Iterable[Any], forward: Callable[..., Any]) -> dict[nn.Module, Callable[..., Any]]:
    parts: dict[nn.Module, Callable[..., Any]] = {}
    for block in blocks:
        parts |= {block: forward, block.attn1: _self_attention, block.attn2: _cross_attention}
    return parts


def collapsed(model: nn.Module, arguments: Arguments, redundancy: Redundancy) -> Arguments:
    """The padding is not masked, but its tokens are all alike, so a few of them and a `text_bias` do for all."""
    text = arguments["encoder_hidden_states"]
    blocks = (block for child in model.children() if isinstance(child, nn.ModuleList) for block in child)
    if (
        redundancy.text is None
        or redundancy.text >= text.shape[1]
        or not all(is_stock(block.attn2) for block in blocks)
    ):
        return arguments
    bias = padding_bias(redundancy.text, text.shape[1], text.dtype, text.device)
    return trimmed(arguments, redundancy, "encoder_hidden_states") | {"text_bias": bias}


def block_forward(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Positions,
    attention_mask: Tensor | Stops | None = None,
    text_bias: Tensor | None = None,
) -> Tensor:
    """`temb` is [B,6,D], or [B,G,6,D] for G groups of tokens. The stock code casts the tokens back and forth thrice."""
    tokens, dtype = hidden_states.float(), hidden_states.dtype
    table = block.scale_shift_table + (temb if temb.ndim == 4 else temb[:, None]).float()
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = table.unbind(2)

    normed = scale_and_shift(block.norm1(tokens), scale, shift).to(dtype)
    tokens = add_gated(tokens, block.attn1(normed, None, attention_mask, rotary_emb), gate)
    tokens = tokens + block.attn2(block.norm2(tokens).to(dtype), encoder_hidden_states, text_bias, None)
    normed = scale_and_shift(block.norm3(tokens), ffn_scale, ffn_shift).to(dtype)
    return add_gated(tokens, block.ffn(normed), ffn_gate).to(dtype)


def head(model: Any, tokens: Tensor, time: Tensor, latents: Tensor) -> Tensor:
    """The last block's tokens as a prediction of the size of `latents`. `time` is [B,D] or [B,G,D]."""
    time = time if time.ndim == 3 else time[:, None]
    shift, scale = (model.scale_shift_table + time[:, :, None]).unbind(2)
    # Not fused, so that pipeline stages without the fast path equal the stock model to the bit.
    groups = model.norm_out(tokens.float()).unflatten(1, (time.shape[1], -1))
    patches = model.proj_out((groups * (1 + scale[:, :, None]) + shift[:, :, None]).flatten(1, 2).type_as(tokens))
    batch, _, *size = latents.shape
    patch = model.config.patch_size
    grid = [length // step for length, step in zip(size, patch, strict=True)]
    return patches.reshape(batch, *grid, *patch, -1).permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(batch, -1, *size)


def _self_attention(attn: Any, tokens: Tensor, text: None, mask: Tensor | Stops | None, positions: Positions) -> Tensor:
    processor = attn.processor
    if not is_stock(attn):
        return processor(attn, tokens, text, mask, positions)
    query, key, value = projected(attn, tokens, positions)
    attend = partial(
        dispatch_attention_fn, backend=processor._attention_backend, parallel_config=processor._parallel_config
    )
    if isinstance(mask, tuple):
        # A call for each block needs no mask, and computes none of the scores that a mask would hide.
        spans = pairwise((0, *mask))
        mixed = torch.cat([attend(query[:, start:stop], key[:, :stop], value[:, :stop]) for start, stop in spans], 1)
    else:
        mixed = attend(query, key, value, mask)
    return attn.to_out[1](attn.to_out[0](mixed.flatten(2)))


def projected(attn: Any, tokens: Tensor, positions: Positions) -> tuple[Tensor, Tensor, Tensor]:
    """Self-attention's queries, keys and values, each [B,S,heads,d]."""

    def placed(wide: Tensor, norm: nn.Module) -> Tensor:
        return _rotated(_heads(attn, norm(wide)), *positions).type_as(wide)

    # In the stock order, in which the adapters' dropout draws its masks.
    query = placed(attn.to_q(tokens), attn.norm_q)
    key = placed(attn.to_k(tokens), attn.norm_k)
    return query, key, _heads(attn, attn.to_v(tokens))


def _cross_attention(attn: Any, tokens: Tensor, prompt: Tensor, bias: Tensor | None, positions: None) -> Tensor:
    """`prompt` is the image's tokens, if any, and then the text.

    The stock code takes the text to be 512 long, and may be set to a kernel that takes no bias.
    """
    if bias is None:
        return attn.processor(attn, tokens, prompt, bias, positions)
    image, text = prompt[:, : -bias.shape[-1]], prompt[:, -bias.shape[-1] :]
    query = _heads(attn, attn.norm_q(attn.to_q(tokens))).transpose(1, 2)

    def attend(key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        key, value = _heads(attn, key).transpose(1, 2), _heads(attn, value).transpose(1, 2)
        return F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)

    mixed = attend(attn.norm_k(attn.to_k(text)), attn.to_v(text), bias)
    if attn.add_k_proj is not None:
        mixed = mixed + attend(attn.norm_added_k(attn.add_k_proj(image)), attn.add_v_proj(image))
    return attn.to_out[1](attn.to_out[0](mixed))


def is_stock(attn: Any) -> bool:
    """A processor that a user has set, or projections that they have fused, keep their own code."""
    return type(attn.processor) in (WanAttnProcessor, SkyReelsV2AttnProcessor) and not attn.fused_projections


def _heads(attn: Any, tokens: Tensor) -> Tensor:
    return tokens.unflatten(2, (attn.heads, -1))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each pair (a, b) becomes (a cos - b sin, b cos + a sin). The tables are fp64, which most GPUs are slow at."""
    sin = sin[..., ::2].float()
    signed = torch.stack([-sin, sin], dim=-1).flatten(-2)
    return torch.addcmul(heads * cos.float(), heads.unflatten(-1, (-1, 2)).flip(-1).flatten(-2), signed)
