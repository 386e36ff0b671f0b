"""From the recipe's `validation` keys to the exact videos that they ask for."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from finetune.config.data import MAX_PIXELS, DataSettings
from finetune.config.monitoring import PromptSettings, SampleSettings
from finetune.config.objective import ChunkSettings
from finetune.core.batch import Tensors
from finetune.core.geometry import Size
from finetune.data.media.facts import BadMedia, Cut, Location
from finetune.data.media.reading import probe_media, read_cuts
from finetune.errors import UserError
from finetune.families.base import Family, SampleRequest

log = logging.getLogger(__name__)

_WHITE = 255


@dataclass(frozen=True, kw_only=True)
class VideoSpec:
    """One video to generate, with every setting decided."""

    prompt: str
    frames: int
    height: int
    width: int
    steps: int = 20
    guidance: float | None = None
    shift: float | None = None
    negative_prompt: str = ""
    seed: int = 0
    image: str | None = None

    @property
    def size(self) -> Size:
        return self.frames, self.height, self.width

    def request(self, text: Callable[[str], Tensors]) -> SampleRequest:
        """`text` gives a prompt's conditions."""
        return SampleRequest(
            text=text(self.prompt),
            negative=text(self.negative_prompt),
            frames=self.frames,
            height=self.height,
            width=self.width,
            steps=self.steps,
            guidance=self.guidance,
            shift=self.shift,
            seed=self.seed,
            image=None if self.image is None else read_image(self.image, self.height, self.width),
        )


def video_spec(prompt: PromptSettings, common: SampleSettings, size: Size) -> VideoSpec:
    """The prompt's own settings, then the common ones, then `size` and the defaults."""
    values: dict[str, Any] = dict(zip(("frames", "height", "width"), size, strict=True))
    values |= common.model_dump(include=set(SampleSettings.model_fields), exclude_none=True)
    return VideoSpec(**values | prompt.model_dump(exclude_none=True))


def frame_rate(data: DataSettings, family: Family) -> float:
    """The rate that the clips were resampled to, which is the model's own unless the recipe says otherwise."""
    return data.fps or family.geometry.fps


def check_video(spec: VideoSpec, chunks: ChunkSettings | None, family: Family, name: Callable[[str], str]) -> None:
    """Refuse a video that the model cannot make. `name` spells a setting as the user would give it."""
    geometry, subject = family.geometry, f"The video for {spec.prompt[:60]!r}"
    if chunks:
        # A rollout may outlast the model's positions, since each chunk starts them anew.
        geometry = replace(geometry, max_frames=None)
    keys = ", ".join(map(name, ("frames", "height", "width")))
    too_large = spec.height * spec.width > MAX_PIXELS and f"a frame takes at most {MAX_PIXELS:,} pixels"
    if problem := geometry.problem(spec.size) or too_large:
        raise UserError("{} cannot be {} x {} x {}: {}. See {}.".format(subject, *spec.size, problem, keys))
    if geometry.native and not geometry.native.holds(spec.size):
        log.warning(
            "%s is %d x %d x %d and may look broken, since the model's makers support only %s. See %s.",
            *(subject, *spec.size, geometry.native.described, keys),
        )
    if spec.shift is not None and not family.takes_sampling_shift:
        raise UserError(f"{subject} has a shift, but this model's scheduler takes none. Remove {name('shift')}.")
    if chunks and family.process.kind != "flow":
        raise UserError(f"{subject} cannot be made: only flow-matching models can be rolled out chunk by chunk.")
    if spec.image is None and family.task == "i2v":
        raise UserError(f"{subject} needs an image, since the model is image-to-video. Set {name('image')}.")
    if spec.image is not None and family.task != "i2v":
        raise UserError(f"{subject} has an image, but the model is text-to-video. Remove {name('image')}.")
    if spec.image is not None:
        try:
            read_image(spec.image, spec.height, spec.width)
        except UserError as error:
            raise UserError(f"{error} Correct {name('image')}.") from None


def read_image(path: str, height: int, width: int) -> Image.Image:
    """A still, or a clip's first frame, turned, scaled and cropped as a training sample is."""
    location = Location(str(Path(path).expanduser()))
    try:
        ((_, pixels, _),) = read_cuts(location, probe_media(location), [Cut(0, 0, 1, height, width, _WHITE)], [[0]])
    except (OSError, BadMedia) as error:
        raise UserError(f"The image {path} cannot be used: {getattr(error, 'strerror', None) or error}.") from None
    return Image.fromarray(pixels[0])
