"""Peak tensor memory, as the allocator counts it, on a GPU or a CPU."""

from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

UNCOUNTED = "uncounted"  # a `record_function` of this name hides what a CPU allocates and frees inside it


@dataclass
class Usage:
    """Bytes above what was allocated when the measurement began."""

    peak: int = 0
    left: int = 0  # at its end
    trace: profile | None = field(default=None, repr=False, compare=False)  # on a CPU, what the figures come from


@contextmanager
def tensor_memory(device: torch.device | str = "cpu") -> Iterator[Usage]:
    """Kernels' own buffers count too. On a CPU, only this thread's allocations do."""
    usage = Usage()
    if torch.device(device).type != "cpu":
        module = torch.get_device_module(device)
        before = module.memory_allocated()
        module.reset_peak_memory_stats()
        yield usage
        usage.peak = module.max_memory_allocated() - before
        usage.left = module.memory_allocated() - before
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield usage
    events = profiler.profiler.kineto_results.events()
    changes = sorted(((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"), key=lambda pair: pair[0])
    edges = sorted(edge for e in events if e.name() == UNCOUNTED for edge in (e.start_ns(), e.end_ns()))
    levels = list(accumulate((size for time, size in changes if not bisect(edges, time) % 2), initial=0))
    usage.peak, usage.left, usage.trace = max(levels), levels[-1], profiler
