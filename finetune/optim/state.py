"""The tensors that training changes: weights, AdamW's moments and the moving average."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from finetune.config.training import OptimizerSettings
from finetune.errors import UserError
from finetune.optim.adamw8bit import AdamW8bit
from finetune.parallel.runtime import Runtime
from finetune.parallel.shards import group_by_mesh, local, reshard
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
        self.optimizer = runtime.accelerator.prepare_optimizer(
            _optimizer(list(self.parameters.values()), settings), device_placement=False
        )
        self.torn = False  # an error came in the middle of an optimizer step
        self._decay = ema
        self.ema = {name: value.detach().clone() for name, value in self.parameters.items()} if self._decay else {}

    def of(self, denoiser: str) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.parameters.items() if name.startswith(f"{denoiser}/")}

    def apply(self, denoiser: str, lr: float) -> None:
        """Step with the gradients that are there, which are those of one denoiser."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.torn = True
        self.optimizer.step()
        if self._decay:
            for name, parameter in self.of(denoiser).items():
                local(self.ema[name]).lerp_(local(parameter), 1 - self._decay)
        self.torn = False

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
        self._reshard()
        tensors = {f"ema/{name}": value for name, value in self.ema.items()}
        for name, parameter in self.parameters.items():
            tensors[f"weights/{name}"] = parameter.detach()
            tensors |= {f"{kind}/{name}": value for kind, value in self.optimizer.state[parameter].items()}
        return {self._prefix + name: tensor for name, tensor in tensors.items()}

    def restore(self, checkpoint: Path) -> None:
        stored, tensors = StoredTensors(checkpoint), self.tensors()
        missing = [name for name in tensors if name not in stored]
        if foreign := [name for name in missing if not name.startswith("ema/")]:
            raise UserError(f"{checkpoint} lacks {foreign[0]}, so it is of another model. Use another `output_dir`.")
        stored.read_into({name: tensor for name, tensor in tensors.items() if name in stored})
        if missing:
            log.warning("%s has no moving average, so it starts from the weights there.", checkpoint)
            for name, average in self.ema.items():
                local(average).copy_(local(self.parameters[name]))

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


def _optimizer(parameters: list[nn.Parameter], settings: OptimizerSettings) -> torch.optim.Optimizer:
    if settings.name == "adamw8bit":
        return AdamW8bit(parameters, settings)
    return _adamw(parameters, settings)


def _adamw(parameters: list[nn.Parameter], settings: OptimizerSettings) -> torch.optim.AdamW:
    fused = all(parameter.device.type in ("cpu", "cuda", "xpu") for parameter in parameters)
    optimizer = torch.optim.AdamW(
        [{"params": group} for group in group_by_mesh(parameters) or [[]]],  # a pipeline stage may train nothing
        lr=settings.lr or 0.0,
        betas=settings.betas,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        fused=fused,
    )
    # Made here, since a checkpoint loads only into state that exists, and torch makes it only by taking a step.
    for parameter in parameters:
        optimizer.state[parameter] = {
            "step": torch.zeros((), dtype=torch.float32, device=parameter.device if fused else "cpu"),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer
