"""Numbers and pictures that can be compared between steps."""

import logging
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

from torch import nn

from finetune.artifacts.sizes import usual_size
from finetune.config.recipe import Recipe
from finetune.core.family import Family
from finetune.data import Survey
from finetune.engine.held_out import held_out_losses
from finetune.engine.plan import windows
from finetune.engine.run import Run
from finetune.engine.trackers import check_trackers
from finetune.engine.videos.sampling import Sampler
from finetune.engine.videos.shots import Shot, check_shot, plan_shot
from finetune.errors import UserError
from finetune.parallel.checks import check_layout
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)


def validation_prompts(recipe: Recipe) -> list[str]:
    """All the text that validation needs from the cache."""
    shots = [plan_shot(prompt, recipe.validation, (1, 1, 1)) for prompt in recipe.validation.prompts]
    return list(dict.fromkeys(text for shot in shots for text in (shot.prompt, shot.negative_prompt)))


def check_validation(recipe: Recipe, family: Family, runtime: Runtime, model: nn.Module, found: Survey) -> None:
    """Refuse, before weights load, what could not be validated or logged. `model` is on the meta device."""
    runtime.team.first(lambda: check_trackers(recipe))
    shots = _shots(recipe, family, found)
    if shots and runtime.layout.pipeline > 1:
        log.warning(
            "No rank holds the whole model under `parallel.pipeline`, so this run makes no videos for "
            "`validation.prompts`. Make them from any saved step with `finetune sample %s --prompt TEXT`.",
            recipe.output_dir,
        )
        return
    for shot in shots:
        runtime.team.each(partial(check_shot, shot, recipe, family, "`validation.{}`".format))
    try:
        tokens = validation_tokens(recipe, family, found)
        check_layout(runtime.layout, family, model, lora=recipe.lora is not None, tokens=tokens)
    except UserError as error:
        raise UserError(f"{error} Or change `validation.frames`, `height` or `width`.") from None


def validation_tokens(recipe: Recipe, family: Family, found: Survey) -> dict[str, int]:
    """The length of every forward pass in sampling, under a name for messages."""
    tokens = {}
    for shot in _shots(recipe, family, found):
        frames, height, width = family.geometry.latent_size(shot.size)
        for length in sorted({window.stop - window.start for window in windows(frames, recipe.objective.chunks)}):
            name = f"{length} latent frames of the {shot.width}x{shot.height} video for {shot.prompt[:60]!r}"
            tokens[name] = family.geometry.tokens((length, height, width))
    return tokens


class Validator:
    """All ranks make the same calls."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._shots = _shots(run.recipe, run.family, run.cache.survey) if run.runtime.layout.pipeline == 1 else []
        self._last = run.runtime.team.first(lambda: max((line["step"] for line in run.folder.validation), default=None))

    def validate_if_due(self, stop: Callable[[], bool]) -> dict[str, Any] | None:
        """A line of `validation.jsonl`, or None. Raises Abandoned if some rank is asked to stop."""
        run, step = self._run, self._run.progress.step
        due = step % run.recipe.validation.every == 0 or step == run.recipe.train.steps
        if not due or step == self._last or not (run.cache.survey.holdout or self._shots):
            return None
        with run.state.averaged():
            by_level = held_out_losses(run, stop) if run.cache.survey.holdout else {}
            samples = Sampler(run, self._shots, stop).sample() if self._shots else []
        self._last = step
        loss = fmean(by_level.values()) if by_level else None
        return {"step": step, "loss": loss, "by_level": by_level, "samples": samples}


def _shots(recipe: Recipe, family: Family, found: Survey) -> list[Shot]:
    if not recipe.validation.prompts:
        return []
    size = usual_size(recipe, family.geometry, (sample.bucket.size for sample in found.samples))
    return [plan_shot(prompt, recipe.validation, size) for prompt in recipe.validation.prompts]
