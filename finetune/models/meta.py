"""A denoiser on the meta device, where every check is free, and the weights that will fill it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from finetune.config.model import LoraSettings
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.families.configuring import new_denoiser
from finetune.models.adapters import DEFAULT_ADAPTER, adapter_of, add_adapters, read_lora, stored_name, unfreeze
from finetune.models.added import added_modules
from finetune.weights.lora import Adapters
from finetune.weights.tensors import Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class MetaModel:
    """A denoiser with its adapters and its choice of trainable parameters, but no pretrained weights."""

    name: str
    model: nn.Module
    new_values: Mapping[str, Tensor]  # of all that is in no pretrained file
    added: tuple[str, ...] = ()  # the modules that the family has added

    def trained(self, adapter: str | None = DEFAULT_ADAPTER) -> dict[str, nn.Parameter]:
        """What trains with this adapter, as checkpoints and `optimizer.groups` name it: `<denoiser>/<parameter>`."""
        return {
            f"{self.name}/{stored_name(name)}": parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad and adapter_of(name) in (None, adapter)
        }

    def count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def starting_weights(self, family: Family) -> Weights:
        """A value for every tensor. Files that do not fit the config are refused."""
        weights = _StartingWeights(family.weights(self.name), self.new_values)
        stored = set(weights.keys())
        for name, tensor in self.model.state_dict().items():
            found = weights.shape(name) if stored_name(name) in stored else "no such tensor"
            if found != tuple(tensor.shape):
                raise UserError(
                    f"The weights of `{self.name}` do not fit its config: {stored_name(name)} should be "
                    f"{tuple(tensor.shape)}, but the files have {found}. Download the model again."
                )
        return weights


def build_meta_model(
    name: str, family: Family, lora: LoraSettings | None, seed: int, start: Adapters | None = None
) -> MetaModel:
    """`start` is a LoRA to begin with, in place of `lora.init_from`."""
    earlier = lora.init_from if lora and start is None else None
    if start is None:
        start = read_lora(earlier, family, name) if earlier else {}
    added = added_modules(family, name, seed, earlier)
    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        model = new_denoiser(family, name)
        unused = family.unused_modules(model)
        values = add_adapters(model, lora, family.numbered_blocks(model), unused, start, seed, name) if lora else {}
    if not lora:
        unfreeze(model, family.settings.trainable, unused)
    for attribute, module in added.items():
        _check_added(attribute, module, model, family)
        values |= module.state_dict(prefix=f"{attribute}.")
        model.add_module(attribute, _parameters_to_meta(module.requires_grad_(True)))
    return MetaModel(name, model.eval(), values, tuple(added))


def set_dtypes(model: nn.Module, dtype: torch.dtype) -> None:
    """What trains is fp32, or small updates would round away. The rest is as a stock load in `dtype` leaves it."""
    precise = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters():
        full = parameter.requires_grad or not precise.isdisjoint(name.split("."))
        parameter.data = parameter.data.to(torch.float32 if full else dtype)


def _check_added(attribute: str, module: nn.Module, model: nn.Module, family: Family) -> None:
    subject = f"`{attribute}`, which {family.name} adds to its denoiser,"
    if not attribute.isidentifier() or hasattr(model, attribute):
        raise UserError(f"{subject} needs a name that is free and has no dots. Rename it in `added_modules`.")
    if unsaved := sorted(module.state_dict().keys() - dict(module.named_parameters()).keys()):
        raise UserError(
            f"{subject} has a buffer or a tied weight, `{unsaved[0]}`, which no checkpoint or export would hold. "
            "Make it a parameter of its own, or register a constant with persistent=False."
        )


def _parameters_to_meta(module: nn.Module) -> nn.Module:
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False)):
            setattr(owner, name, nn.Parameter(parameter.to("meta")))
    return module


class _StartingWeights:
    """The pretrained weights and the new values as one `Weights`, which also answers to peft's names."""

    def __init__(self, pretrained: Weights, new: Mapping[str, Tensor]) -> None:
        self._pretrained, self._new = pretrained, new

    def keys(self) -> Collection[str]:
        return [*self._pretrained.keys(), *self._new]

    def shape(self, name: str) -> tuple[int, ...]:
        name = stored_name(name)
        return tuple(self._new[name].shape if name in self._new else self._pretrained.shape(name))

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        name = stored_name(name)
        return self._new[name][part] if name in self._new else self._pretrained.read(name, part)
