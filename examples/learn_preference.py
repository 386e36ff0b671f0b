"""Teach the demo's model by DPO to move shapes to the right: python -m examples.learn_preference outputs/dpo"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from diffusers import WanPipeline

from finetune import Recipe, fit
from finetune.artifacts.video import write_video
from finetune.demo.lesson import MINIATURE
from finetune.demo.scorer import score
from finetune.demo.shapes import FPS, FRAMES, KNOWN_SHAPES, SIDE, scenes

REJECTED = [scene for scene in scenes(*KNOWN_SHAPES) if scene.direction != "right"]
CHOSEN = [replace(scene, direction="right") for scene in REJECTED]
CAPTIONS = [f"a {scene.colour} {scene.shape}" for scene in CHOSEN]  # they name no direction


def recipe(folder: Path) -> Recipe:
    for index, (chosen, rejected, caption) in enumerate(zip(CHOSEN, REJECTED, CAPTIONS, strict=True)):
        write_video(folder / f"pairs/{index}.mp4", chosen.draw(np.random.default_rng(index)), FPS)
        write_video(folder / f"pairs/{index}.rejected.mp4", rejected.draw(np.random.default_rng(index)), FPS)
        (folder / f"pairs/{index}.txt").write_text(caption, encoding="utf-8")
    bucket = {"frames": FRAMES, "height": SIDE, "width": SIDE, "batch_size": 4}
    return Recipe.model_validate(
        {
            "output_dir": folder / "run",
            "model": {"path": MINIATURE},
            "method": {"name": "examples.dpo:DPO", "beta": 5},
            "lora": {"rank": 4},
            "data": {"sources": [folder / "pairs"], "inputs": {"rejected": "aligned"}, "buckets": [bucket], "fps": FPS},
            "objective": {"shift": 8},  # the direction is settled at high noise
            "optimizer": {"lr": 1e-3, "schedule": "linear"},
            "train": {"steps": 60, "precision": "fp32"},
        }
    )


def moving_right(pipeline: WanPipeline) -> float:
    """The share of its videos that do, read from their pixels."""
    settings = {"num_frames": FRAMES, "height": SIDE, "width": SIDE, "num_inference_steps": 6, "guidance_scale": 1.0}
    videos = pipeline(CAPTIONS, **settings, generator=torch.Generator().manual_seed(0)).frames
    return score((videos * 255).round().astype(np.uint8), CHOSEN).direction


def main(folder: Path) -> tuple[float, float]:
    fit(recipe(folder))
    pipeline = WanPipeline.from_pretrained(MINIATURE)
    before = moving_right(pipeline)
    pipeline.load_lora_weights(folder / "run/export", weight_name="pytorch_lora_weights.safetensors")
    return before, moving_right(pipeline)


if __name__ == "__main__":
    print("Videos that move right: {:.0%} before, {:.0%} after.".format(*main(Path(sys.argv[1]))))
