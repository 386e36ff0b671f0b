"""Which memory plan each forward pass runs with."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from pydantic import BaseModel, NonNegativeInt

from finetune.config.objective import ChunkSettings
from finetune.core.batch import Batch
from finetune.core.geometry import Size
from finetune.data import Bucket
from finetune.families.base import Family
from finetune.models.memory_plan import MODES, MemoryPlan
from finetune.objectives.chunks import chunks_of


class Shape(NamedTuple):
    """Of one forward pass, in latent cells."""

    batch: int
    frames: int
    height: int
    width: int

    @classmethod
    def largest(cls, bucket: Bucket, family: Family, chunks: ChunkSettings | None) -> "Shape":
        frames, height, width = family.geometry.latent_size(bucket.size)
        longest = max(one.stop - one.start for one in chunks_of(frames, chunks))
        return cls(bucket.batch_size if family.takes_batches else 1, longest, height, width)

    @classmethod
    def of(cls, batch: Batch) -> "Shape":
        """Teacher forcing's clean copies follow from the clip's shape, and are not counted."""
        count, _, frames, height, width = batch.noisy.shape
        return cls(count, frames - (batch.causal.clean if batch.causal else 0), height, width)

    @property
    def size(self) -> Size:
        return self.frames, self.height, self.width

    @property
    def cells(self) -> int:
        return self.batch * self.frames * self.height * self.width


class OomRecord(BaseModel, frozen=True):
    """What does not fit passes of this many latent cells, or more."""

    cells: int
    mode: Literal["none", "attention"] | None = None  # this mode, in any block
    resident: NonNegativeInt | None = None  # the activations of more blocks than this, or any blocks' weights

    def limit(self, plan: MemoryPlan) -> MemoryPlan:
        if self.mode and MODES.index(plan.fastest) <= MODES.index(self.mode):
            plan = replace(plan, mode=MODES[MODES.index(self.mode) + 1], faster=0)
        if self.resident is not None:
            plan = replace(plan, resident_activations=min(plan.resident_activations, self.resident), resident_weights=0)
        return plan


@dataclass(frozen=True)
class CheckpointingPolicy:
    """Call it with a batch. It starts out the same on every rank."""

    usual: MemoryPlan  # for a pass that no bucket's choice covers
    chosen: Mapping[Shape, MemoryPlan] = field(default_factory=dict)  # by a bucket's largest pass
    notes: Mapping[Bucket, str] = field(default_factory=dict)
    failures: tuple[OomRecord, ...] = ()

    def __call__(self, batch: Batch) -> MemoryPlan:
        return self.of(Shape.of(batch))

    def of(self, own: Shape) -> MemoryPlan:
        """A short micro-batch or chunk takes the fastest plan that fits a larger one, less what has failed."""
        fitting = (
            plan
            for shape, plan in self.chosen.items()
            if shape.size[1:] == own.size[1:] and shape.batch >= own.batch and shape.frames >= own.frames
        )
        plan = max(fitting, key=MemoryPlan.speed, default=self.usual)
        for failure in self.failures:
            if own.cells >= failure.cells:
                plan = failure.limit(plan)
        return plan

    def after(self, *failures: OomRecord) -> "CheckpointingPolicy":
        return replace(self, failures=(*self.failures, *failures))

    def describe(self, bucket: Bucket) -> str:
        return f"checkpointing {self.notes.get(bucket, self.usual)}"
