"""Teach the demo's miniature model to move a shape as an action says, and score the result from pixels.

From the repository's root: python -m examples.learn_actions outputs/actions
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file

from examples.action_family import ActionEncoder, ActionTransformer
from finetune import Recipe, fit
from finetune.artifacts.video import write_video
from finetune.demo.lesson import MINIATURE
from finetune.demo.scorer import score
from finetune.demo.shapes import DIRECTIONS, FPS, FRAMES, KNOWN_SHAPES, SIDE, Scene, scenes

SCENES = scenes(*KNOWN_SHAPES)


def caption(scene: Scene) -> str:
    """It names no direction, so the model can have that from the actions alone."""
    return f"a {scene.colour} {scene.shape}"


def actions(scene: Scene) -> np.ndarray:
    """[frames, 2]"""
    return np.tile(np.float32(DIRECTIONS[scene.direction]), (FRAMES, 1))


def write_clips(folder: Path) -> None:
    for index, scene in enumerate(SCENES):
        write_video(folder / f"{index:02d}.mp4", scene.draw(np.random.default_rng(index)), FPS)
        (folder / f"{index:02d}.txt").write_text(caption(scene), encoding="utf-8")
        np.save(folder / f"{index:02d}.actions.npy", actions(scene))


def recipe(folder: Path) -> Recipe:
    return Recipe.model_validate(
        {
            "output_dir": folder / "run",
            "model": {"path": MINIATURE, "family": "examples.action_family:ActionWan"},
            "lora": {"rank": 4},
            "data": {
                "sources": [folder / "clips"],
                "extras": {"actions": "per_frame"},
                "buckets": [{"frames": FRAMES, "height": SIDE, "width": SIDE, "batch_size": 4}],
                "fps": FPS,
            },
            "objective": {"shift": 8},  # the direction is settled at high noise
            "optimizer": {"lr": 5e-3, "schedule": "linear"},
            "train": {"steps": 150, "precision": "fp32"},
        }
    )


def load(export: Path) -> WanPipeline:
    """The export in a stock pipeline. It needs the two model classes, and nothing of the trainer."""
    transformer = ActionTransformer.from_pretrained(MINIATURE, subfolder="transformer")
    pipeline = WanPipeline.from_pretrained(MINIATURE, transformer=transformer)
    pipeline.load_lora_weights(export, weight_name="pytorch_lora_weights.safetensors")
    transformer.action_encoder = ActionEncoder(transformer.config.text_dim)
    transformer.load_state_dict(load_file(export / "added_modules.safetensors"), strict=False)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def obedience(pipeline: WanPipeline, *, steer: bool) -> float:
    """The share of videos that move as their scene's actions say. Without `steer`, the model is not told them."""
    given = {"actions": torch.from_numpy(np.stack([actions(scene) for scene in SCENES]))} if steer else None
    videos = pipeline(
        prompt=[caption(scene) for scene in SCENES],
        attention_kwargs=given,
        num_frames=FRAMES,
        height=SIDE,
        width=SIDE,
        num_inference_steps=6,
        guidance_scale=1.0,
        generator=torch.Generator().manual_seed(0),
    ).frames
    return score((videos * 255).round().astype(np.uint8), SCENES).direction


def main(folder: Path) -> tuple[float, float]:
    if not (folder / "run").exists():
        write_clips(folder / "clips")
    fit(recipe(folder))
    pipeline = load(folder / "run" / "export")
    steered, unsteered = obedience(pipeline, steer=True), obedience(pipeline, steer=False)
    print(f"Of {len(SCENES)} videos, {steered:.0%} move as the actions say; with them withheld, {unsteered:.0%} do.")
    return steered, unsteered


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the clips and the run go")
    main(parser.parse_args().folder)
