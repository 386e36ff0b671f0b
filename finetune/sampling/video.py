"""What `generate` takes and returns in Python."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import ValidationError

from finetune.artifacts.video import write_video
from finetune.config.keys import explain
from finetune.config.monitoring import PromptSettings
from finetune.config.recipe import Recipe
from finetune.core.geometry import Size
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.families.requests import Generated
from finetune.sampling.specs import VideoSpec, check_video, video_spec

_MAY_BE_ARRAYS = ("inputs", "extras")


@dataclass(frozen=True)
class Video:
    frames: np.ndarray  # uint8 [F,H,W,3]
    fps: float
    audio: np.ndarray | None = None  # fp32 [channels,samples] in [-1, 1], where the model makes sound
    sample_rate: int | None = None

    @classmethod
    def of(cls, made: Generated, fps: float) -> Self:
        return cls(made.frames.numpy(), fps, None if made.audio is None else made.audio.numpy(), made.sample_rate)

    def save(self, path: str | Path) -> Path:
        """Write it as an MP4 file, with its sound."""
        file = Path(path).expanduser()
        if file.suffix.lower() != ".mp4":
            raise UserError(f"A video is saved as MP4, so {file} must end in .mp4. For other formats, use `frames`.")
        write_video(file, self.frames, self.fps, audio=self.audio, sample_rate=self.sample_rate)
        return file


def asked_spec(arguments: Mapping[str, Any], recipe: Recipe, family: Family, size: Size) -> VideoSpec:
    """From the arguments of a call, then the recipe's `validation`, and then `size`. What cannot be made is refused."""
    known = PromptSettings.model_fields
    if unknown := sorted(arguments.keys() - known.keys()):
        raise UserError(f"`generate` has no argument `{unknown[0]}`. It takes: {', '.join(known)}.")
    try:
        prompt = PromptSettings.model_validate({key: arguments[key] for key in arguments.keys() - set(_MAY_BE_ARRAYS)})
    except ValidationError as error:
        raise UserError(f"`generate` cannot use its arguments:\n{explain(error, PromptSettings)}") from None
    given = {key: arguments[key] for key in _MAY_BE_ARRAYS if arguments.get(key) is not None}
    spec = replace(video_spec(prompt, recipe.validation, size), **given)
    check_video(spec, recipe, family, "`{}`".format)
    return spec
