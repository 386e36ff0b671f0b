"""Finetune video diffusion models: a recipe defines one run, and hardware changes only its speed."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Loaded on first use: `notebook_launcher` cannot fork once accelerator libraries are live, and a recipe needs no torch.
_HOMES = {
    "Batch": "finetune.core.batch",
    "Family": "finetune.families",
    "Geometry": "finetune.core.geometry",
    "Process": "finetune.core.objective",
    "Recipe": "finetune.config.recipe",
    "Trainer": "finetune.engine.trainer",
    "TrainingError": "finetune.errors",
    "UserError": "finetune.errors",
    "clip_grad_norm_": "finetune.parallel.norms",
    "expand_token_timesteps": "finetune.core.timesteps",
    "fit": "finetune.engine.trainer",
    "grad_norm": "finetune.parallel.norms",
    "synchronize_frames": "finetune.parallel.frames",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'finetune' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
