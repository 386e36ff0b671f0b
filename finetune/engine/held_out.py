"""The loss on the held-out samples, at fixed noise and fixed levels."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import fsum, isfinite, nan

from finetune.core.communicator import StopRequested
from finetune.data import BatchSampler
from finetune.engine.plan import Update, build_update
from finetune.engine.run import Run
from finetune.families.base import Denoiser
from finetune.methods.method import Method

log = logging.getLogger(__name__)

LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)  # as shares of the range that a denoiser serves


def held_out_losses(run: Run, stop: Callable[[], bool]) -> dict[str, float]:
    """By noise level: the mean over the samples of the plain squared error, under their masks.

    A sampler reads the prediction as the target whatever trained it, so the method, a custom loss and
    `objective.weighting` are left out. Runs that differ in those can then be compared.
    """
    sampler = BatchSampler(run.cache.survey.holdout, run.recipe.seed)
    batches = sampler.batches(0, sampler.batches_per_epoch)
    means, faulty = {}, set()
    for denoiser in run.family.denoisers:
        # Step 0 is no update's, so its draws are validation's own, and the same every time.
        update = build_update(0, batches, denoiser, run.roles.first, run.family.geometry)
        for level in _levels(denoiser):
            losses = _losses(run, update, level, stop)
            bad = {path for path, loss in zip(update.paths, losses, strict=True) if not isfinite(loss)}
            means[f"{level:.3g}"] = nan if bad else fsum(losses) / len(losses)
            faulty |= bad
    if faulty:
        log.warning("The held-out loss at step %d is not finite on %s.", run.progress.step, ", ".join(sorted(faulty)))
    return means


def _levels(denoiser: Denoiser) -> list[float]:
    low, high = denoiser.levels
    return [low + (high - low) * share for share in LEVELS]


def _losses(run: Run, update: Update, level: float, stop: Callable[[], bool]) -> list[float]:
    """Of each sample. Only as many micro-batches as fill the ranks are in memory at once."""
    layout, losses = run.runtime.layout, dict[int, float]()
    count = layout.data_ranks * layout.pipeline
    for start in range(0, len(update.slots), count):
        if run.runtime.update_comm.any(stop()):
            raise StopRequested
        part = replace(update, slots=update.slots[start : start + count])
        work = run.runtime.update_comm.together(partial(run.prefetcher.work, part, level=level))
        totals, _ = run.executor.evaluate(Method(), part, work).totals(run.runtime)
        losses |= totals.by_position
    return [losses[position] for position in sorted(losses)]
