"""Recipe keys that say how a run is watched: `validation` and `logging`. None of them changes what is trained."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from finetune.config.data import MAX_SIDE
from finetune.config.objective import MAX_SHIFT, MIN_SHIFT
from finetune.config.section import MAX_NUMBER, PathText, Section, key

MAX_SEED = 2**63 - 1
_MAX_FRAMES = 10_000  # of a sample video, which is decoded and held whole


def _free(default: Any, description: str, **limits: Any) -> Any:
    return key(default, description, on_resume="free", **limits)


class SampleSettings(Section):
    """The keys that `validation` sets for all prompts, and a prompt may set for itself."""

    steps: int | None = _free(None, "Denoising steps of a sample video. Default: 20.", ge=1, le=1000)
    frames: int | None = _free(None, "Its length. Default: the first bucket's.", ge=1, le=_MAX_FRAMES)
    height: int | None = _free(None, "Its height in pixels. Default: the first bucket's.", ge=1, le=MAX_SIDE)
    width: int | None = _free(None, "Its width in pixels. Default: the first bucket's.", ge=1, le=MAX_SIDE)
    guidance: float | None = _free(None, "The guidance scale. Default: the stock pipeline's.", ge=0, le=1000)
    shift: float | None = _free(
        None, "Of the sampler's noise levels. Default: the makers', or the checkpoint's.", ge=MIN_SHIFT, le=MAX_SHIFT
    )
    negative_prompt: str | None = _free(None, "What guidance steers away from. Default: the makers', if any.")
    seed: int | None = _free(None, "Of the video's noise, the same at every step. Default: 0.", ge=0, le=MAX_SEED)
    image: PathText | None = _free(None, "For image-to-video: a still, or a clip whose first frame is taken.")


class PromptSettings(SampleSettings):
    prompt: str = _free(..., "What the video should show.")

    @model_validator(mode="before")
    @classmethod
    def _accept_text(cls, value: Any) -> Any:
        return {"prompt": value} if isinstance(value, str) else value


class ValidationSettings(SampleSettings):
    every: int = _free(250, "Validate at step 0, every this many steps, and at the end.", ge=1, le=MAX_NUMBER)
    prompts: list[PromptSettings] = _free([], "One sample video for each: text, or {prompt, seed, frames, ...}.")

    @field_validator("prompts", mode="before")
    @classmethod
    def _accept_one_prompt(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else value


class LoggingSettings(Section):
    trackers: list[Literal["tensorboard", "wandb"]] = _free([], "Where metrics and videos go, besides the folder.")
    every: int = _free(
        1, "Steps between logs to the trackers, over which losses and norms are averaged.", ge=1, le=MAX_NUMBER
    )
    profile: list[Annotated[int, Field(gt=0, le=MAX_NUMBER)]] = _free(
        [], "Steps of which to write a `torch.profiler` trace, such as [10]."
    )

    @field_validator("trackers", mode="before")
    @classmethod
    def _accept_one_tracker(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value
