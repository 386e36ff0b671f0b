"""The held-out loss: the same clips, noise and noise levels at every validation."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from math import fsum, isfinite, nan

from finetune.config.monitoring import STREAM_LOSSES
from finetune.config.recipe import Recipe
from finetune.core.audio import AUDIO
from finetune.core.communicator import StopRequested
from finetune.data import BatchSampler, Survey
from finetune.data.sounds import find_verdicts
from finetune.engine.losses import Losses
from finetune.engine.plan import Update, build_update
from finetune.engine.run import Run
from finetune.errors import UserError
from finetune.families.base import Denoiser, Family
from finetune.methods.method import Method

log = logging.getLogger(__name__)

LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)  # of the held-out loss, as shares of the range that a denoiser serves


def check_held_out_sound(recipe: Recipe, family: Family, found: Survey) -> None:
    """Refuse a `validation.best` that no step would get, and say so if the sound would go unmeasured."""
    best = recipe.validation.best
    if not (family.audio and family.trains_audio):
        if best in STREAM_LOSSES:
            raise UserError(f"`validation.best` is {best}, but this run trains no sound. Set it to `loss`.")
        return
    verdicts = find_verdicts(found.holdout, family.audio, found.cache_dir, found.settings.workers)
    if any(verdict.reason is None for verdict in verdicts.values()):
        return
    remedy = "Hold out a clip with sound, in a source with `role: holdout`."
    if STREAM_LOSSES.get(best) == AUDIO:
        raise UserError(f"`validation.best` is {best}, but no held-out clip has sound. {remedy}")
    if found.holdout:
        log.warning("No held-out clip has sound, so the held-out loss is the picture's alone. %s", remedy)


def held_out_losses(run: Run, stop: Callable[[], bool]) -> tuple[dict[str, float], dict[str, float]]:
    """The mean over the samples of the plain squared error, under their masks: by noise level, and by stream.

    Only a run with sound has the second. Its loss is the video's mean plus the mean of the samples that have sound.

    A sampler reads the prediction as the target whatever trained it, so the method, a custom loss and
    the objective's weights are left out. Runs that differ in those can then be compared. What the data cannot match is
    taken out as in training: `objective.guidance` and the training helpers apply.
    """
    sampler = BatchSampler(run.cache.survey.holdout, run.recipe.seed)
    batches = sampler.batches(0, sampler.batches_per_epoch)
    means, by_stream, faulty = {}, defaultdict(list), set()
    for denoiser in run.family.denoisers:
        # Step 0 is no update's, so its draws are validation's own, and the same every time.
        update = build_update(0, batches, denoiser, run.roles.first, run.family)
        for level in levels_of(denoiser):
            losses = evaluate(run, Method(), update, level, stop)
            each = [loss for _, loss in sorted(losses.by_position.items())]
            faulty |= {path for path, loss in zip(update.paths, each, strict=True) if not isfinite(loss)}
            streams = {name: _mean(one.values()) for name, one in losses.by_stream.items() if one}
            means[f"{level:.3g}"] = sum(streams.values()) if streams else _mean(each)
            for name, mean in streams.items():
                by_stream[name].append(mean)
    if faulty:
        log.warning("The held-out loss at step %d is not finite on %s.", run.progress.step, ", ".join(sorted(faulty)))
    return means, {name: _mean(one) for name, one in by_stream.items()}


def _mean(losses: Collection[float]) -> float:
    return fsum(losses) / len(losses) if all(map(isfinite, losses)) else nan


def levels_of(denoiser: Denoiser) -> list[float]:
    low, high = denoiser.levels
    return [low + (high - low) * share for share in LEVELS]


def evaluate(
    run: Run, method: Method, update: Update, level: float, stop: Callable[[], bool], *, helped: bool = True
) -> Losses:
    """Only as many micro-batches as fill the ranks are in memory at once."""
    layout, losses = run.runtime.layout, Losses()
    count = layout.data_ranks * layout.pipeline
    for start in range(0, len(update.slots), count):
        if run.runtime.update_comm.any(stop()):
            raise StopRequested
        part = replace(update, slots=update.slots[start : start + count])
        work = run.runtime.update_comm.together(partial(run.prefetcher.work, part, level=level))
        totals, _ = run.executor.evaluate(method, part, work, helped=helped).totals(run.runtime)
        losses.by_position |= totals.by_position
        for name, by_position in totals.by_stream.items():
            losses.by_stream.setdefault(name, {}).update(by_position)
    return losses
