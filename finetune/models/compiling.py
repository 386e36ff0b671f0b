"""Whether and how blocks are compiled."""

import logging
import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from finetune.config.training import TrainSettings
from finetune.core.communicator import Communicator
from finetune.errors import UserError
from finetune.parallel import workarounds

log = logging.getLogger(__name__)

# Compiling takes a minute or two and saves about a fifth, so it repays a run of some ten minutes. In FLOP:
_WORK_THAT_REPAYS = {"cuda": 5e16, "cpu": 1e15}
# A graph for each kind of block, checkpointing mode, and size that is 1 in some passes and more in others.
_MOST_GRAPHS = 64
# By what the compiler's error mentions.
_REMEDIES = {
    "Python.h": "Install Python's headers, which Debian and Ubuntu call python3-dev.",
    "lcuda": "Put the folder of the driver's libcuda.so on LIBRARY_PATH.",
    "No space left": "Free some disk, or point TORCHINDUCTOR_CACHE_DIR at a larger one.",
    "Permission denied": "Point TORCHINDUCTOR_CACHE_DIR at a folder in which you can write and run files.",
}


def compiles(settings: TrainSettings, device: torch.device, work: float, comm: Communicator) -> bool:
    """All ranks call it, and get one answer. `work` is the FLOP of one pass, forward and backward."""
    if settings.compile == "auto" and work * settings.steps < _WORK_THAT_REPAYS.get(device.type, float("inf")):
        return False
    return bool(settings.compile) and compiler_works(settings, comm, lambda: compiler_fault(device))


def compiler_works(settings: TrainSettings, comm: Communicator, fault: Callable[[], str | None]) -> bool:
    """Whether no rank has a `fault`. If one has, `auto` warns and `true` refuses, on all ranks."""
    for rank, found in enumerate(comm.each(fault)):
        if found is None:
            continue
        where = f" on rank {rank}" if comm.size > 1 else ""
        if settings.compile != "auto":
            raise UserError(f"`train.compile` cannot work{where}. {found} Or set the key to false.")
        log.warning("This run goes on uncompiled, and so slower, as compiling fails%s. %s", where, found)
        return False
    return True


@cache
def compiler_fault(device: torch.device) -> str | None:
    """Compile one line, and run it forward and backward. Returns the cause and the remedy, if that fails."""
    if missing := missing_compiler(device):
        return f"It needs {missing}, and none was found. Install it."
    try:
        with torch.enable_grad():
            values = torch.linspace(0, 1, 64, device=device, requires_grad=True)
            (gradient,) = torch.autograd.grad(compiled(_one_line, many_shapes=False)(values), values)
        right = torch.allclose(gradient, 2 * values.cos(), atol=1e-4)
    except Exception as error:
        return _describe(error)
    return None if right else "Compiled code gives wrong gradients. Install another version of torch."


def missing_compiler(device: torch.device) -> str | None:
    if device.type == "cuda" and find_spec("triton") is None:
        return "Triton"
    candidates = (os.environ.get("CXX"), "g++", "clang++", "cl")
    return None if any(name and shutil.which(name) for name in candidates) else "a C++ compiler"


def compiled(function: Callable[..., Any], *, many_shapes: bool, dropout: bool = False) -> Callable[..., Any]:
    """With `many_shapes`, lengths are symbolic from the start, so that more buckets need no more graphs."""
    # Otherwise dropout would draw other masks than uncompiled, and when recomputed on a GPU, ignore the pass's seed.
    settings = {"fallback_random": True}
    if dropout:  # These passes do not know that the draws of a recomputed block must keep their order.
        settings |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    options = {"dynamic": many_shapes or None, "options": settings}
    return workarounds.with_compiler_settings(workarounds.compile_apart(function, _MOST_GRAPHS, **options))


class Compiled:
    """A function, compiled until the compiler fails on it. It then runs as it is, so that no rank leaves a pass."""

    def __init__(self, function: Callable[..., Any], *, many_shapes: bool, dropout: bool) -> None:
        self._function, self._compiled = function, compiled(function, many_shapes=many_shapes, dropout=dropout)
        self.fault: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.fault is None:
            try:
                return self._compiled(*args, **kwargs)
            except workarounds.compiler_error() as error:
                self.fault = _describe(error)
        return self._function(*args, **kwargs)


def _one_line(values: Tensor) -> Tensor:
    return (2 * values.sin()).sum()


def _describe(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    cause = next((line for line in lines if "error: " in line), " ".join(lines[:2]))
    remedies = (remedy for sign, remedy in _REMEDIES.items() if sign in str(error))
    remedy = next(remedies, "Check that the C++ compiler, Python's headers and, on a GPU, Triton suit this torch.")
    return f"The compiler said: {cause[:400].rstrip('.')}. {remedy}"
