"""Which checkpointing mode each pass runs with."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from finetune.config.recipe import Recipe
from finetune.core.batch import Batch
from finetune.core.family import Family
from finetune.data import Cache, Survey
from finetune.data.sample import Bucket
from finetune.parallel.runtime import Runtime


@dataclass(frozen=True)
class Modes:
    usual: str
    chosen: Mapping[Bucket, str] = field(default_factory=dict)

    def __call__(self, batch: Batch) -> str:
        return self.usual

    def describe(self, bucket: Bucket) -> str:
        return f"checkpointing {self.usual}"


def checkpointing_modes(
    recipe: Recipe, family: Family, runtime: Runtime, survey: Survey, cache: Cache | None = None
) -> Modes:
    if (mode := recipe.train.activation_checkpointing) != "auto":
        return Modes(mode)
    return Modes("none" if runtime.device.type == "cpu" else "full")
