"""`train.activation_checkpointing: auto`: for each bucket, the fastest mode that fits."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from finetune.config.memory import MemorySettings
from finetune.config.recipe import Recipe
from finetune.config.training import TrainSettings
from finetune.data import Bucket, Cache, Survey
from finetune.families.base import Family
from finetune.memory.budget import GB, device_budget, gigabytes, host_budget
from finetune.memory.estimate import OWN_METHOD, Estimator, NoEstimate, upper_bound
from finetune.memory.out_of_memory import bucket_name, remedies
from finetune.memory.policy import MODES, CheckpointingPolicy, OomRecord, Shape
from finetune.memory.retry import earlier_failures, retries
from finetune.parallel.layout import Layout
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)

_FASTER = "`train.activation_checkpointing: attention` or `none` is faster, if it fits."


@dataclass(frozen=True)
class Budget:
    """Bytes for one rank's tensors."""

    device: float
    host: float = inf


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
    """All ranks call it, between freeing the encoders and loading the denoisers. `plain`: the method is `finetune`."""
    gpu, given = runtime.device.type != "cpu", recipe.memory.device_gb
    if mode := fixed_mode(recipe.train, recipe.memory, gpu=gpu):
        return CheckpointingPolicy(mode)
    if not plain:
        log.info("Checkpointing is `full`, as %s. %s", OWN_METHOD, _FASTER)
        return CheckpointingPolicy("full")
    budgets = runtime.comm.each(lambda: (given * GB if given else device_budget(runtime.device), host_budget()))
    budget = Budget(*map(min, zip(*budgets, strict=True)))
    estimate = partial(Estimator, recipe, family, runtime.layout, survey, gpu=gpu, stored=cache, per_frame=per_frame)

    def decide() -> CheckpointingPolicy:
        try:
            return _decide(recipe, family, runtime.layout, survey, estimate, budget, gpu=gpu)
        except NoEstimate as reason:
            log.warning("Memory cannot be estimated, as %s. Checkpointing is `full`; %s", reason, _FASTER)
            return CheckpointingPolicy("full")

    modes = runtime.comm.first(decide)
    if not retries(recipe.train):
        return modes
    return _heeding(modes, earlier_failures(recipe, runtime), recipe, family, survey)


def fastest_modes(
    recipe: Recipe, layout: Layout, estimator: Estimator, buckets: list[Bucket], budget: Budget, *, gpu: bool
) -> dict[Bucket, str]:
    """`full` is also the answer where nothing fits."""
    offloads = recipe.memory.offload_activations

    def fits(bucket: Bucket, mode: str) -> bool:
        need = estimator.footprint(bucket, mode)
        if not gpu:
            return need.device + need.host <= budget.device
        # Sending all of a block's activations to the host and back takes longer than computing them again.
        return need.device <= budget.device and not (offloads and (mode == "none" or need.host > budget.host))

    modes = {bucket: next((mode for mode in MODES[:-1] if fits(bucket, mode)), "full") for bucket in buckets}
    if layout.fsdp and recipe.parallel.wrap:
        # Recomputing may gather a unit inside a block again, and ranks in unlike buckets must gather alike.
        return dict.fromkeys(buckets, max(modes.values(), key=MODES.index))
    return modes


def _heeding(
    planned: CheckpointingPolicy, failures: list[OomRecord], recipe: Recipe, family: Family, survey: Survey
) -> CheckpointingPolicy:
    modes, notes = planned.after(*failures), dict(planned.notes)
    for bucket in {sample.bucket for sample in survey.samples}:
        shape = Shape.largest(bucket, family.geometry, recipe.objective.chunks)
        if modes.of(shape) != planned.of(shape):
            notes[bucket] = f"{modes.of(shape)}, as {planned.of(shape)} ran out of memory"
    return replace(modes, notes=notes)


def _decide(
    recipe: Recipe,
    family: Family,
    layout: Layout,
    survey: Survey,
    estimate: Callable[[], Estimator],
    budget: Budget,
    *,
    gpu: bool,
) -> CheckpointingPolicy:
    if not (gpu and recipe.memory.offload_activations) and upper_bound(recipe, family, layout, survey) <= budget.device:
        return CheckpointingPolicy("none")
    estimator = estimate()
    modes = fastest_modes(recipe, layout, estimator, sorted(estimator.shapes), budget, gpu=gpu)
    footprints = {bucket: estimator.footprint(bucket, mode) for bucket, mode in modes.items()}
    needs = {bucket: one.device + (0 if gpu else one.host) for bucket, one in footprints.items()}
    worst = max(needs, key=needs.__getitem__)
    if needs[worst] > budget.device:
        recomputing = recipe.with_overrides({"train.activation_checkpointing": "full"})
        log.warning(
            "Even with full checkpointing, %s needs an estimated %s, and %s can be planned for. If it fails, try: %s.",
            *(bucket_name(worst), gigabytes(needs[worst]), gigabytes(round(budget.device))),
            "; ".join(remedies(recomputing, family, layout, worst, on_cpu=not gpu)),
        )
    return CheckpointingPolicy(
        max(modes.values(), key=MODES.index),
        {estimator.shapes[bucket]: mode for bucket, mode in modes.items()},
        {bucket: f"{mode}, an estimated {gigabytes(needs[bucket])}" for bucket, mode in modes.items()},
    )
