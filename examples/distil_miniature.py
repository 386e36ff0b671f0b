"""Distil the demo's model to one step, from prompts alone: python -m examples.distil_miniature outputs/distilled"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

from finetune import Recipe, fit
from finetune.demo.lesson import MINIATURE
from finetune.demo.scorer import MIN_CONTRAST, read
from finetune.demo.shapes import BACKGROUND, COLOURS, DIRECTIONS, FPS, FRAMES, KNOWN_SHAPES, SIDE, Scene, scenes
from finetune.demo.showing import GUIDANCE, STEPS, stock_pipeline

SCENES = scenes(*KNOWN_SHAPES)
SEEDS = range(1000, 1000 + 2 * len(SCENES))  # two for each prompt
MIN_SOLID = 0.7  # a drawn clip has about 0.8


@dataclass(frozen=True)
class Result:
    score: float  # the share of videos with the right colour and direction, and a sharp shape
    spread: float  # pixels between the paths of two videos of one prompt, on average


def recipe(folder: Path) -> Recipe:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "prompts.txt").write_text("\n".join(scene.caption for scene in SCENES), encoding="utf-8")
    bucket = {"frames": FRAMES, "height": SIDE, "width": SIDE, "batch_size": 4}
    return Recipe.model_validate(
        {
            "output_dir": folder / "run",
            "model": {"path": MINIATURE},
            "method": {
                "name": "dmd",
                "guidance": GUIDANCE,
                "negative_prompt": "",
                "student_every": 3,
                "critic_lr": 3e-3,
            },
            "objective": {"student_steps": 1},
            "lora": {
                "rank": 16,
                "targets": ["attn1.to_[qkv]", "attn2.to_q", "to_out.0", "ffn.net.0.proj", "ffn.net.2", "proj_out"],
            },
            "data": {"sources": [folder / "prompts.txt"], "buckets": [bucket], "fps": FPS},
            "optimizer": {"lr": 1e-3, "betas": [0.0, 0.99], "schedule": "linear"},
            "train": {"steps": 900, "precision": "fp32"},
        }
    )


def videos(pipeline: WanPipeline, steps: int, guidance: float) -> np.ndarray:
    made = pipeline(
        [scene.caption for scene in 2 * SCENES],
        num_frames=FRAMES,
        height=SIDE,
        width=SIDE,
        num_inference_steps=steps,
        guidance_scale=guidance,
        generator=[torch.Generator().manual_seed(seed) for seed in SEEDS],
    )
    return (made.frames * 255).round().astype(np.uint8)


def solid(video: np.ndarray, scene: Scene) -> float:
    """The share of the shape's pixels that have nearly its full colour. A blurred shape has few."""
    contrast = np.linalg.norm(video - np.array(BACKGROUND), axis=-1)
    full = np.linalg.norm(np.subtract(COLOURS[scene.colour], BACKGROUND))
    return (contrast > 0.85 * full).sum() / max(1, (contrast > MIN_CONTRAST / 2).sum())


def lane(video: np.ndarray, scene: Scene) -> float:
    """Where the shape's path lies, across its direction."""
    contrast = np.linalg.norm(video - np.array(BACKGROUND), axis=-1) > MIN_CONTRAST
    _, y, x = np.argwhere(contrast).mean(axis=0)
    return y if DIRECTIONS[scene.direction][0] else x


def judge(made: np.ndarray) -> Result:
    right, lanes = [], []
    for video, scene in zip(made, 2 * SCENES, strict=True):
        seen = read(video)
        right.append(
            (seen.colour, seen.direction) == (scene.colour, scene.direction) and solid(video, scene) > MIN_SOLID
        )
        lanes.append(lane(video, scene))
    first, second = np.reshape(lanes, (2, -1))
    return Result(float(np.mean(right)), float(np.abs(first - second).mean()))


def main(folder: Path) -> dict[str, Result]:
    fit(recipe(folder))
    teacher, student = stock_pipeline(), stock_pipeline(export := folder / "run/export")
    student.scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(export, subfolder="scheduler")
    return {
        f"The teacher in {STEPS} steps": judge(videos(teacher, STEPS, GUIDANCE)),
        "The teacher in 1 step": judge(videos(teacher, 1, GUIDANCE)),
        "The student in 1 step": judge(videos(student, 1, 1.0)),
    }


if __name__ == "__main__":
    for name, result in main(Path(sys.argv[1])).items():
        print(f"{name}: {result.score:.0%} are right and sharp; two seeds' paths lie {result.spread:.1f} pixels apart.")
