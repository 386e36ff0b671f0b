"""`train.attention_backend`: one of diffusers' kernels, for self-attention."""

from collections.abc import Callable
from functools import partial
from math import sqrt
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from finetune.errors import UserError
from finetune.parallel import workarounds

TORCHS_CHOICE = "native"

_CROSS_ATTENTION = ("attn2", "audio_to_video_attn", "video_to_audio_attn")
_TOLERANCE = 0.05  # far above half precision's rounding, and far below a gradient that is missing
_QUERIES_AT_ONCE = 1024  # in the reference, whose scores take memory
_TIMINGS, _SECONDS = 20, 0.5  # A kernel is timed that often, or for that long.


class AttentionShape(NamedTuple):
    batch: int
    tokens: int
    heads: int
    head_size: int


class Trial:
    """Random inputs for any kernel, and the right results. Those are worked out for the last head alone."""

    def __init__(self, shape: AttentionShape, device: torch.device, dtype: torch.dtype, *, masked: bool) -> None:
        source = torch.Generator(device).manual_seed(0)
        self._device = device
        *self._inputs, self._upstream = torch.randn(4, *shape, generator=source, device=device, dtype=dtype)
        self._mask = (torch.arange(shape.tokens, device=device) % 8 < 7).view(1, 1, 1, -1) if masked else None
        self._expected = self._by_definition()

    def is_right(self, name: str) -> bool:
        """Some kernels are for inference, and would silently pass no gradient back. One that cannot run raises."""
        found = self._results(name)
        return all(
            bool(ours.isfinite().all() and (ours[-1, :, -1] - right).norm() <= _TOLERANCE * max(right.norm(), 1))
            for ours, right in zip(found, self._expected, strict=True)
        )

    def seconds(self, name: str) -> float:
        """Of the fastest forward and backward pass. Call `is_right` first, which warms the kernel up."""
        times: list[float] = []
        while len(times) < _TIMINGS and sum(times) < _SECONDS:
            start = self._now()
            self._results(name)
            times.append(self._now() - start)
        return min(times)

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return perf_counter()

    def _results(self, name: str) -> list[Tensor]:
        """The output, and the gradients of the queries, the keys and the values."""
        # Imported late: diffusers looks for CUDA as it loads, and `notebook_launcher`'s children could then not use it.
        from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

        query, key, value = inputs = [tensor.detach().requires_grad_() for tensor in self._inputs]
        with attention_backend(name), torch.enable_grad():
            output = dispatch_attention_fn(query, key, value, self._mask)
            return [output.detach(), *torch.autograd.grad(output, inputs, self._upstream, materialize_grads=True)]

    def _by_definition(self) -> list[Tensor]:
        query, key, value = inputs = [tensor[-1, :, -1].float().clone().requires_grad_() for tensor in self._inputs]
        outputs = []
        for start in range(0, len(query), _QUERIES_AT_ONCE):
            rows = slice(start, start + _QUERIES_AT_ONCE)
            with torch.enable_grad():
                scores = query[rows] @ key.T / sqrt(key.shape[1])
                if self._mask is not None:
                    scores = scores.masked_fill(~self._mask.flatten(), -torch.inf)
                output = scores.softmax(-1) @ value
                output.backward(self._upstream[-1, rows, -1].float())
            outputs.append(output.detach())
        return [torch.cat(outputs), *(tensor.grad for tensor in inputs if tensor.grad is not None)]


def self_attention_layers(model: nn.Module) -> list[nn.Module]:
    """Those whose kernel can be chosen. Cross-attention is short, and keeps torch's."""
    modules = (module for path, module in model.named_modules() if not path.endswith(_CROSS_ATTENTION))
    return list(filter(workarounds.dispatching_processor, modules))


def check_backend(name: str, model: nn.Module, device: torch.device, dtype: torch.dtype, *, masked: bool) -> None:
    """Try it on a small input."""
    from diffusers.models.attention_dispatch import AttentionBackendName

    subject, remedy = f"`train.attention_backend: {name}`", "Choose another, or set the key to `auto`."
    names = [backend.value for backend in AttentionBackendName]
    if name not in names:
        raise UserError(f"{subject} is not one of diffusers' back ends, which are: {', '.join(names)}. {remedy}")
    if not self_attention_layers(model):
        raise UserError(f"{subject} cannot work: {type(model).__name__} always uses torch's attention. Remove the key.")
    try:
        right = Trial(AttentionShape(1, 128, 2, 64), device, dtype, masked=masked).is_right(name)
    except Exception as error:
        kind = str(dtype).removeprefix("torch.")
        if masked:
            kind = f"masked {kind}"
        raise UserError(f"{subject} cannot train with {kind} attention on {device.type} ({error}). {remedy}") from None
    if not right:
        raise UserError(f"{subject} gives wrong gradients here. {remedy}")


def set_backend(name: str, model: nn.Module, *, masked: bool) -> None:
    """`masked` is whether the kernel was tried with a mask."""
    for layer in self_attention_layers(model):
        processor = workarounds.dispatching_processor(layer)
        workarounds.set_kernel(processor, name)
        workarounds.wrap_kernel(processor, partial(_as_tried, masked))


def keep_one_dtype(model: nn.Module) -> None:
    """Under autocast their norms may leave queries and keys in fp32. Only torch's attention casts them back."""
    for path, module in model.named_modules():
        if path.endswith(("norm_q", "norm_k", "norm_added_q", "norm_added_k")):
            module.register_forward_hook(_like_input)


def _like_input(norm: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output.to(inputs[0].dtype)


def _as_tried(
    masked: bool, kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Torch gets the rest. The fastest kernels take no mask, and cuDNN refuses one key, as in a still's sound."""
    if key.shape[1] == 1 or (mask is not None and not masked):
        return kernel(query, key, value, mask, name=TORCHS_CHOICE)
    return kernel(query, key, value, mask)
