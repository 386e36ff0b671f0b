"""Wan's forward pass in three parts, for pipeline stages and for the fast path.

Besides the stock arguments, it takes [B,G] timesteps for any G that divides the tokens, and a `text_bias`.
"""

from collections.abc import Mapping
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
