"""Wan's forward pass in three parts, for pipeline stages and for tuning.

Besides the stock arguments, it takes [B,G] timesteps for any G that divides the tokens, and a `text_bias`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from finetune.families.parts.shortcuts import scale_and_shift

Carried = tuple[Tensor, ...]  # tokens [B,S,D], text [B,T,D], time [B,(G,)D] and modulation [B,(G,)6,D]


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
    time = time if time.ndim == 3 else time[:, None]
    shift, scale = (model.scale_shift_table + time[:, :, None]).unbind(2)
    patches = model.proj_out(scale_and_shift(model.norm_out(tokens.float()), scale, shift).type_as(tokens))
    batch, _, *size = arguments["hidden_states"].shape
    patch = model.config.patch_size
    grid = [length // step for length, step in zip(size, patch, strict=True)]
    return (patches.reshape(batch, *grid, *patch, -1).permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(batch, -1, *size),)
