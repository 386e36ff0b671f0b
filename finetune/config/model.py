"""Recipe keys that say what is trained: `model` and `lora`."""

from typing import Literal

from finetune.config.section import PathText, Section, key

Component = Literal["transformer", "transformer_2", "text_encoder", "text_encoder_2", "image_encoder", "vae"]


class ModelSettings(Section):
    path: PathText = key(..., "Hub id or folder of a diffusers pipeline.", on_resume="checked", min_length=1)
    revision: str | None = key(
        None, "Hub branch, tag or commit. The resolved recipe holds the commit.", on_resume="checked", min_length=1
    )
    family: str = key("auto", "`auto` reads model_index.json; or `package.module:Class`.", on_resume="refused")
    task: Literal["t2v", "i2v"] | None = key(None, "Default: what the pipeline class does.", on_resume="refused")
    files: dict[Component, PathText] = key(
        {}, "Single safetensors files that replace components of `path`.", on_resume="checked"
    )
    experts: Literal["both", "high", "low"] = key(
        "both", "Which experts train, where a model has two.", on_resume="refused"
    )
    high_noise_share: float = key(0.5, "Share of the updates that train the high-noise expert.", gt=0, lt=1)
    trainable: list[str] | None = key(
        None,
        "Full finetunes: glob patterns of the modules or parameters that train. Default: all.",
        on_resume="refused",
        min_length=1,
    )


class LoraSettings(Section):
    rank: int = key(32, "Rank of the adapters.", on_resume="refused", ge=1, le=16_384)
    alpha: float | None = key(
        None, "The adapters' output is scaled by alpha / rank. Default: the rank.", on_resume="refused", gt=0
    )
    targets: list[str] | None = key(
        None,
        "Names of the linear layers to adapt: whole names, their last parts (`to_q`) or globs. Default: the family's.",
        on_resume="refused",
        min_length=1,
    )
    dropout: float = key(0.0, "Dropout on the adapters' input.", ge=0, lt=1)
    init_from: PathText | None = key(
        None, "A LoRA file, folder or Hub id to start from. A resume does not need it.", on_resume="refused"
    )

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank
