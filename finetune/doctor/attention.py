"""Each of torch's attention kernels, at the head sizes of released models, which the miniature's are not."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from finetune.core.batch import Tensors
from finetune.core.seeding import generator
from finetune.doctor.report import Failed
from finetune.doctor.trials import closeness, compare, tolerance
from finetune.models.meta import DTYPES

_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
_HEAD_SIZES = (64, 128)
_QUERIES = 333  # fills no kernel's tiles
_TEXT, _WORDS = 128, 20
_DECLINED = ("No available kernel", "No viable backend")


def check_attention(device: torch.device, precision: str) -> str:
    served: dict[str, set[bool]] = {}
    worst = 0.0
    for head_size, masked in product(_HEAD_SIZES, (False, True)):
        lengths = (_QUERIES, _TEXT, _TEXT) if masked else (_QUERIES,) * 3
        source = generator("attention", head_size)
        inputs = [torch.randn(1, 2, length, head_size, generator=source).to(DTYPES[precision]) for length in lengths]
        mask = (torch.arange(_TEXT) < _WORDS).view(1, 1, 1, -1) if masked else None
        expected = _by_definition([tensor.double() for tensor in inputs], mask)
        for name, kernel in _KERNELS.items():
            if found := _by_kernel(kernel, [tensor.to(device) for tensor in inputs], mask):
                subject = (
                    f"The {name} kernel is wrong on heads of {head_size}, {'with a' if masked else 'with no'} mask"
                )
                worst = max(worst, compare(found, expected, tolerance(device, precision), subject))
                served.setdefault(name, set()).add(masked)
    if not served:
        raise Failed(f"No attention kernel takes {precision} on {device}.")
    listed = ", ".join(name if True in masks else f"{name} (takes no mask)" for name, masks in served.items())
    slow = " Only the math kernel works, so long clips need far more memory." if served.keys() == {"math"} else ""
    return f"In {precision}, these kernels give the right values and gradients, {closeness(worst)}: {listed}.{slow}"


def _by_definition(inputs: list[Tensor], mask: Tensor | None) -> Tensors:
    query, key, value = (tensor.requires_grad_() for tensor in inputs)
    scores = query @ key.mT / query.shape[-1] ** 0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return _results(scores.softmax(-1) @ value, [query, key, value])


def _by_kernel(kernel: SDPBackend, inputs: list[Tensor], mask: Tensor | None) -> Tensors | None:
    """None if the kernel declines, as it then would in a run."""
    query, key, value = (tensor.detach().requires_grad_() for tensor in inputs)
    try:
        with sdpa_kernel(kernel):
            output = F.scaled_dot_product_attention(query, key, value, None if mask is None else mask.to(query.device))
    except RuntimeError as error:
        if any(words in str(error) for words in _DECLINED):
            return None
        raise
    return _results(output, [query, key, value])


def _results(output: Tensor, inputs: list[Tensor]) -> Tensors:
    upstream = torch.randn(output.shape, generator=generator("upstream")).to(output.device, output.dtype)
    names = ("the output", "the queries' gradient", "the keys' gradient", "the values' gradient")
    values = (output.detach(), *torch.autograd.grad(output, inputs, upstream))
    return {name: value.cpu() for name, value in zip(names, values, strict=True)}
