"""How much memory a rank may plan for, and an allocator that lets it use that much."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from finetune.parallel import workarounds

log = logging.getLogger(__name__)

GB = 10**9

_USABLE = 0.9  # the allocator rounds up, and leaves gaps
_WORKSPACES = GB  # of cuBLAS, cuDNN and NCCL, which are made at first use
_CGROUP = Path("/sys/fs/cgroup")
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


def device_budget(device: torch.device) -> int:
    """Bytes for tensors, out of what is free now."""
    if device.type not in ("cuda", "xpu"):
        return host_budget()
    module = torch.get_device_module(device)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return round(_USABLE * (module.mem_get_info(device)[0] + cached)) - _WORKSPACES


def host_budget() -> int:
    """This rank's share of the machine's free memory."""
    free = psutil.virtual_memory().available
    # A container sees the whole machine's memory, and is killed at its own limit. Cached files give way.
    with suppress(OSError, ValueError, KeyError):
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text("ascii").splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text("ascii")) - int(usage["anon"]))
    return round(_USABLE * free / int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def gigabytes(count: int) -> str:
    return f"{count / GB:,.1f} GB" if count >= GB else f"{count / 10**6:,.0f} MB"
