"""How much memory a rank may plan for, and giving back that of models that are no longer used."""

import gc
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_USABLE = 0.9  # the allocator rounds up, and leaves gaps
_WORKSPACES = 10**9  # of cuBLAS, cuDNN and NCCL, which are made at first use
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


def free_memory(device: torch.device) -> None:
    """Models and pipelines hold reference cycles, and the allocator would keep blocks that nothing else can use."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
