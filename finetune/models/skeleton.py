"""What can be known about a family's denoiser without its weights."""

from typing import Literal

import torch
from torch import nn

from finetune.families.base import Family

LoraLoader = Literal["pipeline", "model", "peft"]


def skeleton(family: Family, name: str) -> nn.Module:
    """The denoiser on the meta device. Building it takes no memory and draws no random number."""
    with torch.device("meta"):
        return family.build_denoiser(name)


def lora_loader(family: Family, model: nn.Module) -> LoraLoader:
    """What loads a LoRA for this model outside the trainer: its pipeline, the denoiser itself, or plain peft."""
    if hasattr(family.pipeline_class, "load_lora_weights"):
        return "pipeline"
    return "model" if hasattr(model, "load_lora_adapter") else "peft"
