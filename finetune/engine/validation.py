"""Numbers and pictures that can be compared between steps."""

from collections.abc import Callable
from typing import Any

from torch import nn

from finetune.config.recipe import Recipe
from finetune.core.family import Family
from finetune.data import Planner, Survey
from finetune.engine.plan import plan_update
from finetune.engine.run import Run
from finetune.engine.scores import Scorer
from finetune.parallel.executor import Abandoned
from finetune.parallel.runtime import Runtime

LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)


def validation_prompts(recipe: Recipe) -> list[str]:
    """All the text that validation needs from the cache."""
    return []


def check_validation(recipe: Recipe, family: Family, runtime: Runtime, model: nn.Module, found: Survey) -> None:
    """Refuse, before weights load, what could not be validated. `model` is on the meta device."""


class Validator:
    """All ranks make the same calls."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._last = run.runtime.team.first(lambda: max((line["step"] for line in run.folder.validation), default=None))

    def validate_if_due(self, stop: Callable[[], bool]) -> dict[str, Any] | None:
        """A line of `validation.jsonl`, or None. Raises Abandoned if some rank is asked to stop."""
        run, step = self._run, self._run.progress.step
        due = step % run.recipe.validation.every == 0 or step == run.recipe.train.steps
        if not due or step == self._last or not run.cache.survey.holdout:
            return None
        with run.state.averaged():
            by_level = self._held_out_losses(stop)
        self._last = step
        return {"step": step, "loss": sum(by_level.values()) / len(by_level), "by_level": by_level, "samples": []}

    def _held_out_losses(self, stop: Callable[[], bool]) -> dict[str, float]:
        run, losses = self._run, {}
        planner = Planner(run.cache.survey.holdout, run.recipe.seed)
        batches = planner.batches(0, planner.batches_per_epoch)
        for denoiser in run.family.denoisers:
            # Step 0 is no update's, so its draws are validation's own, and the same every time.
            plan = plan_update(0, batches, denoiser, run.family.geometry)
            low, high = denoiser.levels
            for level in (low + (high - low) * share for share in LEVELS):
                if run.runtime.update_team.any(stop()):
                    raise Abandoned
                scorer = Scorer(run.functions)
                run.executor.evaluate(run.models[denoiser.name], run.feed.work(plan, level=level), scorer)
                losses[f"{level:.3g}"] = scorer.tally(run.runtime)[0].loss
        return losses
