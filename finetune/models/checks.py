"""Refusing a way to store the frozen weights that cannot work, and naming the nearest that can."""

from importlib.util import find_spec

import torch

from finetune.config.memory import MemorySettings
from finetune.errors import UserError
from finetune.parallel.layout import Layout

_OFFLOAD = "`parallel.cpu_offload: true`"


def check_weight_options(memory: MemorySettings, layout: Layout, *, lora: bool) -> None:
    if not lora and (memory.quantize or memory.stream_blocks):
        key = "`memory.quantize`" if memory.quantize else "`memory.stream_blocks`"
        raise UserError(
            f"{key} is for a LoRA's frozen weights, and a full finetune updates its weights. Remove it, and "
            f"either shard with accelerate_configs/fsdp2.yaml and {_OFFLOAD}, or train a LoRA."
        )
    if memory.resident_blocks and not memory.stream_blocks:
        raise UserError(
            "`memory.resident_blocks` counts the blocks that block swap leaves on the device, and block swap is off. "
            "Set `memory.stream_blocks: true`, or remove the key."
        )
    if memory.stream_blocks and layout.fsdp:
        raise UserError(
            f"`memory.stream_blocks` cannot work with {layout}, which moves each block's weights itself. "
            f"The nearest setting is {_OFFLOAD} in its place. Or start with accelerate_configs/ddp.yaml."
        )
    if memory.quantize and layout.fsdp and torch.__version__ < "2.13":
        raise UserError(
            f"`memory.quantize` with {layout} needs torch 2.13, as {torch.__version__} cannot shard integers. "
            "Upgrade torch, remove the key, or start with accelerate_configs/ddp.yaml."
        )
    check_library(memory.quantize)


def check_library(quantize: str | None) -> None:
    if quantize == "nf4" and find_spec("bitsandbytes") is None:
        raise UserError(
            "`memory.quantize: nf4` needs bitsandbytes. Run `pip install bitsandbytes`, "
            "or choose fp8 or int8, which need nothing."
        )
