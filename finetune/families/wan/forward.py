"""Wan's forward pass in three parts, for pipeline stages and for the fast path.

Besides the stock arguments, it takes [B,G] timesteps for any G that divides the tokens, and a `text_bias`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from finetune.core.tuning import Arguments, FastPath, Redundancy
from finetune.families.parts import wan_block
from finetune.families.parts.shortcuts import fewer_timesteps

Carried = tuple[Tensor, ...]  # tokens [B,S,D], text [B,T,D], time [B,(G,)D] and modulation [B,(G,)6,D]


def fast_path(model: Any) -> FastPath:
    def shorten(arguments: Arguments, redundancy: Redundancy) -> Arguments:
        return wan_block.collapsed(model, fewer_timesteps(arguments, redundancy), redundancy)

    return FastPath(
        shorten=shorten,
        forward=whole,
        parts=wan_block.stand_ins(model.blocks, wan_block.block_forward),
        embedders=(model.condition_embedder,),
    )


def vace_fast_path(model: Any) -> FastPath:
    plain = fast_path(model)
    return replace(plain, forward=_vace, parts={**plain.parts, **wan_block.stand_ins(model.vace_blocks, _vace_block)})


def whole(model: Any, **arguments: Any) -> tuple[Tensor]:
    return leave(model, run(model, model.blocks, enter(model, arguments), arguments), arguments)


def enter(model: Any, arguments: Mapping[str, Any]) -> Carried:
    tokens = model.patch_embedding(arguments["hidden_states"]).flatten(2).transpose(1, 2)
    timestep = arguments["timestep"]
    time, modulation, text, image = model.condition_embedder(
        timestep.flatten(),
        arguments["encoder_hidden_states"],
        arguments.get("encoder_hidden_states_image"),
        timestep_seq_len=timestep.shape[1] if timestep.ndim == 2 else None,
    )
    if image is not None:
        text = torch.cat([image, text], dim=1)
    return tuple(tensor.contiguous() for tensor in (tokens, text, time, modulation.unflatten(-1, (6, -1))))


def run(model: Any, blocks: list[Any], carried: Carried, arguments: Mapping[str, Any]) -> Carried:
    tokens, text, time, modulation = carried
    positions = model.rope(arguments["hidden_states"])
    bias = {"text_bias": arguments["text_bias"]} if "text_bias" in arguments else {}
    for block in blocks:
        tokens = block(tokens, text, modulation, positions, **bias)
    return tokens.contiguous(), text, time, modulation


def leave(model: Any, carried: Carried, arguments: Mapping[str, Any]) -> tuple[Tensor]:
    tokens, _, time, _ = carried
    return (wan_block.head(model, tokens, time, arguments["hidden_states"]),)


def _vace(model: Any, **arguments: Any) -> tuple[Tensor]:
    """The control blocks run first. Each leaves a hint, which is added to the output of one of the main blocks."""
    tokens, text, time, modulation = enter(model, arguments)
    control = model.vace_patch_embedding(arguments["control_hidden_states"]).flatten(2).transpose(1, 2).contiguous()
    positions = model.rope(arguments["hidden_states"])
    bias = {"text_bias": arguments["text_bias"]} if "text_bias" in arguments else {}
    hints = {}
    for layer, block in zip(sorted(model.config.vace_layers), model.vace_blocks, strict=True):
        hints[layer], control = block(tokens, text, control, modulation, positions, **bias)
    scales = dict(zip(hints, arguments["control_hidden_states_scale"], strict=True))
    for layer, block in enumerate(model.blocks):
        tokens = block(tokens, text, modulation, positions, **bias)
        if layer in hints:
            tokens = tokens + hints.pop(layer) * scales[layer]
    return leave(model, (tokens, text, time, modulation), arguments)


def _vace_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    control_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: wan_block.Positions,
    text_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    control = control_hidden_states
    if block.proj_in is not None:
        control = block.proj_in(control) + hidden_states
    control = wan_block.block_forward(block, control, encoder_hidden_states, temb, rotary_emb, text_bias=text_bias)
    return block.proj_out(control), control
