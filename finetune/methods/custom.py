"""The user's own loss and noise levels, and the checks on what they return."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from finetune.config.objective import FURTHER_FRAMES, ObjectiveSettings
from finetune.core.batch import Batch
from finetune.core.plugins import check_takes, import_named
from finetune.core.seeding import generator
from finetune.data import Bucket
from finetune.errors import UserError
from finetune.families.base import Denoiser, Family

log = logging.getLogger(__name__)

LossFunction = Callable[[Tensor, Batch], Tensor | tuple[Tensor, Mapping[str, Any]]]
LevelsFunction = Callable[[int, torch.Generator], Tensor | float]

# A function that suits an expert at the start has a hundred times the tries later, so chance never ends a run.
_TRIES_AT_START, _TRIES = 1000, 100_000
_PROBES = 8
_ARGUMENTS = {"loss": ("prediction", "batch"), "noise_levels": ("latent_frames", "generator")}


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
            if function is not None:
                check_takes(function, _ARGUMENTS[name], f"The custom `{name}`")
        if settings.level_range and arguments.get("noise_levels"):
            raise UserError("A custom `noise_levels` draws the final levels, so remove `objective.level_range`.")
        return cls(**arguments)

    def names(self) -> dict[str, str]:
        given = {key: function for key, function in vars(self).items() if function is not None}
        return {key: getattr(function, "__name__", type(function).__name__) for key, function in given.items()}

    def probe_levels(self, family: Family, frames: int) -> bool:
        """Try `noise_levels` before any weights load. Returns whether it gives a level per frame."""
        once, again = ([self._levels(frames, generator("probe", n)) for n in range(_PROBES)] for _ in range(2))
        if not all(map(torch.equal, once, again)):
            log.warning(
                "The custom `noise_levels` gives unlike levels for the same generator, so this run will differ on "
                "another layout and after a resume. Pass `generator=` to each of its draws."
            )
        per_frame = any(levels.numel() > 1 for levels in once)
        if per_frame and not family.takes_frame_levels:
            raise UserError(f"This {family.name} model cannot take a level per frame. Return one from `noise_levels`.")
        for denoiser in family.denoisers:
            self.levels_for(denoiser, frames, generator("probe"), _TRIES_AT_START)
        return per_frame

    def levels_for(self, denoiser: Denoiser, frames: int, source: torch.Generator, tries: int = _TRIES) -> Tensor:
        """One sample's levels, [] or [F], drawn again until they are the denoiser's to serve."""
        low, high = denoiser.levels
        for _ in range(tries):
            levels = self._levels(frames, source)
            # As in the stock pipeline, the boundary itself belongs to the expert above it.
            if low <= levels.max() and (levels.max() < high or high == 1):
                return levels
        raise UserError(
            f"`{denoiser.name}` serves levels from {low:g} to {high:g}, and the custom `noise_levels` gave none "
            f"in {tries} tries. Widen it, or train only the other expert with `model.experts`."
        )

    def _levels(self, frames: int, source: torch.Generator) -> Tensor:
        assert self.noise_levels is not None
        result = self.noise_levels(frames, source)
        try:
            levels = torch.as_tensor(result, dtype=torch.float32, device="cpu").detach()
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


def custom_errors(loss: LossFunction, prediction: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Any]]:
    """The loss of each element, and any named values."""
    result = loss(prediction, batch)
    errors, values = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(errors, Tensor) or errors.shape != prediction.shape:
        found = f"shape {list(errors.shape)}" if isinstance(errors, Tensor) else f"a {type(errors).__name__}"
        raise UserError(
            f"The custom loss returned {found}. It must return one loss per element, {list(prediction.shape)}, "
            "or that and a dict of named values. Do not reduce it: masks and weights are applied afterwards."
        )
    if prediction.requires_grad and not errors.requires_grad:
        raise UserError("The custom loss does not depend on the prediction. Do not detach it.")
    if not isinstance(values, Mapping):
        raise UserError(
            f"The custom loss returned a {type(values).__name__} as its second result. Name it: {{'name': value}}."
        )
    return errors.float(), dict(values)


def levels_per_frame(
    settings: ObjectiveSettings, family: Family, functions: Functions, buckets: Iterable[Bucket]
) -> bool:
    """Whether noise levels can differ inside a sample of this run."""
    longest = max(family.geometry.latent_size(bucket.size)[0] for bucket in buckets)
    if functions.noise_levels and functions.probe_levels(family, longest):
        return True
    return settings_vary_by_frame(settings, family)


def settings_vary_by_frame(settings: ObjectiveSettings, family: Family) -> bool:
    further = ("leading_frames",) if family.appends_keyframes else FURTHER_FRAMES
    in_place = family.takes_frames_anywhere and any(getattr(settings, name) for name in further)
    return bool(settings.frames_per_timestep or settings.chunks or settings.causal or settings.first_frame or in_place)
