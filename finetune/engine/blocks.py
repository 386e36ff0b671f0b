"""Recomputation and compilation, block by block. Both replace a block's `forward`, so no parameter is renamed."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from finetune.config.training import TrainSettings
from finetune.errors import UserError

_STEPS_THAT_REPAY_COMPILING = 500


def checkpointing_mode(settings: TrainSettings, device: torch.device) -> str:
    if settings.activation_checkpointing != "auto":
        return settings.activation_checkpointing
    return "none" if device.type == "cpu" else "full"


def compiles(settings: TrainSettings, device: torch.device) -> bool:
    missing = _missing_compiler(device)
    if settings.compile == "auto":
        return device.type == "cuda" and not missing and settings.steps >= _STEPS_THAT_REPAY_COMPILING
    if settings.compile and missing:
        raise UserError(f"`train.compile` needs {missing}, and none was found. Install it, or set the key to false.")
    return settings.compile


def block_wrapper(settings: TrainSettings, device: torch.device) -> Callable[[nn.Module], None]:
    mode, compiled = checkpointing_mode(settings, device), compiles(settings, device)

    def wrap(block: nn.Module) -> None:
        if mode != "none":
            block.forward = _recomputed(block.forward, keep_attention=mode == "attention")
        if compiled:
            block.forward = torch.compile(block.forward)

    return wrap


def _recomputed(forward: Callable[..., Any], *, keep_attention: bool) -> Callable[..., Any]:
    options: dict[str, Any] = {}
    if keep_attention:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _keep_attention)

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    return recomputed


def _keep_attention(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_attention = "scaled_dot_product" in str(operator) or "flash_attn" in str(operator)
    return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE


def _missing_compiler(device: torch.device) -> str | None:
    if device.type == "cuda" and find_spec("triton") is None:
        return "Triton"
    candidates = (os.environ.get("CXX"), "g++", "clang++", "cl")
    return None if any(name and shutil.which(name) for name in candidates) else "a C++ compiler"
