"""Recipe keys that say how samples are noised and scored: `objective`."""

from typing import Literal

from finetune.config.section import MAX_NUMBER, Section, key

MIN_SHIFT, MAX_SHIFT = 1e-4, 1e4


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


class ObjectiveSettings(Section):
    timesteps: Literal["uniform", "logit_normal"] = key(
        "logit_normal",
        "Timestep sampling: the distribution of the noise levels, before the shift.",
        unset="`logit_normal`; `uniform` for CogVideoX and SkyReels",
    )
    logit_mean: float = key(
        0.0, "For `logit_normal`, the mean of the noise levels' logits, before the shift.", ge=-100, le=100
    )
    logit_std: float = key(1.0, "For `logit_normal`, the standard deviation of the noise levels' logits.", gt=0, le=100)
    shift: float | None = key(
        None,
        "The timestep shift (flow shift). Higher values train more at high noise, which teaches composition and "
        "motion.",
        unset="the model's",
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
    chunks: ChunkSettings | None = key(
        None,
        "Autoregressive training with teacher forcing: a clip is denoised chunk by chunk, each after its context "
        "frames.",
        unset="off",
    )
    loss: str | None = key(None, "A custom loss function, as `package.module:name`.", unset="mean squared error (MSE)")
    noise_levels: str | None = key(
        None,
        "A custom function that draws the noise levels (timesteps), as `package.module:name`.",
        unset="as `objective.timesteps` says",
    )
