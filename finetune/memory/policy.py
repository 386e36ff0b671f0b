"""Which activation checkpointing mode each forward pass runs with."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from pydantic import BaseModel

from finetune.config.objective import ChunkSettings
from finetune.core.batch import Batch
from finetune.core.geometry import Geometry, Size
from finetune.data import Bucket
from finetune.objectives.chunks import chunks_of

MODES = ("none", "attention", "full")  # from the fastest


class Shape(NamedTuple):
    """Of one forward pass, in latent cells."""

    batch: int
    frames: int
    height: int
    width: int

    @classmethod
    def largest(cls, bucket: Bucket, geometry: Geometry, chunks: ChunkSettings | None) -> "Shape":
        frames, height, width = geometry.latent_size(bucket.size)
        return cls(bucket.batch_size, max(one.stop - one.start for one in chunks_of(frames, chunks)), height, width)

    @classmethod
    def of(cls, batch: Batch) -> "Shape":
        return cls(len(batch.noisy), *batch.noisy.shape[2:])

    @property
    def size(self) -> Size:
        return self.frames, self.height, self.width

    @property
    def cells(self) -> int:
        return self.batch * self.frames * self.height * self.width


class OomRecord(BaseModel, frozen=True):
    """`mode` does not fit passes of this many latent cells, or more."""

    mode: Literal["none", "attention"]
    cells: int


@dataclass(frozen=True)
class CheckpointingPolicy:
    """Call it with a batch. It starts out the same on every rank."""

    usual: str  # for a pass that no bucket's choice covers
    chosen: Mapping[Shape, str] = field(default_factory=dict)  # by a bucket's largest pass
    notes: Mapping[Bucket, str] = field(default_factory=dict)
    failures: tuple[OomRecord, ...] = ()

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
        following = (MODES[MODES.index(one.mode) + 1] for one in self.failures if own.cells >= one.cells)
        return max([planned, *following], key=MODES.index)

    def after(self, *failures: OomRecord) -> "CheckpointingPolicy":
        return replace(self, failures=(*self.failures, *failures))

    def describe(self, bucket: Bucket) -> str:
        return f"checkpointing {self.notes.get(bucket, self.usual)}"
