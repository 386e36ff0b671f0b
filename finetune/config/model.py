"""Recipe keys that say what is trained: `model` and `lora`."""

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator, model_validator

from finetune.config.section import PathText, Section, key

Component = Literal[
    "transformer",
    "transformer_2",
    "transformer_ref",
    "text_encoder",
    "text_encoder_2",
    "connectors",
    "image_encoder",
    "vae",
    "audio_vae",
    "vocoder",
]


def _block_ranges(text: str) -> list[range]:
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(
            r"(\d{1,6})(?:[-\u2013](\d{1,6}))?", re.sub(r"\s*([-\u2013])\s*", r"\1", part.strip()), re.ASCII
        )
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{part.strip()[:40]!r} is not a block or a rising range; write 10-25, or 0-3,20")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def spell_blocks(numbers: Iterable[int]) -> str:
    """As `lora.blocks` writes them: 0-3,20."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _read_blocks(value: Any) -> str:
    """One spelling for each set of blocks, so that a resume sees no change in another."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return spell_blocks(number for numbers in _block_ranges(text) for number in numbers)


class HelperSettings(Section):
    path: PathText = key(..., "The LoRA: a file, a folder or a Hub id.", min_length=1)
    strength: float = key(1.0, "The factor of the LoRA's output.", ge=-100, le=100)
    experts: Literal["both", "high", "low"] = key(
        "both", "Which experts it is for, where a model has two. `both` takes a pair of files."
    )

    @model_validator(mode="before")
    @classmethod
    def _accept_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value


class HelpersSettings(Section):
    training: list[HelperSettings] = key(
        [],
        "LoRAs that are on in training and off in samples, such as a de-distilling adapter. Write each one's path, or "
        "{path, strength}.",
        on_resume="checked",
    )
    samples: list[HelperSettings] = key(
        [], "LoRAs that are on in samples and off in training, such as a turbo LoRA.", on_resume="free"
    )

    @field_validator("training", "samples", mode="before")
    @classmethod
    def _accept_one_or_none(cls, value: Any) -> Any:
        if value is None:
            return []
        return [value] if isinstance(value, str | os.PathLike | dict) else value

    def __str__(self) -> str:
        uses = (("training", self.training), ("samples", self.samples))
        return "; ".join(
            f"{one.path} in {use}, at strength {one.strength:g}"
            + ("" if one.experts == "both" else f", on the {one.experts}-noise expert")
            for use, helpers in uses
            for one in helpers
        )


class ModelSettings(Section):
    path: PathText = key(
        ...,
        "The base model: a Hugging Face Hub id, or the folder of a diffusers pipeline.",
        on_resume="checked",
        min_length=1,
    )
    revision: str | None = key(
        None,
        "The Hub branch, tag or commit to load. The resolved recipe holds the commit.",
        unset="the Hub's main branch",
        on_resume="checked",
        min_length=1,
    )
    family: str = key(
        "auto",
        "The model family. `auto` finds it from model_index.json; name your own as `package.module:Class`.",
        on_resume="refused",
    )
    task: Literal["t2v", "i2v", "ref2v"] | None = key(
        None,
        "`t2v` trains text-to-video, `i2v` image-to-video, and `ref2v` H3's denoiser for reference pictures.",
        unset="what the model's pipeline class does",
        on_resume="refused",
    )
    files: dict[Component, PathText] = key(
        {}, "Single safetensors files, such as ComfyUI's, that replace components of `model.path`.", on_resume="checked"
    )
    experts: Literal["both", "high", "low"] = key(
        "both",
        "Which experts train, where a model has a high-noise and a low-noise one, as Wan 2.2 A14B has.",
        on_resume="refused",
    )
    high_noise_share: float = key(
        0.5, "The share of the updates that train the high-noise expert, when both experts train.", gt=0, lt=1
    )
    distilled: bool = key(
        False,
        "For LTX-2.5: train the distilled denoiser that its index names, in place of the full one. Training wears away "
        "its few-step sampling.",
        on_resume="refused",
    )
    reference_downscale: int = key(
        1,
        "For LTX-2: how many times smaller than the clip's an in-context reference's height and width are.",
        on_resume="refused",
        ge=1,
        le=16,
    )
    helpers: HelpersSettings = key(HelpersSettings(), "Frozen LoRAs that are in no checkpoint and no export.")
    trainable: list[str] | None = key(
        None,
        "In a full finetune, glob patterns of the modules or parameters that train. The others stay frozen.",
        unset="all",
        on_resume="refused",
        min_length=1,
    )


class LoraSettings(Section):
    rank: int = key(
        32, "The rank of the LoRA, which other trainers call network dim.", on_resume="refused", ge=1, le=16_384
    )
    alpha: float | None = key(
        None, "The LoRA's output is scaled by alpha / rank.", unset="the rank", on_resume="refused", gt=0
    )
    targets: list[str] | None = key(
        None,
        "The target modules: the linear layers that get an adapter, as whole names, their last parts (`to_q`) or "
        "globs.",
        unset="the family's; usually the blocks' attention and feed-forward layers",
        on_resume="refused",
        min_length=1,
    )
    blocks: Annotated[str, BeforeValidator(_read_blocks)] | None = key(
        None,
        "The transformer blocks that get adapters, counted from 0 with both ends included, such as 10-25 or 0-3,20.",
        unset="all",
        on_resume="refused",
    )
    dropout: float = key(0.0, "The probability of dropout on the adapters' input.", ge=0, lt=1)
    init_from: PathText | None = key(
        None,
        "An existing LoRA to continue from: a file, a folder or a Hub id. A resume does not need it.",
        unset="none",
        on_resume="refused",
    )

    @property
    def block_numbers(self) -> set[int] | None:
        return {number for numbers in _block_ranges(self.blocks) for number in numbers} if self.blocks else None

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank
