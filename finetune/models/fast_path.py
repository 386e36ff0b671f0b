"""Putting faster stand-ins into a model. They run only in training mode, so sampling is the stock model's."""

from collections.abc import Callable
from functools import cache, partial, update_wrapper
from math import ceil, gcd
from types import MethodType
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from finetune.core.batch import Batch
from finetune.core.geometry import Geometry
from finetune.core.tuning import Arguments, FastPath, Redundancy
from finetune.families.base import Family
from finetune.families.configuring import vouches_for

# On an H100, cuDNN's masked attention can give NaN gradients if the keys number 64 more than a multiple of 128.
_SHORTEST_TEXT = 128


def install_fast_path(model: nn.Module, family: Family) -> FastPath | None:
    """Returns what `shortened` needs, if anything can be shortened. Call it before anything else wraps a `forward`."""
    for module in model.modules():
        if type(module) is LoraLinear:
            _stand_in(module, _adapted)
    fast_path = family.tuning(model) if has_fast_path(family) else None
    if fast_path is None:
        return None
    for module, forward in fast_path.parts.items():
        _stand_in(module, forward)
    if any(drops_out(module) for embedder in fast_path.embedders for module in embedder.modules()):
        return None  # Dropout there makes every token's embedding differ.
    stock, tuned = model.forward, partial(fast_path.forward, model) if fast_path.forward else model.forward

    def either(*args: Any, shortened: bool = False, **kwargs: Any) -> Any:
        return (tuned if shortened else stock)(*args, **kwargs)

    model.forward = update_wrapper(either, stock)
    return fast_path


def has_fast_path(family: Family) -> bool:
    return vouches_for(family, "tuning")


def shortened(fast_path: FastPath, arguments: Arguments, redundancy: Redundancy) -> Arguments:
    """The arguments with which a tuned model takes its shortcuts."""
    return fast_path.shorten(arguments, redundancy) | {"shortened": True}


def text_length(tokens: int) -> int:
    """Powers of two, so that few lengths occur. Two tokens stay spare, to stand for the padding."""
    return max(_SHORTEST_TEXT, 1 << (tokens + 1).bit_length())


def timestep_span(batch: Batch, geometry: Geometry, context_ranks: int) -> int:
    """How many tokens in a row share a timestep: a frame's, or fewer if a context rank's share ends inside a frame."""
    frames, height, width = batch.noisy.shape[2:]
    tokens = geometry.tokens((frames, height, width))
    return gcd(tokens * geometry.patch[0] // frames, ceil(tokens / context_ranks))


def drops_out(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and module.p > 0


def _stand_in(module: nn.Module, forward: Callable[..., Any]) -> None:
    # A method of one shared function: the compiler would tell any other callable by its identity, and start again
    # for every block.
    module.forward = MethodType(_in_training(forward), module)


@cache
def _in_training(tuned: Callable[..., Any]) -> Callable[..., Any]:
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return (tuned if module.training else type(module).forward)(module, *args, **kwargs)

    return forward


def _adapted(layer: Any, inputs: Tensor) -> Tensor:
    """peft copies the input to fp32, only for autocast to copy it back, and scales the wide output, not the narrow."""
    one_adapter = len(layer.active_adapters) == 1 and layer.active_adapters[0] in layer.lora_A
    plain = one_adapter and not (layer.disable_adapters or layer.merged or layer.lora_variant)
    if not plain or not (inputs.dtype == torch.float32 or torch.is_autocast_enabled(inputs.device.type)):
        return LoraLinear.forward(layer, inputs)
    (name,) = layer.active_adapters
    down, dropout = layer.lora_A[name], layer.lora_dropout[name]
    # As a matrix, with no reshaping between the products and their sums, here and in the backward pass. The compiler
    # can then add one product onto the other. Otherwise it holds both for as long as their sum is needed.
    rows = inputs.reshape(-1, inputs.shape[-1])
    # Dropout does need the copy: which elements a GPU drops can depend on their width.
    narrow = down(dropout(rows.to(down.weight.dtype)) if drops_out(dropout) else rows)
    return (layer.lora_B[name](narrow * layer.scaling[name]) + layer.base_layer(rows)).view(*inputs.shape[:-1], -1)
