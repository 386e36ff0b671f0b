"""Choosing each bucket's memory plan as a run starts."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from finetune.config.memory import MemorySettings
from finetune.config.recipe import Recipe
from finetune.config.training import TrainSettings
from finetune.core.memory import device_budget, host_budget
from finetune.data import Cache, Survey
from finetune.families.base import Family
from finetune.memory.budget import GB, gigabytes
from finetune.memory.estimate import OWN_METHOD, Estimator, NoEstimate, upper_bound
from finetune.memory.out_of_memory import bucket_name, remedies
from finetune.memory.planner import Budget, Planner, counts_residents
from finetune.memory.policy import CheckpointingPolicy, OomRecord, Shape
from finetune.memory.retry import earlier_failures
from finetune.models.memory_plan import MemoryPlan
from finetune.parallel.layout import Layout
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)

_FASTER = "`train.activation_checkpointing: attention` or `none` is faster, if it fits."
_ALL_LEAVES = "All that may leave the device does. `memory.resident_blocks` keeps swapped blocks there, if they fit."


def fixed_mode(train: TrainSettings, memory: MemorySettings, *, gpu: bool) -> str | None:
    """The mode of every pass, where no estimate decides it."""
    if train.activation_checkpointing != "auto":
        return train.activation_checkpointing
    if train.deterministic and not memory.device_gb:
        # Free memory differs between starts, and each mode compiles to code that rounds in its own way.
        return "full" if gpu else "none"
    return None


def choose_checkpointing(
    recipe: Recipe,
    family: Family,
    runtime: Runtime,
    survey: Survey,
    cache: Cache | None = None,
    *,
    per_frame: bool | None = None,
    plain: bool = True,
) -> CheckpointingPolicy:
    """All ranks call it, between freeing the encoders and loading the denoisers. `plain`: the method is bundled."""
    gpu, given = runtime.device.type != "cpu", recipe.memory.device_gb
    mode = fixed_mode(recipe.train, recipe.memory, gpu=gpu)
    least = CheckpointingPolicy(MemoryPlan(mode or "full"))
    if mode and not counts_residents(recipe.memory, gpu=gpu):
        return least
    consequence = _ALL_LEAVES if mode else f"Checkpointing is `full`; {_FASTER}"
    if not plain:
        log.info("Memory is not estimated, as %s. %s", OWN_METHOD, consequence)
        return least
    budgets = runtime.comm.each(lambda: (given * GB if given else device_budget(runtime.device), host_budget()))
    budget = Budget(*map(min, zip(*budgets, strict=True)))
    estimate = partial(Estimator, recipe, family, runtime.layout, survey, gpu=gpu, stored=cache, per_frame=per_frame)

    def decide() -> CheckpointingPolicy:
        try:
            return _decide(recipe, family, runtime.layout, survey, estimate, budget, mode, gpu=gpu)
        except NoEstimate as reason:
            log.warning("Memory cannot be estimated, as %s. %s", reason, consequence)
            return least

    return _heeding(runtime.comm.first(decide), earlier_failures(recipe, runtime), recipe, family, survey)


def _heeding(
    planned: CheckpointingPolicy, failures: list[OomRecord], recipe: Recipe, family: Family, survey: Survey
) -> CheckpointingPolicy:
    if not failures:
        return planned
    policy, notes = planned.after(*failures), dict(planned.notes)
    for bucket in survey.samples.buckets:
        shape = Shape.largest(bucket, family, recipe.objective.chunks)
        if policy.of(shape) != planned.of(shape):
            notes[bucket] = f"{policy.of(shape)}, as {planned.of(shape)} ran out of memory"
    return replace(policy, notes=notes)


def _decide(
    recipe: Recipe,
    family: Family,
    layout: Layout,
    survey: Survey,
    estimate: Callable[[], Estimator],
    budget: Budget,
    mode: str | None,
    *,
    gpu: bool,
) -> CheckpointingPolicy:
    moves = counts_residents(recipe.memory, gpu=gpu) or (gpu and recipe.memory.offload_activations)
    if not moves and upper_bound(recipe, family, layout, survey) <= budget.device:
        return CheckpointingPolicy(MemoryPlan("none"))
    estimator = estimate()
    plans = Planner(recipe, layout, estimator, budget, mode, gpu=gpu).plans()
    footprints = {bucket: estimator.footprint(bucket, plan) for bucket, plan in plans.items()}
    needs = {bucket: one.device + (0 if gpu else one.host) for bucket, one in footprints.items()}
    worst = max(needs, key=needs.__getitem__)
    if needs[worst] > budget.device:
        named = recipe.with_overrides({"train.activation_checkpointing": plans[worst].mode})
        log.warning(
            "%s checkpointing, %s needs an estimated %s, and %s can be planned for. If it fails, try: %s.",
            f"With `{mode}`" if mode else "Even with full",
            *(bucket_name(worst), gigabytes(needs[worst]), gigabytes(round(budget.device))),
            "; ".join(remedies(named, family, layout, worst, on_cpu=not gpu)),
        )
    if gpu and (host := max(one.host for one in footprints.values())) > budget.host:
        log.warning(
            "This run needs an estimated %s of RAM, and %s can be planned for. If it is killed, recompute more with "
            "`train.activation_checkpointing`, or lower `data.frames` or `data.resolution`.",
            *(gigabytes(host), gigabytes(round(budget.host))),
        )
    return CheckpointingPolicy(
        min(plans.values(), key=MemoryPlan.speed),
        {estimator.shapes[bucket]: plan for bucket, plan in plans.items()},
        {bucket: f"{plan}, an estimated {gigabytes(needs[bucket])}" for bucket, plan in plans.items()},
    )
