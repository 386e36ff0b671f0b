"""The tensors that training changes: weights, the optimizer's state and the moving average."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from finetune.config.training import OptimizerSettings
from finetune.errors import UserError
from finetune.optim.groups import GroupedOptimizer
from finetune.optim.kinds import kind_of
from finetune.optim.lazy_state import LazyState
from finetune.parallel.runtime import Runtime
from finetune.parallel.shards import local, reshard
from finetune.parallel.storage import StoredTensors

log = logging.getLogger(__name__)


class TrainingState:
    """This rank's share of them, under names that no layout changes."""

    def __init__(
        self,
        models: Mapping[str, nn.Module],
        parameters: Mapping[str, nn.Parameter],
        settings: OptimizerSettings,
        ema: float | None,
        runtime: Runtime,
        prefix: str = "",
    ) -> None:
        """`parameters` are named `<denoiser>/<parameter>`. `prefix` goes before every name in a checkpoint."""
        self._models, self._prefix = models, prefix
        self.parameters = dict(parameters)
        self._kind = kind_of(settings)
        self._optimizers: dict[str, GroupedOptimizer] = {}  # by denoiser
        self._lazy: list[LazyState] = []
        build = self._kind.builder(settings)
        if self._kind.lazy:
            # An update trains one expert, so what an optimizer counts or estimates over its parameters is one expert's.
            for denoiser in filter(self.of, models):  # a pipeline stage may train nothing
                self._optimizers[denoiser] = GroupedOptimizer(build, self.of(denoiser), settings)
                self._lazy.append(LazyState(self._optimizers[denoiser], f"{prefix}optimizer", denoiser))
        else:
            self._optimizers = dict.fromkeys(models, GroupedOptimizer(build, self.parameters, settings))
        # For hooks and inspection. Where each expert has its own, this is the first one's.
        self.optimizer: Any = None
        if self._optimizers:
            first = next(iter(self._optimizers.values())).optimizer
            self.optimizer = runtime.accelerator.prepare_optimizer(first, device_placement=False)
        self.torn = False  # an error came in the middle of an optimizer step
        self._decay = ema
        self.ema = {name: value.detach().clone() for name, value in self.parameters.items()} if self._decay else {}

    def of(self, denoiser: str) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.parameters.items() if name.startswith(f"{denoiser}/")}

    def apply(self, denoiser: str, lr: float) -> dict[str, float]:
        """Step with the gradients that are there, which are those of one denoiser. Returns the kind's own figures."""
        if denoiser not in self._optimizers:
            return {}
        grouped = self._optimizers[denoiser]
        self.torn = True
        grouped.step(lr)
        if self._decay:
            for name, parameter in self.of(denoiser).items():
                local(self.ema[name]).lerp_(local(parameter), 1 - self._decay)
        self.torn = False
        return self._kind.figures(grouped.optimizer)

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the models the moving average, if there is one, for the length of the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds."""
        tensors = self._fixed_tensors()
        for state in self._lazy:
            tensors |= state.tensors()
        return tensors

    def restore(self, checkpoint: Path) -> None:
        stored, tensors = StoredTensors(checkpoint), self._fixed_tensors()
        missing = [name for name in tensors if name not in stored]
        if foreign := [name for name in missing if not name.startswith(f"{self._prefix}ema/")]:
            raise UserError(f"{checkpoint} lacks {foreign[0]}, so it is of another model. Use another `output_dir`.")
        stored.read_into({name: tensor for name, tensor in tensors.items() if name in stored})
        for state in self._lazy:
            state.restore(stored)
        if missing:
            log.warning("%s has no moving average, so it starts from the weights there.", checkpoint)
            for name, average in self.ema.items():
                local(average).copy_(local(self.parameters[name]))

    def _fixed_tensors(self) -> dict[str, Tensor]:
        """Those that exist from the start, so that a checkpoint is read straight into them."""
        self._reshard()
        tensors = {f"ema/{name}": value for name, value in self.ema.items()}
        for name, parameter in self.parameters.items():
            tensors[f"weights/{name}"] = parameter.detach()
            if not self._kind.lazy:
                tensors |= {f"{key}/{name}": value for key, value in self.optimizer.state[parameter].items()}
        return {self._prefix + name: tensor for name, tensor in tensors.items()}

    def _swap(self) -> None:
        self._reshard()
        for name, average in self.ema.items():
            weights = local(self.parameters[name])
            held = weights.clone()
            weights.copy_(local(average))
            local(average).copy_(held)

    def _reshard(self) -> None:
        for model in self._models.values():
            reshard(model)
