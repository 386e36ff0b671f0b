"""Finetune video diffusion models: a recipe defines one run, and hardware changes only its speed."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finetune.artifacts.export.save_pipeline import save_pipeline as save_pipeline
    from finetune.config.recipe import Recipe as Recipe
    from finetune.core.batch import Batch as Batch
    from finetune.core.batch import StreamSpec as StreamSpec
    from finetune.core.geometry import Geometry as Geometry
    from finetune.core.objective import Process as Process
    from finetune.core.timesteps import expand_token_timesteps as expand_token_timesteps
    from finetune.engine.trainer import Trainer as Trainer
    from finetune.engine.trainer import fit as fit
    from finetune.errors import TrainingError as TrainingError
    from finetune.errors import UserError as UserError
    from finetune.families import Family as Family
    from finetune.methods import Method as Method
    from finetune.parallel.frames import synchronize_frames as synchronize_frames
    from finetune.parallel.norms import clip_grad_norm_ as clip_grad_norm_
    from finetune.parallel.norms import grad_norm as grad_norm
    from finetune.sampling.exported import load_export as load_export

__version__ = "0.1.0"

# Loaded on first use: `notebook_launcher` cannot fork once accelerator libraries are live, and a recipe needs no torch.
_HOMES = {
    "Batch": "finetune.core.batch",
    "Family": "finetune.families",
    "Geometry": "finetune.core.geometry",
    "Method": "finetune.methods",
    "Process": "finetune.core.objective",
    "Recipe": "finetune.config.recipe",
    "StreamSpec": "finetune.core.batch",
    "Trainer": "finetune.engine.trainer",
    "TrainingError": "finetune.errors",
    "UserError": "finetune.errors",
    "clip_grad_norm_": "finetune.parallel.norms",
    "expand_token_timesteps": "finetune.core.timesteps",
    "fit": "finetune.engine.trainer",
    "grad_norm": "finetune.parallel.norms",
    "load_export": "finetune.sampling.exported",
    "save_pipeline": "finetune.artifacts.export.save_pipeline",
    "synchronize_frames": "finetune.parallel.frames",
}

__all__ = sorted(_HOMES)

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'finetune' has no attribute {name!r}")
    # Asking CUDA for its devices makes it unusable in forked children. Should a library ask as it loads, NVML answers.
    was_unset = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    try:
        return getattr(import_module(_HOMES[name]), name)
    finally:
        if was_unset:
            os.environ.pop(_NVML_CHECK, None)


def __dir__() -> list[str]:
    return __all__
