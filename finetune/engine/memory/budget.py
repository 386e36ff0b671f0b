"""How much memory a rank may plan for."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

GB = 10**9

_USABLE = 0.9  # the allocator rounds up, and leaves gaps
_WORKSPACES = GB  # of cuBLAS, cuDNN and NCCL, which are made at first use
_CGROUP = Path("/sys/fs/cgroup")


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
