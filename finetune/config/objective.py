"""Recipe keys that say how samples are noised and scored: `objective`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from finetune.config.section import MAX_NUMBER, Section, key

MIN_SHIFT, MAX_SHIFT = 1e-4, 1e4
FURTHER_FRAMES = ("last_frame", "keyframes", "leading_frames")  # the keys that give more than a first frame

Level = Annotated[float, Field(ge=0, le=1)]


class ChunkSettings(Section):
    frames: int = key(..., "The number of latent frames that one forward pass denoises.", ge=1, le=MAX_NUMBER)
    context: int = key(
        ...,
        "The most context frames that the model sees: clean latent frames from before the chunk.",
        ge=0,
        le=MAX_NUMBER,
    )
    context_noise: float = key(
        0.0, "Noise augmentation: the context frames are noised to a level drawn between 0 and this.", ge=0, lt=1
    )


class CausalSettings(Section):
    frames: int = key(3, "The number of latent frames in a block, which is denoised as one.", ge=1, le=MAX_NUMBER)
    forcing: Literal["teacher", "diffusion"] = key(
        "teacher",
        "What a block sees of the earlier ones in training: with `teacher` forcing their clean frames, and with "
        "`diffusion` forcing their noised ones.",
    )
    context: int | None = key(
        None,
        "A sliding window: the most earlier latent frames that a block attends to. It bounds a rollout's KV cache.",
        unset="all",
        ge=0,
        le=MAX_NUMBER,
    )


class ObjectiveSettings(Section):
    timesteps: Literal["uniform", "logit_normal"] = key(
        "logit_normal",
        "Timestep sampling: the distribution of the noise levels, before the shift.",
        unset="`logit_normal`; `uniform` for CogVideoX, SkyReels and MiniMax H3",
    )
    logit_mean: float = key(
        0.0, "For `logit_normal`, the mean of the noise levels' logits, before the shift.", ge=-100, le=100
    )
    logit_std: float = key(1.0, "For `logit_normal`, the standard deviation of the noise levels' logits.", gt=0, le=100)
    shift: float | None = key(
        None,
        "The timestep shift (flow shift). Higher values train more at high noise, which teaches composition and "
        "motion.",
        unset="the model's; `8` for MiniMax H3",
        ge=MIN_SHIFT,
        le=MAX_SHIFT,
    )
    max_shift: float | None = key(
        None,
        "A limit on the model's own shift, where that grows with the token count.",
        unset="none; `7.77` for LTX-Video",
        ge=MIN_SHIFT,
        le=MAX_SHIFT,
    )
    level_range: tuple[Level, Level] | None = key(
        None,
        "The timestep range: only noise levels between these two are trained, such as [0, 0.875]. 0 is clean and 1 is "
        "pure noise. It applies after the shift.",
        unset="all levels",
    )
    weighting: Literal["uniform", "bell"] = key(
        "uniform",
        "How the loss is weighted by noise level. `bell` favours the middle levels.",
        unset="`uniform`; `bell` for SkyReels",
    )
    frames_per_timestep: int | None = key(
        None,
        "Diffusion forcing: each run of this many latent frames gets a noise level of its own.",
        unset="off",
        ge=1,
        le=MAX_NUMBER,
    )
    first_frame: float = key(
        0.0,
        "First-frame conditioning: the probability that a clip's first frame is given clean, and left out of the loss.",
        unset="`0.0`; `1.0` for image-to-video with Wan 2.2 TI2V, LTX-Video or Cosmos",
        ge=0,
        le=1,
    )
    last_frame: float = key(
        0.0,
        "Last-frame conditioning: the probability that a clip's last frame is given.",
        ge=0,
        le=1,
        unset="`0.0`; `1.0` for Wan FLF2V",
    )
    keyframes: float = key(
        0.0, "The probability that some latent frames between a clip's first and last are given clean.", ge=0, le=1
    )
    max_keyframes: int = key(2, "A clip with `keyframes` gets from 1 to this many.", ge=1, le=MAX_NUMBER)
    leading_frames: float = key(
        0.0,
        "Video extension: the probability that a run of latent frames at a clip's start is given clean.",
        ge=0,
        le=1,
    )
    max_leading_frames: int = key(
        4, "A clip with `leading_frames` gets from 1 to this many latent frames.", ge=1, le=MAX_NUMBER
    )
    chunks: ChunkSettings | None = key(
        None,
        "Autoregressive training with teacher forcing: a clip is denoised chunk by chunk, each after its context "
        "frames.",
        unset="off",
    )
    causal: CausalSettings | None = key(
        None,
        "Block-causal attention, for an autoregressive model: a block of frames sees only itself and earlier ones.",
        unset="off",
    )
    student_steps: int | None = key(
        None,
        "Distillation: the few steps in which the model samples, without guidance and with fresh noise after each. "
        "Validation and exports follow it.",
        unset="off; `4` for the methods `dmd` and `self_forcing`",
        ge=1,
        le=100,
    )
    guidance: float | None = key(
        None,
        "For a guidance-distilled model: the CFG scale that it has built in, and that training keeps. It costs a "
        "second forward pass, without gradients. 1 is the plain loss.",
        unset="off; `3.5` for MiniMax H3, unless it has `model.helpers.training`",
        ge=1,
        le=100,
    )
    loss: str | None = key(None, "A custom loss function, as `package.module:name`.", unset="mean squared error (MSE)")
    noise_levels: str | None = key(
        None,
        "A custom function that draws the noise levels (timesteps), as `package.module:name`.",
        unset="as `objective.timesteps` says",
    )

    @property
    def guided(self) -> bool:
        return self.guidance is not None and self.guidance > 1

    def levels_within(self, served: tuple[float, float]) -> tuple[float, float]:
        """The part of a denoiser's noise levels that is trained. It is empty unless the first is the lower."""
        low, high = self.level_range or (0.0, 1.0)
        return max(low, served[0]), min(high, served[1])

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.level_range and self.level_range[0] >= self.level_range[1]:
            raise ValueError("`level_range` is empty; write the lower level first, such as [0, 0.875]")
        for name in FURTHER_FRAMES:
            if self.chunks and getattr(self, name):
                raise ValueError(f"with `chunks`, a chunk is given only the frames before it; remove `{name}`")
        for name in ("chunks", "frames_per_timestep", "last_frame", "keyframes"):
            if self.causal and getattr(self, name):
                raise ValueError(
                    f"with `causal`, each block has a level of its own and sees no later frame; remove `{name}`"
                )
        return self
