"""Frozen linear layers that store their weights in 8 or 4 bits, and compute in the run's precision."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from finetune.core.family import Family, Weights
from finetune.engine.memory.quantize_formats import decode, empty_codes, encode


class QuantizedLinear(nn.Linear):
    """`weight` holds the codes. The scales are a buffer, so that FSDP2 does not cast them."""

    kind: str
    scales: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        return _product(input, self.weight, self.scales, self.bias, self.kind, self.out_features, False)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.kind}"


def stored_bytes(model: nn.Module, family: Family, quantize: str | None) -> list[int]:
    """The bytes of each block's frozen weights, as they will be stored. `model` may be on the meta device."""
    chosen = set(_quantizable(model, family).values())

    def size(module: nn.Module) -> int:
        tensors = dict(frozen_tensors(module))
        if quantize and module in chosen:
            tensors["weight"], tensors["scales"] = empty_codes(quantize, *tensors["weight"].shape)
        return sum(tensor.nbytes for tensor in tensors.values())

    return [sum(map(size, block.modules())) for block in family.blocks(model)]


def frozen_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The module's own frozen weights, not its children's."""
    yield from ((name, value) for name, value in module.named_parameters(recurse=False) if not value.requires_grad)
    if isinstance(module, QuantizedLinear):
        yield "scales", module.scales


def quantize_blocks(model: nn.Module, weights: Weights, family: Family, kind: str, device: torch.device) -> Weights:
    """Convert the layers of a model on the meta device, and return the weights that fill it now."""
    layers = _quantizable(model, family)
    for layer in layers.values():
        codes, scales = empty_codes(kind, layer.out_features, layer.in_features)
        # In place, since peft's wrappers and the blocks' tuned code already refer to the layer.
        layer.__class__ = QuantizedLinear
        layer.weight = nn.Parameter(codes, requires_grad=False)
        layer.register_buffer("scales", scales)
        vars(layer)["kind"] = kind
    return _QuantizedWeights(weights, layers.keys(), kind, device)


def _quantizable(model: nn.Module, family: Family) -> dict[str, nn.Linear]:
    """A subclass may use its weight in some other way, and what the model keeps in fp32 is sensitive to rounding."""
    inside = {module for block in family.blocks(model) for module in block.modules()}
    precise = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) is nn.Linear
        and module in inside
        and precise.isdisjoint(name.split("."))
        and not any(parameter.requires_grad for parameter in module.parameters())
    }


class _QuantizedWeights:
    """Quantises each matrix as it is read. That is done on `device`, and the result is left there."""

    def __init__(self, original: Weights, layers: Collection[str], kind: str, device: torch.device) -> None:
        self._original, self._layers, self._kind, self._device = original, layers, kind, device
        self._scales: dict[str, Tensor] = {}  # from the reading of a layer's codes until its scales are asked for

    def keys(self) -> Collection[str]:
        return [*self._original.keys(), *(f"{layer}.scales" for layer in self._layers)]

    def shape(self, name: str) -> tuple[int, ...]:
        layer, _, attribute = name.rpartition(".")
        if layer not in self._layers or attribute == "bias":
            return self._original.shape(name)
        codes, scales = empty_codes(self._kind, *self._original.shape(f"{layer}.weight"))
        return tuple((codes if attribute == "weight" else scales).shape)

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        layer, _, attribute = name.rpartition(".")
        if layer not in self._layers or attribute == "bias":
            return self._original.read(name, part)
        if attribute == "scales" and layer in self._scales:
            return self._scales.pop(layer)[part]
        codes, scales = encode(self._kind, self._original.read(f"{layer}.weight").to(self._device))
        self._scales = {layer: scales}
        return (codes if attribute == "weight" else scales)[part]


# One opaque operator. A compiler that saw the decoding would be free to keep its result for the backward pass.
@torch.library.custom_op("finetune::quantized_product", mutates_args=())
def _product(
    input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, kind: str, width: int, transposed: bool
) -> Tensor:
    """A linear layer with `width` outputs, or its transpose."""
    shape = (input.shape[-1], width) if transposed else (width, input.shape[-1])
    weight = decode(kind, codes, scales, shape, input.dtype)
    return F.linear(input, weight.T if transposed else weight, bias if bias is None else bias.to(input)).contiguous()


@_product.register_fake
def _product_shape(
    input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, kind: str, width: int, transposed: bool
) -> Tensor:
    return input.new_empty(*input.shape[:-1], width)


def _keep_codes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, codes, scales, _, kind, _, transposed = inputs
    ctx.save_for_backward(codes, scales)
    ctx.reverse = (kind, input.shape[-1], not transposed)


def _product_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _product(gradient, *ctx.saved_tensors, None, *ctx.reverse), *[None] * 6


_product.register_autograd(_product_backward, setup_context=_keep_codes)
