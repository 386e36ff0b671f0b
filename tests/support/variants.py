"""A tiny variant as the contract suite handles it: its recipe, its family, and its stock pipeline."""

import inspect
from functools import cached_property

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from finetune import Batch, Recipe
from finetune.families import load_family
from finetune.objectives import build_objective
from tests.support.media import write_frames
from tests.support.tiny import VARIANTS, builder
from tests.support.tiny.contract import Contract

CPU = torch.device("cpu")
CAPTION = '  A red  fox &amp; a cafÃ© sign that says "OPEN"\n'
NEGATIVE = "blurred"


def matrix(usual):
    """All variants as test parameters, of which `make test` runs the `usual` ones."""
    return [pytest.param(name, marks=() if name in usual else pytest.mark.full) for name in VARIANTS]


class Variant:
    def __init__(self, name, folder, overrides=None):
        self.name = name
        self.folder = folder
        self.contract = getattr(builder(name) if name in VARIANTS else None, "contract", Contract())
        self.overrides = self.contract.recipe | (overrides or {})
        recipe = Recipe.model_validate({"output_dir": "unused", "model": {"path": folder}})
        recipe = recipe.with_overrides(self.overrides)
        self.family = load_family(recipe.model)
        self.recipe = recipe.with_defaults(self.family.defaults())
        self.family.configure(self.recipe)
        self.objective = build_objective(self.recipe.objective, self.family.process)

    @cached_property
    def size(self):
        geometry = self.family.geometry
        height, width = geometry.fixed_size or (2 * geometry.multiple[0], 3 * geometry.multiple[1])
        frames = geometry.longest_length(2 * max(geometry.time, geometry.frame_step) + 1)
        return self.contract.size or (frames, height, width)

    @cached_property
    def frames(self):
        """Smooth random uint8 frames [F,H,W,3]."""
        coarse = torch.rand(1, 3, 4, 4, 6, generator=torch.Generator().manual_seed(1))
        return (255 * F.interpolate(coarse, self.size, mode="trilinear")[0]).to(torch.uint8).permute(1, 2, 3, 0)

    @property
    def pixels(self):
        return self.frames.permute(3, 0, 1, 2) / 127.5 - 1

    @property
    def image(self):
        return Image.fromarray(self.frames[0].contiguous().numpy()) if self.family.task == "i2v" else None

    @cached_property
    def media(self):
        return self.family.media_encoder(CPU)(self.pixels)

    @cached_property
    def text_encoder(self):
        return self.family.text_encoder(CPU)

    def text(self, caption=CAPTION):
        return self.family.restore_text(self.text_encoder(caption))

    def denoiser(self, name=None):
        """The denoiser, built and loaded as the trainer does it."""
        name = name or self.family.denoisers[0].name
        model, weights = self.family.build_denoiser(name), self.family.weights(name)
        model.load_state_dict({key: weights.read(key) for key in model.state_dict()})
        return model.eval()

    def load_stock(self, folder=None):
        pipeline = self.family.pipeline_class.from_pretrained(folder or self.folder, **self.contract.load())
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    @cached_property
    def stock(self):
        return self.load_stock()

    def call_stock(self, caption=CAPTION, **arguments):
        """Call the stock pipeline as a user would. Arguments that it does not have are left out."""
        frames, height, width = self.size
        arguments = {
            "prompt": caption,
            "num_frames": frames,
            "height": height,
            "width": width,
            "image": self.image,
            "generator": torch.Generator().manual_seed(3),
            "output_type": "pt",
            "return_dict": False,
            **self.family.call_settings(),
            **arguments,
        }
        known = inspect.signature(self.stock.__call__).parameters
        video = self.stock(**{name: value for name, value in arguments.items() if name in known})[0][0]
        return video if video.ndim == 4 else video[None]

    def batch(self, level=0.6, *, noise=None, clean=None, caption=CAPTION, per_frame=None):
        """The variant's clip at one level, with its first frame given if the recipe says so; or at levels [B,F]."""
        clean = self.media["mean"][None] if clean is None else clean
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(2)) if noise is None else noise
        count, _, frames = clean.shape[:3]
        levels = torch.as_tensor(level, dtype=torch.float32).expand(count, frames).clone()
        given = torch.zeros(count, frames, dtype=torch.bool)
        if first_frame := bool(self.recipe.objective.first_frame):
            levels[:, 0], given[:, 0] = self.contract.given_level, True
        noisy, target = self.objective.corrupt(clean, noise, levels)
        conditions = {name: value for name, value in self.media.items() if name not in ("mean", "std")}
        conditions |= self.text(caption)
        return Batch(
            clean=clean,
            noise=noise,
            noisy=noisy,
            target=target,
            levels=levels,
            given=given,
            mask=torch.ones_like(clean[:, :1]),
            per_frame=first_frame if per_frame is None else per_frame,
            conditions={name: value.expand(count, *value.shape) for name, value in conditions.items()},
        )

    def write_data(self, folder):
        """A folder with the variant's clip, or its still, and its caption."""
        folder.mkdir(parents=True)
        if len(self.frames) == 1:
            Image.fromarray(self.frames[0].contiguous().numpy()).save(folder / "sample.png")
        else:
            # Lossless, since x264's choices at any other quality can differ from one call to the next.
            pixels, fps = self.frames.contiguous().numpy(), int(self.recipe.data.fps)
            write_frames(folder / "sample.mp4", pixels, fps=fps, options={"crf": "0"})
        (folder / "sample.txt").write_text(CAPTION, encoding="utf-8")
        return folder

    def training_recipe(self, folder, overrides=None):
        """A small fp32 run on the variant's clip, with its data and output under `folder`."""
        bucket = dict(zip(("frames", "height", "width"), self.size, strict=True))
        values = {
            "output_dir": folder / "run",
            "model": {"path": self.folder},
            "lora": {"rank": 4, "alpha": 12},
            "data": {"sources": [self.write_data(folder / "data")], "buckets": [bucket]},
            "optimizer": {"lr": 3e-3},
            "train": {"precision": "fp32"},
        }
        return Recipe.model_validate(values).with_overrides(self.overrides | (overrides or {}))

    def predict(self, model, batch):
        return self.family.unpack(model(**self.family.pack(batch, torch.float32)), batch)
