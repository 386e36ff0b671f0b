"""Numbers and pictures that can be compared between steps: the held-out loss, sample videos and rollouts."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from math import fsum, isfinite, nan
from statistics import fmean
from typing import Any

from finetune.artifacts.sizes import sample_size
from finetune.config.monitoring import LOSS, STREAM_LOSSES
from finetune.config.recipe import Recipe
from finetune.core.communicator import StopRequested
from finetune.data import BatchSampler, Survey
from finetune.engine.held_out_rollouts import HeldOutRollout, check_rollouts, clips_to_roll_out, mean_scores
from finetune.engine.losses import Losses
from finetune.engine.plan import Update, build_update
from finetune.engine.run import Run
from finetune.engine.sample_videos import PromptVideo, VideoJob, VideoSampler
from finetune.errors import UserError
from finetune.families.base import Denoiser, Family
from finetune.methods.method import Method
from finetune.monitoring.trackers import check_trackers
from finetune.parallel.runtime import Runtime
from finetune.sampling.scores import Metric
from finetune.sampling.specs import VideoSpec, check_video, video_spec

log = logging.getLogger(__name__)

LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)  # of the held-out loss, as shares of the range that a denoiser serves


def validation_prompts(recipe: Recipe) -> list[str]:
    """All the text that validation needs from the cache."""
    specs = [video_spec(prompt, recipe.validation, (1, 1, 1)) for prompt in recipe.validation.prompts]
    texts = [text for spec in specs for text in (spec.prompt, spec.negative_prompt)]
    if recipe.validation.rollouts:
        texts.append(recipe.validation.negative_prompt or "")
    return list(dict.fromkeys(texts))


def check_validation(recipe: Recipe, family: Family, runtime: Runtime, found: Survey) -> None:
    """Refuse, before weights load, what could not be validated or logged."""
    runtime.comm.first(lambda: check_trackers(recipe.logging.trackers))
    if recipe.validation.rollouts:
        runtime.comm.first(lambda: check_rollouts(recipe, family, found.holdout))
    if recipe.validation.rollouts and runtime.layout.pipeline > 1:
        problem = "No rank holds the whole model under `parallel.pipeline`, so this run makes no `validation.rollouts`"
        if recipe.validation.best not in (LOSS, *STREAM_LOSSES):
            raise UserError(f"{problem}, which `validation.best` needs. Choose another layout, or set that to `loss`.")
        log.warning("%s.", problem)
    specs = _specs(recipe, family, found)
    if specs and runtime.layout.pipeline > 1:
        log.warning(
            "No rank holds the whole model under `parallel.pipeline`, so this run makes no videos for "
            "`validation.prompts`. Make them from any saved step with `finetune sample %s --prompt TEXT`.",
            recipe.output_dir,
        )
        return
    for spec in specs:
        runtime.comm.each(partial(check_video, spec, recipe, family, "`validation.{}`".format))


class Validator:
    """All ranks make the same calls."""

    def __init__(self, run: Run, metrics: Mapping[str, Metric]) -> None:
        self._run, self._metrics = run, metrics
        recipe, found, whole = run.recipe, run.cache.survey, run.runtime.layout.pipeline == 1
        specs = _specs(recipe, run.family, found) if whole else []
        clips = clips_to_roll_out(found.holdout, recipe.validation.rollouts) if whole else []
        self._prompts = [PromptVideo(run, index, spec) for index, spec in enumerate(specs)]
        self._rollouts = [HeldOutRollout(run, index, clip, metrics) for index, clip in enumerate(clips)]
        self._last = run.runtime.comm.first(lambda: max((line["step"] for line in run.folder.validation), default=None))

    def validate_if_due(self, stop: Callable[[], bool]) -> dict[str, Any] | None:
        """A line of `validation.jsonl`, or None. Raises StopRequested if some rank is asked to stop."""
        run, step = self._run, self._run.progress.step
        due = step % run.recipe.validation.every == 0 or step == run.recipe.train.steps
        if not due or step == self._last or not (run.cache.survey.holdout or self._prompts):
            return None
        with run.state.averaged():
            by_level, by_stream = held_out_losses(run, stop) if run.cache.survey.holdout else ({}, {})
            jobs: list[VideoJob] = [*self._prompts, *self._rollouts]
            videos = VideoSampler(run, jobs, stop).sample() if jobs else []
        samples, rollouts = videos[: len(self._prompts)], videos[len(self._prompts) :]
        self._last = step
        loss = fmean(by_level.values()) if by_level else None
        line = {"step": step, "loss": loss, "by_level": by_level, "samples": samples}
        if by_stream:
            line["by_stream"] = by_stream
        if by_level and (experts := {one.label: _levels(one) for one in run.family.denoisers if one.label}):
            line["by_expert"] = {name: fmean(by_level[f"{at:.3g}"] for at in experts[name]) for name in experts}
        if rollouts:
            line |= {"scores": mean_scores(rollouts, self._metrics, step), "rollouts": rollouts}
        return line


def _specs(recipe: Recipe, family: Family, found: Survey) -> list[VideoSpec]:
    if not recipe.validation.prompts:
        return []
    size = sample_size(recipe.data.buckets, family.geometry, (b.size for b in found.samples.buckets.elements()))
    return [video_spec(prompt, recipe.validation, size) for prompt in recipe.validation.prompts]


def held_out_losses(run: Run, stop: Callable[[], bool]) -> tuple[dict[str, float], dict[str, float]]:
    """The mean over the samples of the plain squared error, under their masks: by noise level, and by stream.

    Only a run with sound has the second. Its loss is the video's mean plus the mean of the samples that have sound.

    A sampler reads the prediction as the target whatever trained it, so the method, a custom loss and
    the objective's weights are left out. Runs that differ in those can then be compared.
    """
    sampler = BatchSampler(run.cache.survey.holdout, run.recipe.seed)
    batches = sampler.batches(0, sampler.batches_per_epoch)
    means, by_stream, faulty = {}, defaultdict(list), set()
    for denoiser in run.family.denoisers:
        # Step 0 is no update's, so its draws are validation's own, and the same every time.
        update = build_update(0, batches, denoiser, run.roles.first, run.family.geometry)
        for level in _levels(denoiser):
            losses = _losses(run, update, level, stop)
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


def _levels(denoiser: Denoiser) -> list[float]:
    low, high = denoiser.levels
    return [low + (high - low) * share for share in LEVELS]


def _losses(run: Run, update: Update, level: float, stop: Callable[[], bool]) -> Losses:
    """Only as many micro-batches as fill the ranks are in memory at once."""
    layout, losses = run.runtime.layout, Losses()
    count = layout.data_ranks * layout.pipeline
    for start in range(0, len(update.slots), count):
        if run.runtime.update_comm.any(stop()):
            raise StopRequested
        part = replace(update, slots=update.slots[start : start + count])
        work = run.runtime.update_comm.together(partial(run.prefetcher.work, part, level=level))
        totals, _ = run.executor.evaluate(Method(), part, work).totals(run.runtime)
        losses.by_position |= totals.by_position
        for name, by_position in totals.by_stream.items():
            losses.by_stream.setdefault(name, {}).update(by_position)
    return losses
