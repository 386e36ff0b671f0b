"""A family that only encodes, and shorthands for surveying with it."""

from pathlib import Path

import torch
from torch.nn.functional import avg_pool2d

from finetune import Recipe
from finetune.core.family import EncoderIdentity
from finetune.core.geometry import Geometry
from finetune.data import build_cache, survey

GEOMETRY = Geometry(channels=3, time=4, space=8, patch=(1, 2, 2), frame_step=4, fps=16)
CPU = torch.device("cpu")


class PoolingFamily:
    """Its latents are block averages and its text embeddings are bytes, so a test can read both."""

    geometry = GEOMETRY

    def __init__(self, vae=(), text=(), task="t2v"):
        self.vae, self.text, self.task = tuple(vae), tuple(text), task
        self.loaded, self.pixels, self.captions = [], [], []

    def media_identity(self):
        return EncoderIdentity(self.vae, {})

    def text_identity(self):
        return EncoderIdentity(self.text, {})

    def media_encoder(self, device):
        self.loaded.append("media")
        return self.encode_pixels

    def text_encoder(self, device):
        self.loaded.append("text")
        return self.encode_caption

    def encode_pixels(self, pixels):
        self.pixels.append(pixels)
        mean = avg_pool2d(pixels[:, ::4], 8)
        return {"mean": mean, "std": torch.full_like(mean, 0.1)}

    def encode_caption(self, caption):
        self.captions.append(caption)
        return {"text": torch.tensor(list(caption.encode()), dtype=torch.uint8)}


def recipe_for(home, sources, seed=0, **data):
    if "buckets" not in data and "resolution" not in data:
        data["buckets"] = [{"frames": 9, "height": 32, "width": 32}]
    values = {"model": {"path": "none"}, "output_dir": Path(home) / "run", "seed": seed}
    return Recipe.model_validate(values | {"data": {"sources": sources, "fps": 16, **data}})


def look(home, sources=None, *, geometry=GEOMETRY, dataset=None, **data):
    """Survey `home/clips`, or other sources. Any share of the files may be skipped."""
    recipe = recipe_for(home, sources or [Path(home) / "clips"], **({"max_skipped": 1} | data))
    return survey(recipe, geometry, dataset=dataset)


def fill(found, family=None, **options):
    return build_cache(found, family or PoolingFamily(), found.recipe.cache_dir, device=CPU, **options)


def captions(found):
    return {Path(sample.path).name: sample.captions for sample in found.samples}


def reasons(found):
    return {Path(path).name: reason for path, reason in found.skipped}
