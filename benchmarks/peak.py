"""Peak tensor memory, as the allocator counts it, on a GPU or a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


@dataclass
class Usage:
    """Bytes above what was allocated when the measurement began."""

    peak: int = 0
    left: int = 0  # at its end


@contextmanager
def tensor_memory(device: torch.device | str = "cpu") -> Iterator[Usage]:
    """Kernels' own buffers count too. On a CPU, only this thread's allocations do."""
    usage = Usage()
    if torch.device(device).type != "cpu":
        before = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        yield usage
        usage.peak = torch.accelerator.max_memory_allocated() - before
        usage.left = torch.accelerator.memory_allocated() - before
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield usage
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    levels = list(accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0))
    usage.peak, usage.left = max(levels), levels[-1]
