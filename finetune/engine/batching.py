"""Which micro-batches share an update, and how long ranks then wait for each other."""

from finetune.config.recipe import Recipe
from finetune.data import BatchSampler, Survey
from finetune.engine.plan import Pass, build_update, share_out
from finetune.families.base import Family
from finetune.families.cost import Cost, cost_of
from finetune.parallel.layout import Layout

_STEPS = 100  # that stand for a whole run


def build_sampler(recipe: Recipe, family: Family, found: Survey) -> BatchSampler:
    """It depends on `train.batches_per_step`, which must be settled, and never on the ranks."""
    batches = int(recipe.train.batches_per_step)
    if recipe.objective.chunks:  # Like lengths share an update, so that frame sync has less to even out.
        return BatchSampler(found.samples, recipe.seed, batches)
    if recipe.data.balances_batches:  # Whole batch sizes cannot make all costs equal, so like costs share an update.
        return BatchSampler(found.samples, recipe.seed, batches, cost_of(family, recipe))
    return BatchSampler(found.samples, recipe.seed)


def planned_rounds(
    recipe: Recipe, family: Family, sampler: BatchSampler, layout: Layout, steps: int
) -> list[list[Pass]]:
    """The passes of the first steps, in lists of those that the data ranks run at the same time."""
    count, chunks = int(recipe.train.batches_per_step), recipe.objective.chunks
    truncate = chunks is not None and recipe.parallel.frame_sync == "truncate"
    rounds = []
    for step in range(steps):
        batches = sampler.batches(step * count, count)
        update = build_update(step + 1, batches, family.denoisers[0], "any", family, truncate=truncate)
        shares = share_out(update.slots, chunks, layout.data_ranks, layout.group_size)
        rounds += [list(passes) for groups in zip(*shares, strict=True) for passes in zip(*groups, strict=True)]
    return rounds


def idle_share(recipe: Recipe, family: Family, found: Survey, layout: Layout, steps: int = _STEPS) -> float | None:
    """Of the data ranks' time, what goes to fillers and to waiting for a costlier pass. None if costs are unknown."""
    if (cost := cost_of(family, recipe)) is None:
        return None
    useful = spent = 0
    for passes in planned_rounds(recipe, family, build_sampler(recipe, family, found), layout, steps):
        useful += sum(_flop(one, cost) for one in passes if not one.filler)
        spent += len(passes) * max(_flop(one, cost) for one in passes)
    return 1 - useful / spent


def _flop(one: Pass, cost: Cost) -> int:
    samples, frames, height, width = one.shape
    return samples * cost.of_pass((frames, height, width))
