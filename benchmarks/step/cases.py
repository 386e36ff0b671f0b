"""The work that is timed, and the random pipelines and clips that stand for it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune import Recipe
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
    contenders: tuple[str, ...] = ("stock", "ours")


_WAN = {"num_layers": 2, "num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960}
# Two heads, since a CPU gives each head's backward pass to one thread.
_NARROW = _WAN | {"num_attention_heads": 2, "attention_head_dim": 24, "ffn_dim": 280}
_REFERENCE = Case(transformer=_WAN, size=(17, 384, 512))

CASES = {
    "reference": replace(_REFERENCE, contenders=("stock", "compiled", "ours", "default")),
    "per-token": replace(_REFERENCE, per_token=True, contenders=("stock", "compiled", "ours")),
    "long": Case(transformer=_NARROW, size=(97, 512, 768), rank=8),
    "full": Case(transformer=_WAN, size=_REFERENCE.size, rank=None),
    "ltx": Case(variant="ltx-t2v", transformer={"num_layers": 2}, channels=128, size=(33, 384, 512)),
    "hunyuan": Case(
        variant="hunyuan-video",
        transformer={"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 12, "pooled_projection_dim": 20},
        caption=CAPTION[:39],  # the template adds the rest
        size=(17, 256, 384),
    ),
    "tiny": Case(transformer=_NARROW, text_width=24, size=(5, 64, 96), rank=4),
}


def write_case(case: Case, folder: Path) -> None:
    """A pipeline whose denoiser and text have the case's widths, and one captioned clip."""
    torch.manual_seed(0)
    pipeline = builder(case.variant)()
    text, vae, denoiser = pipeline.text_encoder, pipeline.vae, type(pipeline.transformer)
    text.config.hidden_size = case.text_width
    width = {"wan21-t2v": "text_dim", "ltx-t2v": "caption_channels", "hunyuan-video": "text_embed_dim"}[case.variant]
    pipeline.text_encoder = type(text)(text.config)
    pipeline.transformer = denoiser(**case.transformer, **{width: case.text_width}).bfloat16()
    if "latent_channels" in vae.config:
        pipeline.vae = type(vae)(**_given(vae.config) | {"latent_channels": case.channels})
    pipeline.save_pretrained(folder / "model")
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
            "train": {"precision": "bf16"},
            "checkpoint": {"every": None},
        }
    )


def _given(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not key.startswith("_")}
