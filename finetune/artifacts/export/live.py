"""The former name of `save_pipeline.py`, until its last users have moved."""

from finetune.artifacts.export.save_pipeline import RUN_DENOISERS as ORIGINS
from finetune.artifacts.export.save_pipeline import (
    UNHARMED,
    LiveModel,
    are_whole,
    gather_and_run,
    save_pipeline,
    warn_of_added,
)
from finetune.artifacts.export.save_pipeline import RunDenoiser as Origin

__all__ = [
    "ORIGINS",
    "UNHARMED",
    "LiveModel",
    "Origin",
    "are_whole",
    "gather_and_run",
    "save_pipeline",
    "warn_of_added",
]
