"""`train.epochs`: a run's length in passes over its samples, turned into the steps that everything else goes by."""

import logging
from fractions import Fraction
from math import ceil

from finetune.config.recipe import Recipe, own_keys
from finetune.engine.progress import Progress

log = logging.getLogger(__name__)


def planned_steps(recipe: Recipe, batches_per_epoch: int) -> int:
    """The length of a new run."""
    return _last_step(recipe, Progress(batches_per_epoch=batches_per_epoch))


def total_steps(recipe: Recipe, progress: Progress) -> int:
    """The step at which the run ends. `progress` follows the samples that train from now on."""
    steps, written = _last_step(recipe, progress), recipe.train.steps
    if not progress.step and "train.steps" in own_keys(recipe) and written != steps:
        log.warning("`train.epochs` makes this run %d steps long, so `train.steps: %d` is not used.", steps, written)
    return steps


def with_steps(recipe: Recipe, steps: int) -> Recipe:
    """A resolved recipe holds both: its epochs, and the steps that they came to."""
    if steps == recipe.train.steps:
        return recipe
    return recipe.with_overrides({"train": {"steps": steps, "epochs": recipe.train.epochs}})


def _last_step(recipe: Recipe, progress: Progress) -> int:
    train = recipe.train
    if train.epochs is None:
        return train.steps
    batches = (Fraction(str(train.epochs)) - progress.first_epoch) * progress.batches_per_epoch - progress.position
    return progress.step + max(0, ceil(batches / int(train.batches_per_step)))
