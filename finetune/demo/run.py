"""The demo's two acts: train as any user would, then look at the result through stock diffusers."""

import logging
from pathlib import Path

import numpy as np

from finetune.artifacts.video import write_video
from finetune.config.recipe import Recipe
from finetune.demo import lesson, showing
from finetune.demo.scorer import Score, score
from finetune.demo.shapes import FPS
from finetune.engine.trainer import Trainer

log = logging.getLogger(__name__)

SHOWN = 2 * lesson.UNSEEN
SEED = 100
LOOPS = 4  # a clip lasts about a second, and not every player repeats


def train(recipe: Recipe) -> bool:
    """Whether the run reached its end. One that was stopped goes on from its last step the next time."""
    with Trainer(recipe) as trainer:
        return trainer.fit()


def compare(folder: Path) -> dict[str, Score]:
    """Write `before.mp4` and `after.mp4` where they are missing, from equal prompts and seeds, and score them."""
    log.info("Generating with stock diffusers, without and with the exported LoRA")
    scores = {}
    for name, lora in (("before", None), ("after", folder / "export")):
        videos = showing.generate(showing.stock_pipeline(lora), SHOWN, SEED)
        scores[name] = score(videos, SHOWN)
        if not (folder / f"{name}.mp4").exists():
            sheet = showing.contact_sheet(f"{name.title()} finetuning", videos, SHOWN)
            write_video(folder / f"{name}.mp4", np.concatenate(LOOPS * [sheet]), FPS)
    return scores
