"""Frozen linear layers that store their weights in 8 or 4 bits, and compute in the run's precision."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from finetune.families.base import Family
from finetune.weights.tensors import Weights

# One scale for each row, which maps the row's largest weight to the largest code.
_BY_ROW = {"fp8": (torch.float8_e4m3fn, 448.0), "int8": (torch.int8, 127.0)}
_NF4_GROUP = 64  # weights that share a scale


def empty_codes(kind: str, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The codes and scales of a matrix, on the meta device."""
    count = rows * columns
    codes, scales = ((rows, columns), (rows, 1)) if kind in _BY_ROW else ((-(-count // 2), 1), -(-count // _NF4_GROUP))
    return torch.empty(codes, dtype=torch.uint8, device="meta"), torch.empty(scales, dtype=torch.float32, device="meta")


def encode(kind: str, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes are plain bytes in every format, since collectives and compilers do not take fp8 everywhere."""
    if kind == "nf4":
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(weight.float().contiguous(), blocksize=_NF4_GROUP, quant_type="nf4")
        return codes, state.absmax
    dtype, largest = _BY_ROW[kind]
    peaks = torch.linalg.vector_norm(weight, torch.inf, dim=1, keepdim=True).float()
    scales = (peaks * (1 / largest)).clamp_(min=torch.finfo(torch.float32).tiny)
    scaled = (weight / scales).clamp_(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype).view(torch.uint8), scales


def decode(kind: str, codes: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    if kind == "nf4":
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = QuantState(scales, torch.Size(shape), blocksize=_NF4_GROUP, quant_type="nf4", dtype=dtype)
        return dequantize_4bit(codes, state)
    # Every code is exact in half precision, so the product is rounded once.
    return codes.view(_BY_ROW[kind][0]).to(dtype).mul_(scales)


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
