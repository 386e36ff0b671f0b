"""How Wan's transformer is shared among ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from finetune.core.splits import ContextSplit, PipelineSplit, TensorSplit

Carried = tuple[Tensor, ...]  # tokens [B,S,D], text [B,T,D], time [B,(S,)D] and modulation [B,(S,)6,D]


def context_split(model: Any) -> ContextSplit:
    return ContextSplit(plan=model._cp_plan, heads=model.config.num_attention_heads)


def tensor_split(model: Any) -> TensorSplit:
    def inside_blocks(*names: str, image: str | None = None) -> tuple[str, ...]:
        with_image = image and model.config.added_kv_proj_dim is not None
        return tuple(f"blocks.*.{name}" for name in (*names, *([f"attn2.{image}"] if with_image else [])))

    return TensorSplit(
        columns=inside_blocks("attn?.to_v", "ffn.net.0.proj", image="add_v_proj"),
        rows=inside_blocks("attn?.to_out.0", "ffn.net.2"),
        gathered=inside_blocks("attn?.to_q", "attn?.to_k", image="add_k_proj"),
        scattered=inside_blocks("attn?.norm_q", "attn?.norm_k", image="norm_added_k"),
        attention=inside_blocks("attn1", "attn2"),
    )


def pipeline_split() -> PipelineSplit:
    return PipelineSplit(
        blocks="blocks",
        first=("patch_embedding", "condition_embedder"),
        last=("norm_out", "proj_out", "scale_shift_table"),
        enter=_enter,
        run=_run,
        leave=_leave,
    )


def _enter(model: Any, arguments: Mapping[str, Any]) -> Carried:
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


def _run(model: Any, blocks: list[Any], carried: Carried, arguments: Mapping[str, Any]) -> Carried:
    tokens, text, time, modulation = carried
    positions = model.rope(arguments["hidden_states"])
    for block in blocks:
        tokens = block(tokens, text, modulation, positions)
    return tokens.contiguous(), text, time, modulation


def _leave(model: Any, carried: Carried, arguments: Mapping[str, Any]) -> tuple[Tensor]:
    tokens, _, time, _ = carried
    time = time if time.ndim == 3 else time[:, None]
    shift, scale = (model.scale_shift_table + time[:, :, None]).unbind(2)
    patches = model.proj_out((model.norm_out(tokens.float()) * (1 + scale) + shift).type_as(tokens))
    batch, _, *size = arguments["hidden_states"].shape
    patch = model.config.patch_size
    grid = [length // step for length, step in zip(size, patch, strict=True)]
    return (patches.reshape(batch, *grid, *patch, -1).permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(batch, -1, *size),)
