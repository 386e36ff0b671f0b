"""The demo's miniature learns to obey a control video and a last frame. Stock diffusers samples, and pixels judge.

A ball sets out from near the middle in one of four directions. Neither the caption nor the first frame says which.
"""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from diffusers import (
    DiffusionPipeline,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
    WanVACEPipeline,
    WanVACETransformer3DModel,
)
from PIL import Image

from finetune import Recipe, Trainer
from finetune.demo import scorer, shapes
from finetune.demo.lesson import MINIATURE
from tests.support.media import write_frames

pytestmark = [pytest.mark.slow, pytest.mark.full]

HEADINGS = np.array(list(shapes.DIRECTIONS.values()))
CHANCE, UNSEEN, TRAVEL, RADIUS = 1 / len(HEADINGS), 64, 16, 12
SIZE = {"height": shapes.SIDE, "width": shapes.SIDE}


@dataclass
class Journey:
    colour: str
    start: np.ndarray
    heading: int
    aside: np.ndarray  # how far its end is from the usual one of that heading

    @property
    def path(self):
        return np.linspace(self.start, self.start + TRAVEL * HEADINGS[self.heading] + self.aside, shapes.FRAMES)

    @property
    def caption(self):
        return f"a {self.colour} ball"

    def clip(self):
        return self._drawn(shapes.BACKGROUND, "ball", shapes.COLOURS[self.colour], RADIUS)

    def control(self):
        """A white square on black, so that copying it is not enough."""
        return self._drawn((0, 0, 0), "square", (255, 255, 255), 8)

    def _drawn(self, background, shape, colour, radius):
        canvas = np.full((shapes.FRAMES, shapes.SIDE, shapes.SIDE, 3), background, np.float32)
        shapes.paint(canvas, shape, colour, self.path, radius)
        return canvas.round().astype(np.uint8)


def journeys(count, seed):
    rng = np.random.default_rng(seed)
    return [
        Journey(rng.choice(list(shapes.COLOURS)), shapes.SIDE / 2 + rng.uniform(-2, 2, 2), n % 4, rng.uniform(-3, 3, 2))
        for n in range(count)
    ]


def centres(video):
    """The x and y of whatever stands out from the background, in each frame."""
    weights = (np.linalg.norm(video - np.array(shapes.BACKGROUND), axis=-1) > scorer.MIN_CONTRAST) + 1e-9
    places = np.arange(shapes.SIDE) + 0.5
    return np.stack([weights.sum(1) @ places, weights.sum(2) @ places], axis=1) / weights.sum((1, 2))[:, None]


def score(export, given, **repair):
    """Of unseen journeys: the share that end on the asked side, and the share that keep within 4 pixels of the path."""
    pipeline = DiffusionPipeline.from_pretrained(export)
    pipeline.set_progress_bar_config(disable=True)
    vars(pipeline).update(repair)
    sides, paths = [], []
    for seed, journey in enumerate(journeys(UNSEEN, seed=1)):
        settings = {"num_frames": shapes.FRAMES, "num_inference_steps": 4, "guidance_scale": 1.0, **SIZE}
        generator = torch.Generator().manual_seed(seed)
        found = centres(
            255 * pipeline(prompt=journey.caption, generator=generator, **settings, **given(journey)).frames[0]
        )
        sides.append((HEADINGS @ (found[-1] - journey.start)).argmax() == journey.heading)
        paths.append(np.linalg.norm(found - journey.path, axis=1).max() < 4)
    return np.mean(sides), np.mean(paths)


def assert_follows(with_input, withheld):
    print(f"side and path: {with_input} with the input, {withheld} without")
    assert min(with_input) > 0.8
    assert abs(withheld[0] - CHANCE) <= 0.15 and withheld[1] <= CHANCE + 0.15


def train(pipeline, folder, keys):
    pipeline.save_pretrained(folder / "model")
    for number, journey in enumerate(journeys(64, seed=0)):
        write_frames(folder / f"clips/{number}.mp4", journey.clip(), fps=shapes.FPS)
        (folder / f"clips/{number}.txt").write_text(journey.caption)
        if "data.inputs" in keys:
            write_frames(folder / f"clips/{number}.control.mp4", journey.control(), fps=shapes.FPS)
    bucket = {"frames": shapes.FRAMES, **SIZE, "batch_size": 4}
    recipe = Recipe(
        output_dir=folder / "run",
        model={"path": folder / "model"},
        lora=None,
        data={"sources": [folder / "clips"], "buckets": [bucket], "fps": shapes.FPS, "workers": 0},
        optimizer={"lr": 2e-3, "schedule": "linear", "warmup_steps": 20},
        train={"steps": 400, "precision": "fp32", "activation_checkpointing": "none"},
    )
    with Trainer(recipe.with_overrides(keys)) as trainer:
        trainer.fit()
    return folder / "run/export"


def miniature():
    """Its other components, and its denoiser's config and weights."""
    torch.manual_seed(0)
    stock = WanPipeline.from_pretrained(MINIATURE)
    parts = {name: stock.components[name] for name in ("tokenizer", "text_encoder", "vae", "scheduler")}
    return parts, stock.transformer.config, stock.transformer.state_dict()


def test_vace_learns_to_put_the_ball_where_the_control_says(tmp_path):
    parts, config, weights = miniature()
    model = WanVACETransformer3DModel.from_config(config, vace_layers=[0], vace_in_channels=2 * config.in_channels + 64)
    model.load_state_dict(weights, strict=False)
    torch.nn.init.zeros_(model.vace_blocks[0].proj_out.weight)
    export = train(WanVACEPipeline(**parts, transformer=model), tmp_path, {"data.inputs": {"control": "aligned"}})

    def control(journey):
        return {"video": list(map(Image.fromarray, journey.control()))}

    # This pipeline counts the VAE's halvings, and overlooks the miniature's patches.
    assert_follows(*(score(export, given, vae_scale_factor_spatial=8) for given in (control, lambda journey: {})))


def test_image_to_video_learns_to_end_on_the_last_frame(tmp_path):
    parts, config, weights = miniature()
    model = WanTransformer3DModel.from_config(config, in_channels=2 * config.in_channels + 4)
    widened = torch.zeros_like(model.patch_embedding.weight)
    widened[:, : config.in_channels] = weights["patch_embedding.weight"]
    model.load_state_dict(weights | {"patch_embedding.weight": widened})
    export = train(WanImageToVideoPipeline(**parts, transformer=model), tmp_path, {"objective.last_frame": 0.8})

    def first(journey):
        return {"image": Image.fromarray(journey.clip()[0])}

    def both(journey):
        return first(journey) | {"last_image": Image.fromarray(journey.clip()[-1])}

    assert_follows(score(export, both), score(export, first))
