"""An allocator that lets a rank use all the memory that it plans for, and amounts of memory as text."""

import logging
import os
import sys

import torch

from finetune.parallel import workarounds

log = logging.getLogger(__name__)

GB = 10**9

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def expand_segments(device: torch.device) -> None:
    """Shapes change with every step, and segments of fixed sizes would leave more gaps than the budget allows for."""
    configured = any(name in os.environ for name in _ALLOCATOR_VARIABLES) or workarounds.allocator_settings()
    if configured or device.type != "cuda" or torch.version.hip or sys.platform != "linux":
        return
    workarounds.set_allocator_settings("expandable_segments:True")
    try:
        torch.empty(1, device=device)
    except RuntimeError as error:  # some virtual GPUs cannot map memory
        workarounds.set_allocator_settings("expandable_segments:False")
        log.warning("The allocator keeps segments of fixed sizes, as %s cannot expand them: %s", device, error)


def gigabytes(count: int) -> str:
    return f"{count / GB:,.1f} GB" if count >= GB else f"{count / 10**6:,.0f} MB"
