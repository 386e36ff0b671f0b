"""bf16 matmuls for a CPU that has no kernels for them: compute in fp32, and round the result.

torch's own fallback is up to a hundred times slower in some layouts than in others, so a ratio would measure layouts.
The kernels are replaced below autograd and the compiler, so eager and compiled code get the same ones. Like a real
bf16 kernel's accumulators, the fp32 copies do not count as tensor memory.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from benchmarks.peak import UNCOUNTED

_PRODUCTS = ("mm", "mm.out", "bmm", "bmm.out", "addmm", "addmm.out", "addmm_", "baddbmm", "baddbmm.out", "baddbmm_")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OTHERS = (_ATTENTION, f"{_ATTENTION}_backward", "convolution", "convolution_backward")


def lacks_bf16(device: torch.device) -> bool:
    return device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


@contextmanager
def widened_kernels() -> Iterator[None]:
    scratch = _Scratch()
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in (*_PRODUCTS, *_OTHERS):
            wide = partial(_product, scratch, name) if name in _PRODUCTS else partial(_rounded, name)
            kernel = _for_bf16(wide, torch.library.get_kernel(f"aten::{name}", "CPU"))
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)
        yield


def _for_bf16(wide: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        call = partial(original.call_boxed, keys)
        return wide(call, *args, **options) if args[0].dtype == torch.bfloat16 else call(*args, **options)

    return kernel


class _Scratch:
    """fp32 buffers that are kept, since the first touch of fresh pages can cost as much as a thin matmul."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def like(self, role: str, tensor: Tensor) -> Tensor:
        """Transposed if `tensor` is, so that a copy either way reads and writes in order."""
        if tensor.stride(-1) != 1 and tensor.stride(-2) == 1:
            return self.like(role, tensor.mT).mT
        if role not in self._buffers or len(self._buffers[role]) < tensor.numel():
            self._buffers[role] = torch.empty(tensor.numel(), dtype=torch.float32)
        return self._buffers[role][: tensor.numel()].view(tensor.shape)


def _product(scratch: _Scratch, name: str, call: Any, *args: Tensor, out: Tensor | None = None, **scales: Any) -> Any:
    *added, left, right = args
    shape = (*left.shape[:-1], right.shape[-1])
    if name.endswith("_"):
        out = added[0]
    out = left.new_empty(shape) if out is None else out if out.shape == shape else out.resize_(shape)
    with record_function(UNCOUNTED):
        left, right = scratch.like("left", left).copy_(left), scratch.like("right", right).copy_(right)
        result = scratch.like("result", out)
        if added:
            result.copy_(added[0])
            (result.addmm_ if result.ndim == 2 else result.baddbmm_)(left, right, **scales)
        else:
            (torch.mm if result.ndim == 2 else torch.bmm)(left, right, out=result)
        return out.copy_(result)


def _rounded(name: str, call: Any, *args: Any, **options: Any) -> Any:
    """For kernels with no `out`. The results keep their layout, which compiled code relies on."""
    with record_function(UNCOUNTED):
        wide = call(*map(_widen, args), **{key: _widen(value) for key, value in options.items()})
    if isinstance(wide, Tensor):
        results = wide.bfloat16()
    elif name == _ATTENTION:
        results = wide[0].bfloat16(), wide[1].clone()  # the log-sum-exp is fp32 in every precision
    else:
        results = tuple(None if tensor is None else tensor.bfloat16() for tensor in wide)
    with record_function(UNCOUNTED):
        del wide
    return results


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
