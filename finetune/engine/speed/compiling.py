"""Whether and how blocks are compiled."""

import logging
import os
import shutil
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from finetune.config.training import TrainSettings
from finetune.errors import UserError
from finetune.parallel import workarounds

log = logging.getLogger(__name__)

# Compiling takes a minute or two and saves about a fifth, so it repays a run of some ten minutes. In FLOP:
_WORK_THAT_REPAYS = {"cuda": 5e16, "cpu": 1e15}
# A graph for each kind of block, checkpointing mode, and size that is 1 in some passes and more in others.
_MOST_GRAPHS = 64


def compiles(settings: TrainSettings, device: torch.device, work: float) -> bool:
    """`work` is the FLOP of one pass, forward and backward."""
    if settings.compile == "auto" and work * settings.steps < _WORK_THAT_REPAYS.get(device.type, float("inf")):
        return False
    if not settings.compile or not (missing := _missing_compiler(device)):
        return bool(settings.compile)
    if settings.compile != "auto":
        raise UserError(f"`train.compile` needs {missing}, and none was found. Install it, or set the key to false.")
    log.warning("Compiling would make this run faster, but it needs %s, and none was found.", missing)
    return False


def compiled(function: Callable[..., Any], *, many_shapes: bool) -> Callable[..., Any]:
    """With `many_shapes`, lengths are symbolic from the start, so that more buckets need no more graphs."""
    budget: dict[str, Any] = {"recompile_limit": _MOST_GRAPHS, "isolate_recompiles": True}
    return workarounds.with_separate_sizes(torch.compile(function, dynamic=many_shapes or None, **budget))


def _missing_compiler(device: torch.device) -> str | None:
    if device.type == "cuda" and find_spec("triton") is None:
        return "Triton"
    candidates = (os.environ.get("CXX"), "g++", "clang++", "cl")
    return None if any(name and shutil.which(name) for name in candidates) else "a C++ compiler"
