"""Numbers and pictures that can be compared between steps: the held-out loss, drift, sample videos and rollouts."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from statistics import fmean
from typing import Any

from finetune.artifacts.sizes import sample_size
from finetune.config.monitoring import LOSS, STREAM_LOSSES
from finetune.config.recipe import Recipe
from finetune.core.pictures import Text
from finetune.data import Survey
from finetune.engine.drift import Drift, drift_clips
from finetune.engine.held_out_loss import check_held_out_sound, held_out_losses, levels_of
from finetune.engine.held_out_rollouts import HeldOutRollout, check_rollouts, clips_to_roll_out, mean_scores
from finetune.engine.run import Run
from finetune.engine.sample_videos import PromptVideo, VideoJob, VideoSampler
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.monitoring.trackers import check_trackers
from finetune.parallel.runtime import Runtime
from finetune.sampling.scores import Metric
from finetune.sampling.specs import VideoSpec, check_video, video_spec

log = logging.getLogger(__name__)


def validation_prompts(recipe: Recipe, family: Family, found: Survey) -> list[Text]:
    """All the text that validation needs from the cache."""
    texts = [text for spec in _specs(recipe, family, found) for text in spec.texts(family, recipe)]
    if recipe.validation.rollouts:
        texts.append(recipe.validation.negative_prompt or "")
    return list(dict.fromkeys(texts))


def check_validation(recipe: Recipe, family: Family, runtime: Runtime, found: Survey) -> None:
    """Refuse, before weights load, what could not be validated or logged."""
    runtime.comm.first(lambda: check_trackers(recipe.logging.trackers))
    runtime.comm.first(lambda: check_held_out_sound(recipe, family, found))
    drift_clips(recipe, found)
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
        self._drift = Drift(run)
        self._last = run.runtime.comm.first(lambda: max((line["step"] for line in run.folder.validation), default=None))

    def validate_if_due(self, stop: Callable[[], bool]) -> dict[str, Any] | None:
        """A line of `validation.jsonl`, or None. Raises StopRequested if some rank is asked to stop."""
        run, step = self._run, self._run.progress.step
        due = step % run.recipe.validation.every == 0 or step == run.recipe.train.steps
        if not due or step == self._last or not (run.cache.survey.holdout or self._prompts or self._drift.clips):
            return None
        with run.state.averaged():
            by_level, by_stream = held_out_losses(run, stop) if run.cache.survey.holdout else ({}, {})
            drift = self._drift.measure(stop) if self._drift.clips else {}
            jobs: list[VideoJob] = [*self._prompts, *self._rollouts]
            videos = VideoSampler(run, jobs, stop).sample() if jobs else []
        samples, rollouts = videos[: len(self._prompts)], videos[len(self._prompts) :]
        self._last = step
        loss = fmean(by_level.values()) if by_level else None
        line = {"step": step, "loss": loss, "by_level": by_level, "samples": samples}
        if by_stream:
            line["by_stream"] = by_stream
        if videos and run.sample_helpers:  # They may change in a run, and the card tells how its samples were made.
            line["helpers"] = run.recipe.model.helpers.model_dump()["samples"]
        if drift:
            line["drift"] = drift
        if by_level and (experts := {one.label: levels_of(one) for one in run.family.denoisers if one.label}):
            line["by_expert"] = {name: fmean(by_level[f"{at:.3g}"] for at in experts[name]) for name in experts}
        if rollouts:
            line |= {"scores": mean_scores(rollouts, self._metrics, step), "rollouts": rollouts}
        return line


def _specs(recipe: Recipe, family: Family, found: Survey) -> list[VideoSpec]:
    if not recipe.validation.prompts:
        return []
    size = sample_size(recipe.data.buckets, family.geometry, (b.size for b in found.samples.buckets.elements()))
    return [video_spec(prompt, recipe.validation, size) for prompt in recipe.validation.prompts]
