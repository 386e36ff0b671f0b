"""What `generate` takes and returns in Python."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from finetune.artifacts.video import write_video
from finetune.config.keys import explain
from finetune.config.monitoring import PromptSettings
from finetune.config.recipe import Recipe
from finetune.core.geometry import Size
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.sampling.specs import VideoSpec, check_video, video_spec

_MAY_BE_ARRAYS = ("inputs", "extras")


@dataclass(frozen=True)
class Video:
    frames: np.ndarray  # uint8 [F,H,W,3]
    fps: float
    audio: None = None  # no family makes sound

    def save(self, path: str | Path) -> Path:
        """Write it as an MP4 file."""
        file = Path(path).expanduser()
        if file.suffix.lower() != ".mp4":
            raise UserError(f"A video is saved as MP4, so {file} must end in .mp4. For other formats, use `frames`.")
        write_video(file, self.frames, self.fps)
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
