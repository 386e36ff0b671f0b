"""From the recipe's `validation` keys to the exact videos that they ask for."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from finetune.config.data import GREY_LEVELS, MAX_PIXELS, DataSettings
from finetune.config.monitoring import PromptSettings, SampleSettings
from finetune.config.objective import ObjectiveSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Tensors
from finetune.core.geometry import Size
from finetune.core.pictures import Text, illustrated
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.families.requests import SampleRequest
from finetune.sampling.given import Given, read_ending, read_extra, read_input, read_reference, read_still

log = logging.getLogger(__name__)

Name = Callable[[str], str]  # spells a setting as the user would give it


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
    last_image: str | None = None
    keyframes: Mapping[int, str] = field(default_factory=dict)
    extend: str | None = None
    inputs: Mapping[str, Given] = field(default_factory=dict)
    extras: Mapping[str, Given] = field(default_factory=dict)

    @property
    def size(self) -> Size:
        return self.frames, self.height, self.width

    @property
    def given(self) -> tuple[Any, ...]:
        """Equal for two videos that are made by the same sampler in the same passes."""
        return self.last_image is None, *self.keyframes, self.extend, *sorted(self.inputs), *sorted(self.extras)

    def texts(self, family: Family, recipe: Recipe) -> list[Text]:
        """Those whose conditions `request` asks for."""
        pictures = family.given_pictures(self._read(family, recipe, str)) if any(family.text_pictures) else []
        return [illustrated(self.prompt, pictures), self.negative_prompt]

    def request(
        self, text: Callable[[Text], Tensors], family: Family, recipe: Recipe, name: Name = str
    ) -> SampleRequest:
        """Read all that the video is given. `text` gives a prompt's conditions."""
        request = self._read(family, recipe, name)
        prompt = illustrated(self.prompt, family.given_pictures(request))
        return replace(request, text=text(prompt), negative=text(self.negative_prompt))

    def _read(self, family: Family, recipe: Recipe, name: Name) -> SampleRequest:
        known: dict[int, np.ndarray] = {}
        stills, inputs, extras = {}, {}, {}
        fps, data = frame_rate(recipe.data, family), recipe.data
        for key in ("image", "last_image"):
            if path := getattr(self, key):
                with _correct(name(key)):
                    stills[key] = Image.fromarray(read_still(path, self.height, self.width)[0])
        with _correct(name("keyframes")):
            known |= {at: read_still(path, self.height, self.width) for at, path in sorted(self.keyframes.items())}
        if self.extend:
            with _correct(name("extend")):
                size = (_leading_frames(self, recipe.objective, family), self.height, self.width)
                known[0] = read_ending(self.extend, size, fps, family.geometry)
            if family.task == "i2v":
                stills["image"] = Image.fromarray(known[0][0])
        for key, given in self.inputs.items():
            stream, background = family.streams[key], GREY_LEVELS[data.background]
            with _correct(name("inputs")):
                if stream.letterbox:
                    inputs[key] = read_reference(key, given, self.height, self.width)
                else:
                    inputs[key] = read_input(
                        key, given, self.size, fps, family.geometry, aligned=stream.aligned, background=background
                    )
        for key, given in self.extras.items():
            with _correct(name("extras")):
                extras[key] = read_extra(key, given, self.frames, per_frame=data.extras[key] == "per_frame")
        return SampleRequest(
            text={},
            negative={},
            frames=self.frames,
            height=self.height,
            width=self.width,
            steps=self.steps,
            guidance=self.guidance,
            shift=self.shift,
            seed=self.seed,
            image=stills.get("image"),
            last_image=stills.get("last_image"),
            known={at: torch.from_numpy(pixels) for at, pixels in known.items()},
            inputs={key: torch.from_numpy(pixels) for key, pixels in inputs.items()},
            extras={key: torch.from_numpy(values) for key, values in extras.items()},
        )


