"""The quantised formats. Each stores a matrix as bytes, its codes, and fp32 scales."""

import torch
from torch import Tensor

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
