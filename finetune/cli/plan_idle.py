"""How long the GPUs would wait for each other, for `finetune plan --processes`."""

from typing import NamedTuple

from finetune.cli.plan_start import PlannedStart
from finetune.config.recipe import Recipe
from finetune.data import Survey
from finetune.engine.batching import idle_share
from finetune.engine.context import settle_context
from finetune.errors import counted

_MUCH = 0.1


class Idle(NamedTuple):
    share: float
    data_ranks: int


def plan_idle(start: PlannedStart, survey: Survey) -> Idle | None:
    """None for one process, and where the model's cost is unknown."""
    if start.layout.processes == 1 or not survey.samples:
        return None
    recipe, context = settle_context(start.recipe, start.family, start.layout, survey)
    layout = start.layout.sharing_tokens(context.size) if context else start.layout
    share = idle_share(recipe, start.family, survey, layout)
    return None if share is None else Idle(round(share, 4), layout.data_ranks)


def idle_text(idle: Idle, recipe: Recipe) -> str:
    text = f"{idle.share:.0%} of the time of {counted(idle.data_ranks, 'data rank')}, in fillers and in waiting"
    if idle.share < _MUCH:
        return text
    if not recipe.objective.chunks and int(recipe.train.batches_per_step) % idle.data_ranks:
        return f"{text}; a `train.batches_per_step` that {idle.data_ranks} divides needs no fillers"
    if not recipe.data.balances_batches:
        return f"{text}; `data.batch_size: auto` evens the work out"
    return text
