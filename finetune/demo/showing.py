"""What the miniature makes before and after its finetune, through stock diffusers, laid out to be looked at."""

import logging
from collections.abc import Sequence
from math import ceil
from pathlib import Path

import numpy as np
import torch
from diffusers import WanPipeline
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from finetune.artifacts.run_folder import RunFolder
from finetune.artifacts.video import write_video
from finetune.demo.lesson import MINIATURE, UNSEEN
from finetune.demo.scorer import Score, score
from finetune.demo.shapes import FPS, FRAMES, SIDE, Scene

log = logging.getLogger(__name__)

SHOWN = 2 * UNSEEN
SEED = 100
LOOPS = 4  # a clip lasts about a second, and not every player repeats
STEPS, GUIDANCE = 8, 2.0
TILE, COLUMNS, GAP, HEADER = 192, 4, 4, 36  # pixels, but for the columns

Frames = NDArray[np.uint8]


def stock_pipeline(lora: Path | None = None) -> WanPipeline:
    """The miniature, loaded as anyone would load it who has never heard of this package."""
    pipeline = WanPipeline.from_pretrained(MINIATURE)
    if lora is not None:
        pipeline.load_lora_weights(lora, weight_name="pytorch_lora_weights.safetensors")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline: WanPipeline, scenes: Sequence[Scene], first_seed: int) -> Frames:
    """A video of each scene, [N,F,H,W,3], each from a seed of its own."""
    videos = pipeline(
        prompt=[scene.caption for scene in scenes],
        height=SIDE,
        width=SIDE,
        num_frames=FRAMES,
        num_inference_steps=STEPS,
        guidance_scale=GUIDANCE,
        generator=[torch.Generator().manual_seed(first_seed + index) for index in range(len(scenes))],
    ).frames
    return (videos * 255).round().astype(np.uint8)


def contact_sheet(title: str, videos: Frames, scenes: Sequence[Scene]) -> Frames:
    """One video, [F,H,W,3], that shows them all, enlarged, with their prompts."""
    rows = ceil(len(videos) / COLUMNS)
    size = (COLUMNS * (TILE + GAP) + GAP, HEADER + rows * (TILE + GAP))
    large, small = ImageFont.load_default(20), ImageFont.load_default(13)
    sheets = []
    for pictures in videos.swapaxes(0, 1):
        sheet = Image.new("RGB", size, "black")
        pen = ImageDraw.Draw(sheet)
        pen.text((12, HEADER / 2), title, "white", large, anchor="lm")
        for index, (picture, scene) in enumerate(zip(pictures, scenes, strict=True)):
            row, column = divmod(index, COLUMNS)
            x, y = GAP + column * (TILE + GAP), HEADER + row * (TILE + GAP)
            sheet.paste(Image.fromarray(picture).resize((TILE, TILE), Image.Resampling.BICUBIC), (x, y))
            pen.text(
                (x + TILE / 2, y + TILE - 8),
                scene.caption,
                "white",
                small,
                anchor="ms",
                stroke_width=1,
                stroke_fill="black",
            )
        sheets.append(np.asarray(sheet))
    return np.stack(sheets)


def compare(folder: Path) -> dict[str, Score]:
    """Write `before.mp4` and `after.mp4` where they are missing, from equal prompts and seeds, and score them."""
    log.info("Generating with stock diffusers, without and with the exported LoRA")
    scores = {}
    for name, lora in (("before", None), ("after", RunFolder(folder).export)):
        videos = generate(stock_pipeline(lora), SHOWN, SEED)
        scores[name] = score(videos, SHOWN)
        if not (folder / f"{name}.mp4").exists():
            sheet = contact_sheet(f"{name.title()} finetuning", videos, SHOWN)
            write_video(folder / f"{name}.mp4", np.concatenate(LOOPS * [sheet]), FPS)
    return scores
