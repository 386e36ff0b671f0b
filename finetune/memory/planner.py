"""Spending a budget of memory on speed, block by block."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

from finetune.config.memory import MemorySettings
from finetune.config.recipe import Recipe
from finetune.data import Bucket
from finetune.memory.estimate import Estimator
from finetune.models.memory_plan import MemoryPlan
from finetune.parallel.layout import Layout


@dataclass(frozen=True)
class Budget:
    """Bytes for one rank's tensors."""

    device: float
    host: float = inf


def counts_residents(memory: MemorySettings, *, gpu: bool) -> bool:
    """Whether the recipe leaves open how many blocks keep their activations or their weights on the device."""
    return memory.offload_activations == "auto" or _counts_weights(memory, gpu)


def _counts_weights(memory: MemorySettings, gpu: bool) -> bool:
    return gpu and memory.stream_blocks and memory.resident_blocks is None


class Planner:
    """Memory goes first to what saves the most time for each byte:

    1. The results of self-attention, which are a thirtieth of a block's activations and can be half of its work.
    2. Activations that would be offloaded, which take the host's memory too, and then weights that would be streamed.
    3. All other activations.
    """

    def __init__(
        self, recipe: Recipe, layout: Layout, estimator: Estimator, budget: Budget, mode: str | None, *, gpu: bool
    ) -> None:
        """`mode` is that of every block, or None to choose."""
        self._memory, self._estimator, self._budget, self._mode, self._gpu = recipe.memory, estimator, budget, mode, gpu
        self._blocks = estimator.blocks
        # The last blocks are all on the last stage of a pipeline, which would then be the only one to gain.
        self._counts = [self._blocks, 0] if layout.pipeline > 1 else list(range(self._blocks, -1, -1))
        # Recomputing may gather a unit inside a block again, and ranks in unlike buckets must gather alike.
        self._alike = bool(layout.fsdp and recipe.parallel.wrap)

    def plans(self) -> dict[Bucket, MemoryPlan]:
        """Where nothing fits, the plan is the one that needs least of the device."""
        plans = {bucket: self._fastest(bucket) for bucket in sorted(self._estimator.shapes)}
        return dict.fromkeys(plans, min(plans.values(), key=MemoryPlan.speed)) if self._alike else plans

    def _fastest(self, bucket: Bucket) -> MemoryPlan:
        choices = [MemoryPlan(self._mode)] if self._mode else self._upgrades(MemoryPlan("full"), "attention")
        for choice in choices:
            plan = self._with_activations(bucket, choice)
            if self._fits(bucket, plan) and self._host_has_room(bucket, plan):
                break
        if _counts_weights(self._memory, self._gpu):
            plan = self._first(bucket, plan, (replace(plan, resident_weights=count) for count in self._counts))
        if self._mode is None and plan.mode == "attention" and not self._offloads(plan):
            plan = self._first(bucket, plan, self._upgrades(plan, "none"))
        return plan

    def _upgrades(self, plan: MemoryPlan, faster: str) -> Iterator[MemoryPlan]:
        """From all blocks in the `faster` mode to none of them."""
        for count in self._counts:
            yield replace(plan, mode=faster) if count == self._blocks else replace(plan, faster=count)

    def _with_activations(self, bucket: Bucket, plan: MemoryPlan) -> MemoryPlan:
        if self._memory.offload_activations != "auto":
            return plan
        return self._first(bucket, plan, (replace(plan, resident_activations=count) for count in self._counts))

    def _first(self, bucket: Bucket, otherwise: MemoryPlan, plans: Iterator[MemoryPlan]) -> MemoryPlan:
        return next((plan for plan in plans if self._fits(bucket, plan)), otherwise)

    def _fits(self, bucket: Bucket, plan: MemoryPlan) -> bool:
        need = self._estimator.footprint(bucket, plan)
        return need.device + (0 if self._gpu else need.host) <= self._budget.device

    def _host_has_room(self, bucket: Bucket, plan: MemoryPlan) -> bool:
        return not self._offloads(plan) or self._estimator.footprint(bucket, plan).host <= self._budget.host

    def _offloads(self, plan: MemoryPlan) -> bool:
        """From a GPU, where sending all of a block's activations there and back takes longer than recomputing them."""
        return self._gpu and bool(self._memory.offload_activations) and plan.resident_activations < self._blocks
