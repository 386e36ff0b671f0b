"""`model.helpers`: frozen LoRAs that are on in training only, or in samples only.

A helper is added to its layers' outputs for the length of a `with` block. It is never a parameter, and in no
`state_dict`, so nothing that saves, merges, shards or quantises a model can find it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import MethodType
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from finetune.errors import UserError
from finetune.families import load_family
from finetune.families.base import Denoiser, Family
from finetune.models.adapters import read_lora_file
from finetune.models.merging import unwrapped
from finetune.parallel.shards import replicated_like
from finetune.weights.lora import Adapters, locate
from finetune.weights.lora.arithmetic import adapter_output

Use = Literal["training", "samples"]


class HelperFile(NamedTuple):
    denoiser: str
    path: Path
    strength: float


@dataclass(frozen=True)
class Helpers:
    """By denoiser, all the helpers of one use as one LoRA, on the host."""

    training: Mapping[str, Adapters] = field(default_factory=dict)  # in fp32
    samples: Mapping[str, Adapters] = field(default_factory=dict)  # in the run's precision

    @classmethod
    def read(cls, family: Family, dtype: torch.dtype) -> Self:
        return cls(read_helpers(family, "training", torch.float32), read_helpers(family, "samples", dtype))

    def layers(self, denoiser: str) -> set[str]:
        return {*self.training.get(denoiser, ()), *self.samples.get(denoiser, ())}


def helper_files(family: Family, use: Use) -> Iterator[HelperFile]:
    """A sample passes through both experts, even if only one trains."""
    helpers, denoisers = getattr(family.settings.helpers, use), family.denoisers
    if helpers and use == "samples" and family.settings.experts != "both":
        denoisers = load_family(family.settings.model_copy(update={"experts": "both"})).denoisers
    for index, helper in enumerate(helpers):
        key = f"model.helpers.{use}.{index}"
        chosen = _chosen(denoisers, helper.experts, key)
        for one in chosen:
            path = locate(helper.path, one.label, alone=len(chosen) == 1, key=f"{key}.path", experts=f"{key}.experts")
            yield HelperFile(one.name, path, helper.strength)


def read_helpers(family: Family, use: Use, dtype: torch.dtype) -> dict[str, Adapters]:
    """Helpers of one layer are joined along their rank, which adds them up exactly."""
    joined: dict[str, Adapters] = defaultdict(dict)
    for denoiser, path, strength in helper_files(family, use):
        try:
            adapters = read_lora_file(path, family, denoiser)
        except UserError as error:
            raise UserError(f"`model.helpers.{use}`: {error}") from None
        for name in list(adapters):
            down, up = adapters.pop(name)
            down, up = down.to(dtype), (strength * up).to(dtype)
            if earlier := joined[denoiser].get(name):
                down, up = torch.cat([earlier[0], down]), torch.cat([earlier[1], up], dim=1)
            joined[denoiser][name] = down, up
    return dict(joined)


def make_room(model: nn.Module, layers: Collection[str]) -> None:
    """Let these layers take a helper. Call it before a wrapper splits or gathers the tokens around one of them.

    Not a hook: the compiler would take a block that has hooks for an earlier one that has none.
    """
    for layer in _layers(model, layers).values():
        if not hasattr(layer, "unhelped"):
            layer.unhelped, layer.forward = layer.forward, MethodType(_helped, layer)
            # As buffers, they are not mistaken for activations when those are offloaded.
            layer.register_buffer("helper_down", None, persistent=False)
            layer.register_buffer("helper_up", None, persistent=False)


def placed(adapters: Adapters, model: nn.Module, device: torch.device, dtype: torch.dtype) -> Adapters:
    """Those whose layers this rank holds, as it computes with them."""
    held = {name: adapters[name] for name in _layers(model, adapters)}
    return {name: (down.to(device, dtype), up.to(device, dtype)) for name, (down, up) in held.items()}


@contextmanager
def helping(model: nn.Module, adapters: Adapters) -> Iterator[None]:
    """Recomputation reads the helper again, so a backward pass must run inside the block of its forward pass."""
    make_room(model, adapters)
    layers = _layers(model, adapters)
    try:
        for name, layer in layers.items():
            layer.helper_down, layer.helper_up = adapters[name]
        yield
    finally:
        for layer in layers.values():
            layer.helper_down = layer.helper_up = None


@contextmanager
def helping_samples(pipeline: Any, helpers: Mapping[str, Adapters]) -> Iterator[None]:
    """They stay on the host, and each layer fetches its own: a turbo LoRA can take gigabytes, and runs few steps."""
    with ExitStack() as stack:
        for denoiser, adapters in helpers.items():
            stack.enter_context(helping(getattr(pipeline, denoiser), adapters))
        yield


def _helped(layer: Any, inputs: Tensor) -> Tensor:
    output = layer.unhelped(inputs)
    if layer.helper_down is None:
        return output
    down, up = (replicated_like(one.to(inputs.device), inputs) for one in (layer.helper_down, layer.helper_up))
    return output + adapter_output(inputs, down, up).to(output.dtype)


def _layers(model: nn.Module, names: Collection[str]) -> dict[str, Any]:
    """A pipeline stage holds only some."""
    return {name: layer for name, layer in unwrapped(model).named_modules() if name in names} if names else {}


def _chosen(denoisers: Sequence[Denoiser], experts: str, key: str) -> Sequence[Denoiser]:
    if experts == "both":
        return denoisers
    if denoisers[0].label is None:
        raise UserError(f"`{key}.experts` is for two experts, but this model has one denoiser. Remove it.")
    if not (chosen := [one for one in denoisers if one.label == f"{experts}_noise"]):
        raise UserError(
            f"`{key}` is for the {experts}-noise expert, which this run does not train. Remove it, or change "
            "`model.experts`."
        )
    return chosen
