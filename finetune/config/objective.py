"""Recipe keys that say how samples are noised and scored: `objective`."""

from typing import Literal

from finetune.config.section import MAX_NUMBER, Section, key

MIN_SHIFT, MAX_SHIFT = 1e-4, 1e4


class ChunkSettings(Section):
    frames: int = key(..., "Latent frames denoised in one forward pass.", ge=1, le=MAX_NUMBER)
    context: int = key(..., "Clean latent frames before them that the model sees, at most.", ge=0, le=MAX_NUMBER)
    context_noise: float = key(0.0, "Context is noised to a level drawn between 0 and this.", ge=0, lt=1)


class ObjectiveSettings(Section):
    timesteps: Literal["uniform", "logit_normal"] = key("logit_normal", "How noise levels are drawn.")
    logit_mean: float = key(
        0.0, "For `logit_normal`: the mean of the levels' logits, before the shift.", ge=-100, le=100
    )
    logit_std: float = key(1.0, "For `logit_normal`: their standard deviation.", gt=0, le=100)
    shift: float | None = key(None, "Moves levels towards noise. Default: the model's.", ge=MIN_SHIFT, le=MAX_SHIFT)
    max_shift: float | None = key(
        None, "Limits the model's own shift, where that grows with the token count.", ge=MIN_SHIFT, le=MAX_SHIFT
    )
    weighting: Literal["uniform", "bell"] = key("uniform", "Loss weight by level. `bell` favours the middle levels.")
    frames_per_timestep: int | None = key(
        None, "Diffusion forcing: one level per this many latent frames.", ge=1, le=MAX_NUMBER
    )
    first_frame: float = key(0.0, "Probability that a clip's first frame is given clean and not scored.", ge=0, le=1)
    chunks: ChunkSettings | None = key(None, "Chunk-by-chunk training.")
    loss: str | None = key(None, "Your own loss, as `package.module:name`.")
    noise_levels: str | None = key(None, "Your own noise levels, as `package.module:name`.")