def pictures_of(request: SampleRequest) -> dict[str, np.ndarray]:
    """All that a video was given to see, as uint8 [F,H,W,3] under a label."""
    pictures = {name: pixels.numpy() for name, pixels in request.inputs.items()}
    if request.image is not None and 0 not in request.known:
        pictures["first frame"] = np.array(request.image)[None]
    for at, pixels in sorted(request.known.items()):
        pictures["leading frames" if len(pixels) > 1 else f"frame {at}"] = pixels.numpy()
    if request.last_image is not None:
        pictures["last frame"] = np.array(request.last_image)[None]
    return pictures


def video_spec(prompt: PromptSettings, common: SampleSettings, size: Size) -> VideoSpec:
    """The prompt's own settings, then the common ones, then `size` and the defaults."""
    values: dict[str, Any] = dict(zip(("frames", "height", "width"), size, strict=True))
    values |= common.model_dump(include=set(SampleSettings.model_fields), exclude_none=True)
    if prompt.extend or prompt.image:  # one opening takes the place of the other
        values |= {"image": None, "extend": None}
    return VideoSpec(**values | prompt.model_dump(exclude_none=True))


def frame_rate(data: DataSettings, family: Family) -> float:
    """The rate that the clips were resampled to, which is the model's own unless the recipe says otherwise."""
    return data.fps or family.geometry.fps


def needs_rollout(request: SampleRequest, objective: ObjectiveSettings, family: Family) -> bool:
    """Whether the video is beyond the stock pipeline."""
    further_frames = request.known or (request.last_image is not None and not family.takes_last_image)
    further_frames = further_frames and not family.appends_keyframes
    further_inputs = request.inputs.keys() - family.pipeline_inputs.keys()
    # A student's stock pipeline draws its fresh noise from the global generator, and not from the video's seed.
    own_sampler = objective.chunks or objective.causal or objective.student_steps
    return bool(own_sampler or further_frames or further_inputs or request.extras)


def check_video(spec: VideoSpec, recipe: Recipe, family: Family, name: Name) -> None:
    """Refuse a video that the model cannot make, or whose files cannot be read."""
    subject = f"The video for {spec.prompt[:60]!r}"
    _check_size(spec, recipe.objective, family, subject, name)
    _check_frames(spec, family, subject, name)
    if spec.negative_prompt and not family.takes_guidance:
        raise UserError(
            f"{subject} has a negative prompt, which {family.name} cannot take. Remove {name('negative_prompt')}."
        )
    _check_inputs(spec, recipe.data, family, subject, name)
    request = spec.request(lambda _: {}, family, recipe, name)
    _check_overlap(request, family, subject, name)
    check_sampler(request, recipe, family, subject, name)


def check_sampler(request: SampleRequest, recipe: Recipe, family: Family, subject: str, name: Name) -> None:
    """Refuse a video that neither the stock pipeline nor a rollout can make."""
    if request.shift is not None and not family.takes_sampling_shift:
        raise UserError(f"{subject} has a shift, but this model's scheduler takes none. Remove {name('shift')}.")
    if request.steps < family.min_steps:
        raise UserError(f"{subject} needs at least {family.min_steps} steps with this model. Raise {name('steps')}.")
    if request.guidance not in (None, 1) and not family.takes_guidance:
        raise UserError(f"{subject} has a guidance scale, but {family.name}'s is built in. Remove {name('guidance')}.")
    if needs_rollout(request, recipe.objective, family):
        refusal = f"{subject} cannot be made: the stock pipeline cannot run it, and a rollout needs"
        if family.process.kind != "flow":
            raise UserError(f"{refusal} a flow-matching model. Only flow-matching models can be rolled out.")
        if type(family).decode is Family.decode:
            raise UserError(f"{refusal} a `decode` method, which {family.name} lacks.")
        if any(stream.scored for stream in family.streams.values()):
            raise UserError(f"{refusal} a family that predicts the video alone, which {family.name} does not.")
        if family.audio:
            log.warning("%s will have no sound: the stock pipeline cannot run it, and a rollout makes none.", subject)


def _check_size(spec: VideoSpec, objective: ObjectiveSettings, family: Family, subject: str, name: Name) -> None:
    geometry = family.geometry
    if objective.chunks or objective.causal:
        # A rollout may outlast the model's positions: each chunk starts them anew, and a causal model computes its own.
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


