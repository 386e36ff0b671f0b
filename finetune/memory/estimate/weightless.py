"""A family whose own code loads and runs its components, with fake tensors for their weights."""

from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten

from finetune.families.base import Family, Parts
from finetune.memory.estimate.fake_tensors import FakeTensors
from finetune.models.meta import set_dtypes
from finetune.weights.source import ModelSource

_PLAIN = (Tensor, bool, int, float, str, type(None))


class _Shape(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def weightless(family: Family) -> Family:
    """Its components come on the meta device."""
    twin = copy(family)
    twin.source = _WeightlessSource(family.source)  # type: ignore[assignment]
    return twin


class _WeightlessSource:
    """It reads configs and tokenizers alone. Every model passes for one that is stored in fp32."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def weights(self, name: str) -> Any:
        count = sum(parameter.numel() for parameter in self._skeleton(name).parameters())
        return SimpleNamespace(elements=lambda: {"F32": count})

    def load(self, name: str, dtype: torch.dtype = torch.float32) -> Any:
        if not self._source.has_weights(name):
            return self._source.load(name)
        model = self._skeleton(name)
        if self._source.library(name) == "diffusers":
            set_dtypes(model, dtype)
        else:
            model.to(dtype)
        return model

    def _skeleton(self, name: str) -> Any:
        kind, config = self._source.component_class(name), self._source.config(name)
        with torch.device("meta"):
            model = kind.from_config(config) if hasattr(kind, "from_config") else kind(kind.config_class(**config))
        return model.eval().requires_grad_(False)


def faked(parts: Parts, fakes: FakeTensors) -> Parts:
    """Components on the meta device, made ready to run."""
    for model in models_of(parts):
        for name, half in fakes.adopt(model).named_children():
            if name in ("encoder", "decoder"):  # which a VAE calls for each tile
                run_once([half], fakes)
    return parts


def models_of(parts: Parts) -> list[nn.Module]:
    return [part for part in parts.values() if isinstance(part, nn.Module)]


def run_once(alike: Iterable[nn.Module], fakes: FakeTensors) -> None:
    """Without gradients, a call with the shapes of an earlier one is counted as that one was, and not run."""
    seen: dict[str, tuple[int, list[Any], TreeSpec]] = {}

    def call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A list or an object may be a cache that the call fills.
        given, _ = tree_flatten((args, *kwargs.items()), is_leaf=lambda value: not isinstance(value, tuple))
        if not all(isinstance(value, _PLAIN) for value in given):
            return forward(*args, **kwargs)
        if (key := repr(_shapes(given))) in seen:
            rise, shapes, structure = seen[key]
            fakes.add(rise)
            fakes.add(-rise)
            made = (fakes.zeros(*one.shape, dtype=one.dtype) if isinstance(one, _Shape) else one for one in shapes)
            return structure.unflatten(list(made))
        live, peak, fakes.peak = fakes.live, fakes.peak, fakes.live
        output = forward(*args, **kwargs)
        leaves, structure = tree_flatten(output)
        seen[key] = fakes.peak - live, _shapes(leaves), structure
        fakes.peak = max(peak, fakes.peak)
        return output

    for module in alike:
        module.forward = partial(call, module.forward)


def _shapes(values: list[Any]) -> list[Any]:
    return [_Shape(tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value for value in values]
