"""The parts of a started run."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from finetune.artifacts.identity import Identity
from finetune.artifacts.run_folder import RunFolder
from finetune.config.recipe import Recipe
from finetune.data import Cache
from finetune.engine.prefetch import Prefetcher
from finetune.engine.progress import Progress
from finetune.families.base import Family
from finetune.methods.custom import Functions
from finetune.models.forwards import Forwards
from finetune.optim.state import TrainingState
from finetune.parallel.executor import Executor
from finetune.parallel.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class Run:
    recipe: Recipe  # resolved
    family: Family
    runtime: Runtime
    folder: RunFolder
    identity: Identity
    cache: Cache
    functions: Functions
    models: Mapping[str, nn.Module]  # prepared, by denoiser
    state: TrainingState
    progress: Progress
    passes: Forwards
    executor: Executor
    feed: Prefetcher

    def unwrapped(self) -> dict[str, nn.Module]:
        """The models without DDP's wrapper. They share their parameters with `models`, and may be sharded."""
        return {name: self.runtime.accelerator.unwrap_model(model) for name, model in self.models.items()}
