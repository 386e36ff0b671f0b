"""Which checkpointing mode each pass runs with."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

from finetune.config.recipe import Recipe
from finetune.core.batch import Batch
from finetune.data import Bucket, Cache, Survey
from finetune.families.base import Family
from finetune.memory.budget import GB, device_budget, gigabytes, host_budget
from finetune.memory.estimate import Estimator, NoEstimate, Shape, upper_bound
from finetune.memory.out_of_memory import bucket_name, remedies
from finetune.memory.retry import OomRecord, earlier_shortfalls, retreats
from finetune.parallel.layout import Layout
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)

MODES = ("none", "attention", "full")  # from the fastest


@dataclass(frozen=True)
class CheckpointingPolicy:
    """Call it with a batch. It starts out the same on every rank."""

    usual: str  # for a pass that no bucket's choice covers
    chosen: Mapping[Shape, str] = field(default_factory=dict)  # by a bucket's largest pass
    notes: Mapping[Bucket, str] = field(default_factory=dict)
    shortfalls: tuple[OomRecord, ...] = ()

    def __call__(self, batch: Batch) -> str:
        return self.of(Shape.of(batch))

    def of(self, own: Shape) -> str:
        """A short micro-batch or chunk takes the fastest mode that fits a larger one, unless that has failed."""
        fitting = (
            mode
            for shape, mode in self.chosen.items()
            if shape.size[1:] == own.size[1:] and shape.batch >= own.batch and shape.frames >= own.frames
        )
        planned = min(fitting, key=MODES.index, default=self.usual)
        following = (MODES[MODES.index(one.mode) + 1] for one in self.shortfalls if own.cells >= one.cells)
        return max([planned, *following], key=MODES.index)

    def after(self, *shortfalls: OomRecord) -> "CheckpointingPolicy":
        return replace(self, shortfalls=(*self.shortfalls, *shortfalls))

    def describe(self, bucket: Bucket) -> str:
        return f"checkpointing {self.notes.get(bucket, self.usual)}"


@dataclass(frozen=True)
class Budget:
    """Bytes for one rank's tensors."""

    device: float
    host: float = inf


def checkpointing_modes(
    recipe: Recipe,
    family: Family,
    runtime: Runtime,
    survey: Survey,
    cache: Cache | None = None,
    *,
    per_frame: bool | None = None,
) -> CheckpointingPolicy:
    """All ranks call it, when the encoders are gone and before the denoisers load."""
    if (mode := recipe.train.activation_checkpointing) != "auto":
        return CheckpointingPolicy(mode)
    given = recipe.memory.device_gb
    if recipe.train.deterministic and not given:
        # Free memory differs between starts, and each mode compiles to code that rounds in its own way.
        return CheckpointingPolicy("none" if runtime.device.type == "cpu" else "full")
    budgets = runtime.comm.each(lambda: (given * GB if given else device_budget(runtime.device), host_budget()))
    budget = Budget(*map(min, zip(*budgets, strict=True)))
    gpu = runtime.device.type != "cpu"
    estimate = partial(Estimator, recipe, family, runtime.layout, survey, gpu=gpu, stored=cache, per_frame=per_frame)

    def decide() -> CheckpointingPolicy:
        try:
            return _decide(recipe, family, runtime.layout, survey, estimate, budget, gpu=gpu)
        except NoEstimate as reason:
            log.warning(
                "Memory cannot be estimated, as %s. Checkpointing is `full`; `train.activation_checkpointing: "
                "attention` or `none` is faster, if it fits.",
                reason,
            )
            return CheckpointingPolicy("full")

    modes = runtime.comm.first(decide)
    return _heeding(modes, earlier_shortfalls(recipe, runtime), recipe, family, survey) if retreats(recipe) else modes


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
    planned: CheckpointingPolicy, shortfalls: list[OomRecord], recipe: Recipe, family: Family, survey: Survey
) -> CheckpointingPolicy:
    modes, notes = planned.after(*shortfalls), dict(planned.notes)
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
    if needs[worst := max(needs, key=needs.__getitem__)] > budget.device:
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
