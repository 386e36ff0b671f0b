"""A run's denoisers: drafted on the meta device, where every check is free, and only then loaded."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from finetune.config.recipe import Recipe
from finetune.core.seeding import derive_seed
from finetune.errors import UserError
from finetune.families.base import DENOISERS, Family
from finetune.models.adapters import add_adapters, read_lora, stored_name, unfreeze
from finetune.models.quantize import quantize_blocks
from finetune.models.streaming import streamed_blocks
from finetune.parallel.loading import load_weights
from finetune.parallel.prepare import prepare_model
from finetune.parallel.runtime import Runtime
from finetune.weights.lora import Adapters
from finetune.weights.tensors import Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class MetaModel:
    """A denoiser with its adapters and its choice of trainable parameters, but no pretrained weights."""

    name: str
    model: nn.Module
    new_values: Mapping[str, Tensor]  # of all that is in no pretrained file

    def trained_names(self) -> list[str]:
        """As checkpoints and `optimizer.groups` know them: `<denoiser>/<parameter>`."""
        trained = (name for name, parameter in self.model.named_parameters() if parameter.requires_grad)
        return [f"{self.name}/{stored_name(name)}" for name in trained]

    def count(self, *, trainable: bool = False) -> int:
        return sum(p.numel() for p in self.model.parameters() if p.requires_grad or not trainable)


def build_meta_model(name: str, recipe: Recipe, family: Family, start: Adapters | None = None) -> MetaModel:
    """`start` is a LoRA to begin with, in place of `lora.init_from`."""
    lora = recipe.lora
    if start is None:
        start = read_lora(lora.init_from, family, name) if lora and lora.init_from else {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(recipe.seed, name, "added modules"))
        added = family.added_modules(name)
        with init_empty_weights(include_buffers=False):
            model = family.build_denoiser(name).eval().requires_grad_(False)
            unused = family.unused_modules(model)
            values = add_adapters(model, lora, unused, start, recipe.seed, name) if lora else {}
    if not lora:
        unfreeze(model, recipe.model.trainable, unused)
    for attribute, module in added.items():
        _check_added(attribute, module, model, recipe, family)
        values |= module.state_dict(prefix=f"{attribute}.")
        model.add_module(attribute, _parameters_to_meta(module.requires_grad_(True)))
    return MetaModel(name, model.eval(), values)


def load_denoiser(meta: MetaModel, recipe: Recipe, family: Family, runtime: Runtime) -> nn.Module:
    """This rank's part of the denoiser, ready to call."""
    dtype = DTYPES[recipe.train.precision]
    set_dtypes(meta.model, dtype)
    weights = _StartingWeights(family.weights(meta.name), meta.new_values)
    _check_weights(meta, weights)
    with _storing(meta.model, weights, recipe, family, runtime.device) as stored:
        return prepare_model(meta.model, stored, family, runtime, dtype=dtype)


def load_pretrained(name: str, recipe: Recipe, family: Family, device: torch.device) -> nn.Module:
    """A whole denoiser with no adapters, for sampling. It is stored and computes as in training."""
    dtype = DTYPES[recipe.train.precision]
    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        model = family.build_denoiser(name).eval().requires_grad_(False)
    set_dtypes(model, dtype)
    weights = family.weights(name)
    _check_weights(MetaModel(name, model, {}), weights)
    with _storing(model, weights, recipe, family, device) as stored:
        load_weights(model, stored, device)
    if dtype != torch.float32:
        model.forward = torch.autocast(device.type, dtype)(model.forward)
    return model


def with_other_experts(
    models: Mapping[str, nn.Module], recipe: Recipe, family: Family, device: torch.device
) -> dict[str, nn.Module]:
    """The denoisers to build a pipeline around. Left to itself, it would load an untrained expert whole."""
    if not (recipe.memory.quantize or recipe.memory.stream_blocks):
        return dict(models)
    others = [name for name in DENOISERS if name in family.source.components and name not in models]
    return {**models, **{name: load_pretrained(name, recipe, family, device) for name in others}}


@contextmanager
def _storing(
    model: nn.Module, weights: Weights, recipe: Recipe, family: Family, device: torch.device
) -> Iterator[Weights]:
    """Apply `memory.quantize` and `memory.stream_blocks` to a meta model, which is loaded from what this yields."""
    if recipe.memory.quantize:
        weights = quantize_blocks(model, weights, family, recipe.memory.quantize, device)
    with streamed_blocks(model, weights, family, device) if recipe.memory.stream_blocks else nullcontext():
        yield weights


def _check_added(attribute: str, module: nn.Module, model: nn.Module, recipe: Recipe, family: Family) -> None:
    subject = f"`{attribute}`, which {family.name} adds to its denoiser,"
    if not attribute.isidentifier() or hasattr(model, attribute):
        raise UserError(f"{subject} needs a name that is free and has no dots. Rename it in `added_modules`.")
    if unsaved := sorted(module.state_dict().keys() - dict(module.named_parameters()).keys()):
        raise UserError(
            f"{subject} has a buffer or a tied weight, `{unsaved[0]}`, which no checkpoint or export would hold. "
            "Make it a parameter of its own, or register a constant with persistent=False."
        )
    # Stages replace the model's `forward`, so a module that none of them calls would be left out in silence.
    split = family.pipeline_split(model) if recipe.parallel.pipeline > 1 else None
    if split is not None and attribute not in (*split.first, *split.last):
        raise UserError(
            f"{subject} belongs to no pipeline stage. Name it in `first` or `last` of the family's `pipeline_split` "
            "and call it there, or remove `parallel.pipeline`."
        )


def set_dtypes(model: nn.Module, dtype: torch.dtype) -> None:
    """What trains is fp32, or small updates would round away. The rest is as a stock load in `dtype` leaves it."""
    precise = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters():
        full = parameter.requires_grad or not precise.isdisjoint(name.split("."))
        parameter.data = parameter.data.to(torch.float32 if full else dtype)


def _check_weights(meta: MetaModel, weights: Weights) -> None:
    stored = set(weights.keys())
    for name, tensor in meta.model.state_dict().items():
        found = weights.shape(name) if stored_name(name) in stored else "no such tensor"
        if found != tuple(tensor.shape):
            raise UserError(
                f"The weights of `{meta.name}` do not fit its config: {stored_name(name)} should be "
                f"{tuple(tensor.shape)}, but the files have {found}. Download the model again."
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
