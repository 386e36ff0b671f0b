"""The parts of a started run."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from finetune.artifacts.identity import Identity
from finetune.artifacts.run_folder import RunFolder
from finetune.config.recipe import Recipe
from finetune.data import Cache
from finetune.engine.executors import Executor
from finetune.engine.prefetch import Prefetcher
from finetune.engine.progress import Progress
from finetune.engine.roles import Roles
from finetune.families.base import Family
from finetune.methods.method import Method
from finetune.models.forwards import Forwards
from finetune.models.prepare import with_other_experts
from finetune.optim.state import TrainingState
from finetune.parallel.runtime import Runtime
from finetune.weights.lora import Adapters


@dataclass(frozen=True, kw_only=True)
class Run:
    recipe: Recipe  # resolved
    family: Family
    method: Method
    runtime: Runtime
    folder: RunFolder
    identity: Identity
    cache: Cache
    roles: Roles
    sample_helpers: Mapping[str, Adapters]  # by denoiser
    progress: Progress
    forwards: Forwards
    executor: Executor
    prefetcher: Prefetcher

    @property
    def state(self) -> TrainingState:
        """Of the first role, which is the one that is validated and exported."""
        return self.roles.states[self.roles.first]

    @property
    def models(self) -> dict[str, nn.Module]:
        """The first role's prepared denoisers."""
        return self.roles.modules(self.roles.first)

    def unwrapped(self) -> dict[str, nn.Module]:
        """The models without DDP's wrapper. They share their parameters with `models`, and may be sharded."""
        return {name: self.runtime.accelerator.unwrap_model(model) for name, model in self.models.items()}

    def for_pipeline(self) -> dict[str, nn.Module]:
        """The denoisers to build a stock pipeline around."""
        precision, memory = self.recipe.train.precision, self.recipe.memory
        self.forwards.residents.release()
        return with_other_experts(self.unwrapped(), self.family, precision, memory, self.runtime.device)
