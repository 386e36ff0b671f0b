"""Recipe keys that trade time or precision for memory: `memory`."""

from typing import Literal

from finetune.config.section import MAX_NUMBER, Section, key


class MemorySettings(Section):
    quantize: Literal["fp8", "int8", "nf4"] | None = key(
        None,
        "Quantization of a LoRA's frozen base model, as in QLoRA. Each weight of its blocks is quantised as it loads.",
        unset="off",
    )
    stream_blocks: bool = key(
        False,
        "Block swap: keep a LoRA's frozen blocks in host memory (RAM), and fetch each just before it runs.",
        on_resume="free",
    )
    resident_blocks: int | None = key(
        None,
        "With `memory.stream_blocks`, how many blocks stay on the device, besides the two that take turns there.",
        unset="as many as fit on a GPU",
        on_resume="free",
        ge=0,
        le=MAX_NUMBER,
    )
    offload_activations: bool | Literal["auto"] = key(
        False,
        "Activation offloading: keep what each block saves for the backward pass in host memory (RAM). `auto` offloads "
        "only as many blocks' activations as it must.",
        on_resume="free",
    )
    tile_vae: bool | None = key(
        None,
        "VAE tiling: encode and decode in overlapping tiles. It needs less memory, and changes latents slightly.",
        unset="the family's",
    )
    device_gb: float | None = key(
        None,
        "The memory of one device, in GB, that checkpointing, offloading and block swap may plan to fill.",
        unset="90% of what is free, less 1 GB on a GPU",
        on_resume="free",
        gt=0,
        le=MAX_NUMBER,
    )
