"""`train.attention_backend`: one of diffusers' kernels, for self-attention."""

from typing import Any

import torch
from torch import Tensor, nn

from finetune.errors import UserError

_TOLERANCE = 0.05  # far above half precision's rounding, and far below a gradient that is missing


def check_backend(name: str, model: nn.Module, device: torch.device, dtype: torch.dtype, *, masked: bool) -> None:
    """Try it on a small input. Some kernels are for inference, and would silently pass no gradient back."""
    # Imported late: diffusers looks for CUDA as it loads, and then `notebook_launcher`'s children could not use it.
    from diffusers.models.attention_dispatch import AttentionBackendName

    subject, remedy = f"`train.attention_backend: {name}`", "Choose another, or remove the key."
    names = [backend.value for backend in AttentionBackendName]
    if name not in names:
        raise UserError(f"{subject} is not one of diffusers' back ends, which are: {', '.join(names)}.")
    if not any(hasattr(getattr(module, "processor", None), "_attention_backend") for module in model.modules()):
        raise UserError(f"{subject} cannot work: {type(model).__name__} always uses torch's attention. Remove the key.")
    try:
        found = _gradient(name, device, dtype, masked)
    except Exception as error:
        kind = str(dtype).removeprefix("torch.")
        if masked:
            kind = f"masked {kind}"
        raise UserError(f"{subject} cannot train with {kind} attention on {device.type} ({error}). {remedy}") from None
    expected = _gradient("native", device, dtype, masked)
    if not (found - expected).norm() <= _TOLERANCE * expected.norm():
        raise UserError(f"{subject} gives wrong gradients here. {remedy}")


def set_backend(name: str, model: Any) -> None:
    """Cross-attention keeps torch's kernel: it is short, and takes a mask, which the fastest kernels do not."""
    try:
        model.set_attention_backend(name)
    except ValueError as error:
        raise UserError(f"`train.attention_backend: {name}` cannot work: {error}") from None
    for path, module in model.named_modules():
        if path.endswith(".attn2") and hasattr(module, "set_attention_backend"):
            module.set_attention_backend("native")


def keep_one_dtype(model: nn.Module) -> None:
    """CUDA's autocast runs RMSNorm in fp32, which leaves queries and keys in another dtype than the values.

    Torch's attention casts them back. Other kernels do not, and nor does the backward pass of context parallelism.
    """
    for path, module in model.named_modules():
        if isinstance(module, nn.RMSNorm) and path.endswith(("_q", "_k")):
            module.register_forward_hook(_like_input)


def _like_input(norm: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output.to(inputs[0].dtype)


def _gradient(name: str, device: torch.device, dtype: torch.dtype, masked: bool) -> Tensor:
    from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

    inputs = torch.randn(3, 1, 128, 2, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    mask = (torch.arange(128, device=device) < 100).view(1, 1, 1, -1) if masked else None
    with attention_backend(name), torch.enable_grad():
        output = dispatch_attention_fn(*inputs.requires_grad_(), mask)
        return torch.autograd.grad(output.float().square().sum(), inputs)[0].float()
