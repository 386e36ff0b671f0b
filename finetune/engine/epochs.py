"""`train.epochs`: a run's length in passes over its samples, turned into the steps that everything else goes by."""

import logging
from fractions import Fraction
from math import ceil

from finetune.config.recipe import Recipe, own_keys
from finetune.engine.progress import Progress

log = logging.getLogger(__name__)


def total_steps(recipe: Recipe, progress: Progress) -> int:
    """The step at which the run ends. `progress` follows the samples that train from now on."""
    train = recipe.train
    if train.epochs is None:
        return train.steps
    batches = (Fraction(str(train.epochs)) - progress.first_epoch) * progress.batches_per_epoch - progress.position
    steps = progress.step + max(0, ceil(batches / int(train.batches_per_step)))
    if not progress.step and "train.steps" in own_keys(recipe) and train.steps != steps:
        log.warning(
            "`train.epochs` makes this run %d steps long, so `train.steps: %d` is not used.", steps, train.steps
        )
    return steps


def with_steps(recipe: Recipe, steps: int) -> Recipe:
    """A resolved recipe holds both: its epochs, and the steps that they came to."""
    if steps == recipe.train.steps:
        return recipe
    return recipe.with_overrides({"train": {"steps": steps, "epochs": recipe.train.epochs}})
