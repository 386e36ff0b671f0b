"""Recipe keys that trade time or precision for memory: `memory`."""

from typing import Literal

from finetune.config.section import MAX_NUMBER, Section, key


class MemorySettings(Section):
    quantize: Literal["fp8", "int8", "nf4"] | None = key(
        None, "How a LoRA's frozen blocks are stored. Each weight is quantised as it loads."
    )
    stream_blocks: bool = key(
        False, "Keep a LoRA's frozen blocks in host memory, and fetch each ahead of its turn.", on_resume="free"
    )
    offload_activations: bool = key(
        False, "Keep what each block saves for the backward pass in host memory.", on_resume="free"
    )
    tile_vae: bool | None = key(
        None, "Encode and decode in overlapping tiles, which changes latents slightly. Default: the family's."
    )
    device_gb: float | None = key(
        None,
        "The memory that `train.activation_checkpointing: auto` may plan for per device. Default: what is free.",
        on_resume="free",
        gt=0,
        le=MAX_NUMBER,
    )
