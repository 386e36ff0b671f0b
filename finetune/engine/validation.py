"""Numbers and pictures that can be compared between steps."""

import logging
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

from torch import nn

from finetune.artifacts.sizes import sample_size
from finetune.config.recipe import Recipe
from finetune.data import Survey
from finetune.engine.held_out import held_out_losses
from finetune.engine.run import Run
from finetune.engine.sample_videos import VideoSampler
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.monitoring.trackers import check_trackers
from finetune.objectives.chunks import chunks_of
from finetune.parallel.checks import check_layout
from finetune.parallel.runtime import Runtime
from finetune.sampling.specs import VideoSpec, check_video, video_spec

log = logging.getLogger(__name__)


def validation_prompts(recipe: Recipe) -> list[str]:
    """All the text that validation needs from the cache."""
    specs = [video_spec(prompt, recipe.validation, (1, 1, 1)) for prompt in recipe.validation.prompts]
    return list(dict.fromkeys(text for spec in specs for text in (spec.prompt, spec.negative_prompt)))


def check_validation(recipe: Recipe, family: Family, runtime: Runtime, model: nn.Module, found: Survey) -> None:
    """Refuse, before weights load, what could not be validated or logged. `model` is on the meta device."""
    runtime.comm.first(lambda: check_trackers(recipe.logging.trackers))
    specs = _specs(recipe, family, found)
    if specs and runtime.layout.pipeline > 1:
        log.warning(
            "No rank holds the whole model under `parallel.pipeline`, so this run makes no videos for "
            "`validation.prompts`. Make them from any saved step with `finetune sample %s --prompt TEXT`.",
            recipe.output_dir,
        )
        return
    for spec in specs:
        runtime.comm.each(partial(check_video, spec, recipe.objective.chunks, family, "`validation.{}`".format))
    try:
        tokens = validation_tokens(recipe, family, found)
        check_layout(runtime.layout, family, model, lora=recipe.lora is not None, tokens=tokens)
    except UserError as error:
        raise UserError(f"{error} Or change `validation.frames`, `height` or `width`.") from None


def validation_tokens(recipe: Recipe, family: Family, found: Survey) -> dict[str, int]:
    """The length of every forward pass in sampling, under a name for messages."""
    tokens = {}
    for spec in _specs(recipe, family, found):
        frames, height, width = family.geometry.latent_size(spec.size)
        for length in sorted({chunk.stop - chunk.start for chunk in chunks_of(frames, recipe.objective.chunks)}):
            name = f"{length} latent frames of the {spec.width}x{spec.height} video for {spec.prompt[:60]!r}"
            tokens[name] = family.geometry.tokens((length, height, width))
    return tokens


class Validator:
    """All ranks make the same calls."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._specs = _specs(run.recipe, run.family, run.cache.survey) if run.runtime.layout.pipeline == 1 else []
        self._last = run.runtime.comm.first(lambda: max((line["step"] for line in run.folder.validation), default=None))

    def validate_if_due(self, stop: Callable[[], bool]) -> dict[str, Any] | None:
        """A line of `validation.jsonl`, or None. Raises StopRequested if some rank is asked to stop."""
        run, step = self._run, self._run.progress.step
        due = step % run.recipe.validation.every == 0 or step == run.recipe.train.steps
        if not due or step == self._last or not (run.cache.survey.holdout or self._specs):
            return None
        with run.state.averaged():
            by_level = held_out_losses(run, stop) if run.cache.survey.holdout else {}
            samples = VideoSampler(run, self._specs, stop).sample() if self._specs else []
        self._last = step
        loss = fmean(by_level.values()) if by_level else None
        return {"step": step, "loss": loss, "by_level": by_level, "samples": samples}


def _specs(recipe: Recipe, family: Family, found: Survey) -> list[VideoSpec]:
    if not recipe.validation.prompts:
        return []
    size = sample_size(recipe.data.buckets, family.geometry, (sample.bucket.size for sample in found.samples))
    return [video_spec(prompt, recipe.validation, size) for prompt in recipe.validation.prompts]
