"""What can be known about a family's denoiser without its weights."""

from typing import Literal

import torch
from torch import nn

from finetune.core.family import Family
from finetune.families.base import DiffusersFamily

LoraLoader = Literal["pipeline", "model", "peft"]


def stock(family: Family) -> DiffusersFamily:
    """The family with its pipeline's files and class. `load_family` builds no other kind."""
    if not isinstance(family, DiffusersFamily):
        raise TypeError(f"{type(family).__name__} is not built on a diffusers pipeline.")
    return family


def skeleton(family: Family, name: str) -> nn.Module:
    """The denoiser on the meta device. Building it takes no memory and draws no random number."""
    with torch.device("meta"):
        return family.build_denoiser(name)


def linear_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """(out, in) of every linear layer, by the name of its weight."""
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear))
    return {f"{name}.weight": tuple(layer.weight.shape) for name, layer in layers}


def lora_loader(family: Family, model: nn.Module) -> LoraLoader:
    """What loads a LoRA for this model outside the trainer: its pipeline, the denoiser itself, or plain peft."""
    if hasattr(stock(family).pipeline_class, "load_lora_weights"):
        return "pipeline"
    return "model" if hasattr(model, "load_lora_adapter") else "peft"
