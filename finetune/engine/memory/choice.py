"""Which checkpointing mode each pass runs with."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf

from finetune.config.recipe import Recipe
from finetune.core.batch import Batch
from finetune.core.family import Family
from finetune.data import Bucket, Cache, Survey
from finetune.engine.memory.budget import GB, device_budget, gigabytes, host_budget
from finetune.engine.memory.estimate import Estimator, NoEstimate, Shape, upper_bound
from finetune.engine.memory.exhaustion import bucket_name, remedies
from finetune.parallel.layout import Layout
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)

MODES = ("none", "attention", "full")  # from the fastest


@dataclass(frozen=True)
class Modes:
    """Call it with a batch. It is the same on every rank."""

    usual: str  # for a pass that no bucket's choice covers
    chosen: Mapping[Shape, str] = field(default_factory=dict)  # by a bucket's largest pass
    notes: Mapping[Bucket, str] = field(default_factory=dict)

    def __call__(self, batch: Batch) -> str:
        """A short micro-batch or window takes the fastest mode that fits a larger one."""
        count, _, frames, height, width = batch.noisy.shape
        fitting = (
            mode
            for shape, mode in self.chosen.items()
            if (shape.height, shape.width) == (height, width) and shape.batch >= count and shape.frames >= frames
        )
        return min(fitting, key=MODES.index, default=self.usual)

    def describe(self, bucket: Bucket) -> str:
        return f"checkpointing {self.notes.get(bucket, self.usual)}"


@dataclass(frozen=True)
class Budget:
    """Bytes for one rank's tensors."""

    device: float
    host: float = inf


def checkpointing_modes(
    recipe: Recipe, family: Family, runtime: Runtime, survey: Survey, cache: Cache | None = None
) -> Modes:
    """All ranks call it, when the encoders are gone and before the denoisers load."""
    if (mode := recipe.train.activation_checkpointing) != "auto":
        return Modes(mode)
    given = recipe.memory.device_gb
    if recipe.train.deterministic and not given:
        # Free memory differs between starts, and each mode compiles to code that rounds in its own way.
        return Modes("none" if runtime.device.type == "cpu" else "full")
    budgets = runtime.team.each(lambda: (given * GB if given else device_budget(runtime.device), host_budget()))
    budget = Budget(*map(min, zip(*budgets, strict=True)))

    def decide() -> Modes:
        try:
            return _decide(recipe, family, runtime.layout, survey, cache, budget, gpu=runtime.device.type != "cpu")
        except NoEstimate as reason:
            log.warning(
                "Memory cannot be estimated, as %s. Checkpointing is `full`; `train.activation_checkpointing: "
                "attention` or `none` is faster, if it fits.",
                reason,
            )
            return Modes("full")

    return runtime.team.first(decide)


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


def _decide(
    recipe: Recipe, family: Family, layout: Layout, survey: Survey, cache: Cache | None, budget: Budget, *, gpu: bool
) -> Modes:
    if not (gpu and recipe.memory.offload_activations) and upper_bound(recipe, family, layout, survey) <= budget.device:
        return Modes("none")
    estimator = Estimator(recipe, family, layout, survey, gpu=gpu, stored=cache)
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
    return Modes(
        max(modes.values(), key=MODES.index),
        {estimator.shapes[bucket]: mode for bucket, mode in modes.items()},
        {bucket: f"{mode}, an estimated {gigabytes(needs[bucket])}" for bucket, mode in modes.items()},
    )