def _check_frames(spec: VideoSpec, family: Family, subject: str, name: Name) -> None:
    anywhere = family.takes_frames_anywhere
    for key, possible, what in (
        ("last_image", anywhere or family.takes_last_image, "a last frame"),
        ("keyframes", anywhere, "keyframes"),
        ("extend", anywhere, "leading frames"),
    ):
        if getattr(spec, key) and not possible:
            raise UserError(f"{subject} has {what}, which this {family.name} model cannot take. Remove {name(key)}.")
    if spec.image and spec.extend:
        raise UserError(f"{subject} can open in one way only. Remove {name('image')} or {name('extend')}.")
    if not (spec.image or spec.extend) and family.task == "i2v":
        raise UserError(f"{subject} needs an image, since the model is image-to-video. Set {name('image')}.")
    if spec.image and family.task != "i2v":
        other = f", or give it as frame 0 of {name('keyframes')}" if anywhere else ""
        raise UserError(f"{subject} has an image, but the model is text-to-video. Remove {name('image')}{other}.")
    if family.needs_last_image and not spec.last_image:
        raise UserError(f"{subject} needs a last frame, as this model always does. Set {name('last_image')}.")
    if late := [at for at in spec.keyframes if at >= spec.frames]:
        raise UserError(f"{subject} has frames 0 to {spec.frames - 1}, and no {late[0]}. Correct {name('keyframes')}.")
    if 0 in spec.keyframes and (spec.image or spec.extend):
        raise UserError(f"{subject} is given its first frame twice. Take frame 0 out of {name('keyframes')}.")


def _check_inputs(spec: VideoSpec, data: DataSettings, family: Family, subject: str, name: Name) -> None:
    inputs = (data.inputs.keys() & family.streams.keys()) | family.pipeline_inputs.keys()
    for key, declared in (("inputs", inputs), ("extras", data.extras.keys())):
        if unknown := sorted(getattr(spec, key).keys() - declared):
            raise UserError(
                f"{subject} is given `{unknown[0]}`, but the {key} that this model takes are: "
                f"{', '.join(sorted(declared)) or 'none'}. Correct {name(key)}."
            )
    for key, stream in family.streams.items():
        if key not in spec.inputs and not (stream.optional or stream.scored):
            raise UserError(f"{subject} needs the input `{key}`, which {family.name} reads. Set {name('inputs')}.")
    family.check_inputs(spec.inputs)
    missing = sorted(data.extras.keys() - spec.extras.keys())
    if missing and family.settings.family != "auto":
        log.warning("%s is made without `%s`, which training had. See %s.", subject, missing[0], name("extras"))


def _check_overlap(request: SampleRequest, family: Family, subject: str, name: Name) -> None:
    """The VAE joins several frames into one latent frame, which can be given only once."""
    geometry = family.geometry
    runs = [(at, at + len(pixels) - 1) for at, pixels in request.known.items()]
    if request.image is not None and 0 not in request.known:
        runs.append((0, 0))
    if request.last_image is not None:
        runs.append((request.frames - 1, request.frames - 1))
    taken = [at for first, last in runs for at in range(geometry.latent_frame(first), geometry.latent_frame(last) + 1)]
    if len(set(taken)) < len(taken):
        raise UserError(
            f"{subject} is given two frames that share a latent frame, which holds {geometry.time} frames. Move "
            f"{name('keyframes')} further apart, or raise {name('frames')}."
        )
    if request.known and len(taken) == geometry.latent_frame(request.frames - 1) + 1:
        raise UserError(f"{subject} is given all of its frames, so nothing is left to make. Raise {name('frames')}.")


def _leading_frames(spec: VideoSpec, objective: ObjectiveSettings, family: Family) -> int:
    """The most pixel frames that a continuation opens with: as many as training gave, and never the whole video."""
    trained = max(1, objective.chunks.context) if objective.chunks else objective.max_leading_frames
    latent_frames = min(trained, max(1, family.geometry.latent_frame(spec.frames - 1)))
    return (latent_frames - 1) * family.geometry.time + 1


@contextmanager
def _correct(setting: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{error} Correct {setting}.") from None
