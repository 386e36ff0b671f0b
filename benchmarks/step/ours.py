"""Whole `Trainer.step` calls."""

import logging
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.step.cases import Case, recipe_of
from benchmarks.step.clock import now
from finetune import Trainer
from finetune.engine.resolve import resolve


class Ours:
    def __init__(self, case: Case, folder: Path, name: str, settings: dict[str, Any]) -> None:
        recipe = recipe_of(case, folder, name).with_overrides(settings)
        logging.disable(logging.INFO)
        try:
            with patch.object(type(resolve(recipe)[1]), "encode_media", _random_latents):
                self.trainer = Trainer(recipe)
        finally:
            logging.disable(logging.NOTSET)
        self.model, run = self.trainer.model, self.trainer._live.run
        self._inside, train = 0.0, run.executor.train

        def timed(*args: Any, **options: Any) -> Any:
            started = now(run.runtime.device)
            losses = train(*args, **options)
            self._inside += now(run.runtime.device) - started
            return losses

        run.executor.train = timed

    def step(self) -> dict[str, float]:
        self._inside = 0.0
        return {"loss": self.trainer.step().loss, "model_seconds": self._inside}

    def close(self) -> None:
        self.trainer._failed = True  # Nothing will resume it, so skip the save.
        self.trainer.close()


def _random_latents(family: Any, parts: Any, pixels: Tensor) -> dict[str, Tensor]:
    """Even a tiny VAE is slow on a long clip, and a step's time does not depend on the values."""
    mean = torch.randn(1, family.geometry.channels, *family.geometry.latent_size(tuple(pixels.shape[2:])))
    return {"mean": mean, "std": torch.full_like(mean, 0.01)}
