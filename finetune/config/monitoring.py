"""Recipe keys that say how a run is watched: `validation` and `logging`. None of them changes what is trained."""

from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, field_validator, model_validator

from finetune.config.data import MAX_SIDE
from finetune.config.objective import MAX_SHIFT, MIN_SHIFT
from finetune.config.section import MAX_COUNT, MAX_NUMBER, PathText, Section, key

LOSS, PSNR = "loss", "psnr"  # the scores that need no function of the user's
STREAM_LOSSES = {"loss_video": "video", "loss_audio": "audio"}  # likewise: the parts of the loss in a run with sound
MAX_SEED = 2**63 - 1
_MAX_FRAMES = 10_000  # of a sample video, which is decoded and held whole


def _free(default: Any, description: str, **limits: Any) -> Any:
    return key(default, description, on_resume="free", **limits)


class SampleSettings(Section):
    """The keys that `validation` sets for all prompts, and a prompt may set for itself."""

    steps: int | None = _free(
        None,
        "The number of denoising (inference) steps of a sample video.",
        unset="`20`; `30` for LTX-2",
        ge=1,
        le=1000,
    )
    frames: int | None = _free(
        None,
        "The length of a sample video, in frames.",
        unset="the first of `data.buckets`, or else the commonest size in training",
        ge=1,
        le=_MAX_FRAMES,
    )
    height: int | None = _free(
        None,
        "The height of a sample video, in pixels.",
        unset="the first of `data.buckets`, or else the commonest size in training",
        ge=1,
        le=MAX_SIDE,
    )
    width: int | None = _free(
        None,
        "The width of a sample video, in pixels.",
        unset="the first of `data.buckets`, or else the commonest size in training",
        ge=1,
        le=MAX_SIDE,
    )
    guidance: float | None = _free(
        None, "The classifier-free guidance (CFG) scale.", unset="that of the model's diffusers pipeline", ge=0, le=1000
    )
    shift: float | None = _free(
        None,
        "The sampler's timestep shift (flow shift). Training's is `objective.shift`.",
        unset="what the model's makers recommend, or else its scheduler's",
        ge=MIN_SHIFT,
        le=MAX_SHIFT,
    )
    negative_prompt: str | None = _free(
        None,
        "The negative prompt, which CFG steers away from.",
        unset="what the model's makers recommend, or else empty",
    )
    seed: int | None = _free(
        None, "The seed of a sample video's noise. It is the same at every validation.", unset="`0`", ge=0, le=MAX_SEED
    )
    image: PathText | None = _free(
        None,
        "The first frame, which image-to-video needs: a still, or a clip whose first frame is taken.",
        unset="none",
    )
    last_image: PathText | None = _free(None, "The last frame, on which the video ends: a still.", unset="none")
    keyframes: dict[NonNegativeInt, PathText] | None = _free(
        None, "Stills that the video passes through, by the number of their frame, such as {24: a.png}.", unset="none"
    )
    extend: PathText | None = _free(
        None, "Video extension: a clip whose last frames open the video, which then continues it.", unset="none"
    )
    inputs: dict[str, PathText] | None = _free(
        None, "A file for each of `data.inputs`, such as {control: depth.mp4}.", unset="none"
    )
    extras: dict[str, FiniteFloat | PathText] | None = _free(
        None,
        "A value for each of `data.extras`: a number, or a .npy file with a row for each frame of the video.",
        unset="none",
    )


class PromptSettings(SampleSettings):
    prompt: str = _free(..., "What the video should show.")

    @model_validator(mode="before")
    @classmethod
    def _accept_text(cls, value: Any) -> Any:
        return {"prompt": value} if isinstance(value, str) else value


class ValidationSettings(SampleSettings):
    every: int = _free(
        250, "Validation runs at step 0, after every this many steps, and at the end.", ge=1, le=MAX_NUMBER
    )
    prompts: list[PromptSettings] = _free(
        [], "Each prompt gives one sample video. Write its text, or {prompt, seed, frames, ...}."
    )
    rollouts: int = key(
        0,
        "The number of held-out clips to generate from their first frames and score against the real ones.",
        ge=0,
        le=MAX_COUNT,
    )
    drift: int | None = _free(
        None,
        "The number of clips on which to measure the drift from the base model: held-out ones, or else those that "
        "train. 0 is off.",
        unset="`4` if clips are held out, and else off",
        ge=0,
        le=MAX_COUNT,
    )
    metrics: dict[str, str] = _free(
        {}, "Functions that score each rollout, besides PSNR, such as {lpips: package.module:name}."
    )
    best: str = key(
        LOSS,
        "What chooses the best checkpoint: `loss` (held out), its part `loss_video` or `loss_audio` in a run with "
        "sound, `psnr`, or the name of a metric.",
    )
    higher_is_better: bool | None = key(
        None,
        "Whether the best checkpoint has the highest score. A metric of your own needs it.",
        unset="`true` for `psnr`, and `false` for a loss",
    )

    @field_validator("prompts", mode="before")
    @classmethod
    def _accept_one_prompt(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else value


class LoggingSettings(Section):
    trackers: list[Literal["tensorboard", "wandb"]] = _free(
        [], "Log metrics and videos to TensorBoard, or to Weights & Biases (`wandb`)."
    )
    every: int = _free(
        1,
        "The number of steps between logs to the trackers. Losses and gradient norms are averaged over them.",
        ge=1,
        le=MAX_NUMBER,
    )
    profile: list[Annotated[int, Field(gt=0, le=MAX_NUMBER)]] = _free(
        [], "The steps of which to write a `torch.profiler` trace, such as [10]."
    )

    @field_validator("trackers", mode="before")
    @classmethod
    def _accept_one_tracker(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value
