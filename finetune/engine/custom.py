"""The user's own loss and noise levels, and the checks on what they return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from finetune.config.objective import ObjectiveSettings
from finetune.core.batch import Batch
from finetune.core.plugins import import_named
from finetune.errors import UserError

LossFunction = Callable[[Tensor, Batch], Tensor | tuple[Tensor, Mapping[str, Any]]]
LevelsFunction = Callable[[int, torch.Generator], Tensor | float]


@dataclass(frozen=True)
class Functions:
    loss: LossFunction | None = None
    noise_levels: LevelsFunction | None = None

    @classmethod
    def gather(cls, settings: ObjectiveSettings, **arguments: Any) -> Self:
        """From `Trainer`'s arguments or from the recipe, but not from both."""
        for name, function in arguments.items():
            if reference := getattr(settings, name):
                if function is not None:
                    raise UserError(f"Both `objective.{name}` and Trainer({name}=...) are set. Remove one.")
                arguments[name] = function = import_named(reference, f"objective.{name}")
            if function is not None and not callable(function):
                raise UserError(f"`{name}` must be a function, not {function!r}.")
        return cls(**arguments)

    def names(self) -> dict[str, str]:
        given = {key: function for key, function in vars(self).items() if function is not None}
        return {key: getattr(function, "__name__", type(function).__name__) for key, function in given.items()}

    def errors(self, prediction: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of each element, and the mean of each named value."""
        if self.loss is None:
            return (prediction - batch.target).square(), {}
        result = self.loss(prediction, batch)
        errors, values = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(errors, Tensor) or errors.shape != prediction.shape or not isinstance(values, Mapping):
            found = f"shape {list(errors.shape)}" if isinstance(errors, Tensor) else f"a {type(errors).__name__}"
            raise UserError(
                f"The custom loss returned {found}. It must return one loss per element, {list(prediction.shape)}, "
                "or that and a dict of named values. Do not reduce it: masks and weights are applied afterwards."
            )
        if prediction.requires_grad and not errors.requires_grad:
            raise UserError("The custom loss does not depend on the prediction. Do not detach it.")
        means = {str(name): torch.as_tensor(value).detach().float().mean() for name, value in values.items()}
        return errors.float(), means

    def levels(self, frames: int, generator: torch.Generator) -> Tensor:
        """One sample's levels, [] or [F]."""
        assert self.noise_levels is not None
        result = self.noise_levels(frames, generator)
        try:
            levels = torch.as_tensor(result, dtype=torch.float32, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"The custom `noise_levels` returned {result!r}. It must return a tensor.") from None
        if levels.shape not in ((), (frames,)):
            raise UserError(
                f"The custom `noise_levels` returned shape {list(levels.shape)} for {frames} latent frames. "
                f"It must return one level, [], or one per frame, [{frames}]."
            )
        if not ((levels >= 0) & (levels <= 1)).all():
            raise UserError(f"The custom `noise_levels` returned {levels.tolist()}. Levels run from 0 to 1.")
        return levels
