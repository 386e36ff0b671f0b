"""The work that is timed, and the random pipelines and clips that stand for it."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune import Recipe
from finetune.doctor.random_model import RandomWeights
from tests.support.media import write_frames
from tests.support.tiny import builder

# The tiny tokenizers make a token of each byte.
CAPTION = "A red fox trots through fresh snow, in low light."


@dataclass(frozen=True, kw_only=True)
class Case:
    variant: str = "wan21-t2v"  # the tiny pipeline that lends all but the denoiser
    transformer: dict[str, Any]  # the keys that differ from the class's defaults
    channels: int = 16
    text_width: int = 4096
    caption: str = CAPTION
    size: tuple[int, int, int]  # frames, height, width
    rank: int | None = 32  # None is a full finetune
    per_token: bool = False
    precision: str = "bf16"
    contenders: tuple[str, ...] = ("stock", "compiled", "attention", "auto")
    together: bool = True  # whether all contenders fit one device at once, and so can take turns


# It has the tokens for each unit of width of Wan 1.3B in its bundled recipe, and so attention's share of the work.
_REFERENCE = {"num_layers": 15, "num_attention_heads": 2, "attention_head_dim": 128, "ffn_dim": 1496}
_TINY = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 24, "ffn_dim": 280}
_WAN = Case(transformer={"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}, size=(49, 480, 832))

# Whole models. The classes' defaults are the released sizes. `auto` fills the device, so each contender runs alone.
RELEASED = {
    name: replace(case, together=False)
    for name, case in {
        "wan-1.3b": _WAN,
        "wan-1.3b-per-token": replace(_WAN, per_token=True),
        "wan-1.3b-full": replace(_WAN, rank=None),
        "wan-14b": Case(transformer={}, size=(81, 512, 512), contenders=("stock", "attention", "auto", "24gb")),
        "ltx-2b": Case(variant="ltx-t2v", transformer={}, channels=128, size=(49, 512, 768)),
        "hunyuan": Case(
            variant="hunyuan-video",
            transformer={"pooled_projection_dim": 20},
            caption=CAPTION[:39],  # the template adds the rest
            size=(49, 512, 768),
        ),
    }.items()
}
CASES = {
    "reference": Case(
        transformer=_REFERENCE,
        size=(33, 256, 384),
        rank=8,
        precision="fp32",
        contenders=("stock", "full", "attention", "offloaded", "none"),
    ),
    **RELEASED,
    "tiny": Case(transformer=_TINY, text_width=24, size=(5, 64, 96), rank=4, contenders=("stock", "attention")),
}


def write_case(case: Case, folder: Path, *, configs_only: bool = False) -> None:
    """A pipeline whose denoiser and text have the case's widths, and one captioned clip."""
    torch.manual_seed(0)
    pipeline = builder(case.variant)()
    text, vae, kind = pipeline.text_encoder, pipeline.vae, type(pipeline.transformer)
    text.config.hidden_size = case.text_width
    width = {"wan21-t2v": "text_dim", "ltx-t2v": "caption_channels", "hunyuan-video": "text_embed_dim"}[case.variant]
    pipeline.text_encoder = type(text)(text.config)
    if "latent_channels" in vae.config:
        pipeline.vae = type(vae)(**_given(vae.config) | {"latent_channels": case.channels})
    pipeline.save_pretrained(folder / "model")
    shutil.rmtree(path := folder / "model" / "transformer")
    with torch.device("meta"):
        denoiser = kind(**case.transformer, **{width: case.text_width}).bfloat16()
    if configs_only:
        denoiser.save_config(path)
        return
    weights = RandomWeights(denoiser)
    denoiser.load_state_dict({name: weights.read(name).bfloat16() for name in weights.keys()}, assign=True)  # noqa: SIM118
    denoiser.save_pretrained(path)
    frames, *picture = case.size
    clip = write_frames(folder / "clips" / "clip.mp4", [np.full((*picture, 3), 128, np.uint8)] * frames)
    clip.with_suffix(".txt").write_text(case.caption)


def recipe_of(case: Case, folder: Path, run: str) -> Recipe:
    """Only what defines the work. All that decides its speed is left at the default."""
    bucket = dict(zip(("frames", "height", "width"), case.size, strict=True))
    data = {"sources": [folder / "clips"], "buckets": [bucket], "fps": 16, "caption_dropout": 0, "workers": 0}
    return Recipe.model_validate(
        {
            "output_dir": folder / run,
            "model": {"path": folder / "model"},
            "data": data,
            "lora": {"rank": case.rank} if case.rank else None,
            "objective": {"frames_per_timestep": 1} if case.per_token else {},
            "train": {"precision": case.precision},
            "checkpoint": {"every": None},
        }
    )


def _given(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not key.startswith("_")}
