"""Recipe keys that say how samples are noised and scored: `objective`."""

from typing import Literal

from finetune.config.section import Section, key


class ChunkSettings(Section):
    frames: int = key(..., "Latent frames denoised in one forward pass.", ge=1)
    context: int = key(..., "Clean latent frames before them that the model sees, at most.", ge=0)
    context_noise: float = key(0.0, "Context is noised to a level drawn between 0 and this.", ge=0, lt=1)


class ObjectiveSettings(Section):
    timesteps: Literal["uniform", "logit_normal"] = key("logit_normal", "How noise levels are drawn.")
    logit_mean: float = key(0.0, "For `logit_normal`: the mean of the levels' logits, before the shift.")
    logit_std: float = key(1.0, "For `logit_normal`: their standard deviation.", gt=0)
    shift: float | None = key(None, "Moves levels towards noise. Default: the model's.", gt=0)
    weighting: Literal["uniform", "bell"] = key("uniform", "Loss weight by level. `bell` favours the middle levels.")
    frames_per_timestep: int | None = key(None, "Diffusion forcing: one level per this many latent frames.", ge=1)
    first_frame: float = key(0.0, "Probability that a clip's first frame is given clean and not scored.", ge=0, le=1)
    chunks: ChunkSettings | None = key(None, "Chunk-by-chunk training.")
    loss: str | None = key(None, "Your own loss, as `package.module:name`.")
    noise_levels: str | None = key(None, "Your own noise levels, as `package.module:name`.")
