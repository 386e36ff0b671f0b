"""A tiny variant as the contract suite handles it: its recipe, its family, and its stock pipeline."""

import inspect
from dataclasses import replace
from functools import cache, cached_property

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from finetune import Batch, Recipe
from finetune.artifacts.video import write_video
from finetune.core.audio import AUDIO
from finetune.core.batch import VIDEO, Stream
from finetune.core.pictures import FIRST_FRAME, LAST_FRAME, illustrated
from finetune.families import load_family
from finetune.families.configuring import configure_family
from finetune.methods.roles import unpack_streams
from finetune.objectives import build_objective
from finetune.objectives.levels import shifted
from tests.support.media import write_frames
from tests.support.tiny import VARIANTS, builder
from tests.support.tiny.contract import Contract

CPU = torch.device("cpu")
CAPTION = '  A red  fox &amp; a cafÃ© sign that says "OPEN"\n'
NEGATIVE = "blurred"
EXACT = {"codec": "libx264rgb", "pix_fmt": "rgb24"}


def contract_of(name):
    return getattr(builder(name) if name in VARIANTS else None, "contract", Contract())


def matrix(usual, names=VARIANTS):
    """Variants as test parameters, of which `make test` runs the `usual` ones."""
    return [pytest.param(name, marks=() if name in usual else pytest.mark.full) for name in names]


def smooth_frames(size, seed, channels=3):
    """Smooth random uint8 frames [F,H,W,3]."""
    coarse = torch.rand(1, channels, 4, 4, 6, generator=torch.Generator().manual_seed(seed))
    frames = (255 * F.interpolate(coarse, size, mode="trilinear")[0]).to(torch.uint8)
    return frames.expand(3, -1, -1, -1).permute(1, 2, 3, 0).contiguous()


def as_pixels(frames):
    return frames.permute(3, 0, 1, 2) / 127.5 - 1


def as_images(frames):
    return [Image.fromarray(frame) for frame in frames.numpy()]


def sample_of(batch, index):
    return replace(batch.map(lambda tensor: tensor[index : index + 1]), silent=batch.silent[index : index + 1])


class Variant:
    def __init__(self, name, folder, overrides=None):
        self.name = name
        self.folder = folder
        self.contract = contract_of(name)
        self.overrides = self.contract.recipe | (overrides or {})
        recipe = Recipe.model_validate({"output_dir": "unused", "model": {"path": folder}})
        recipe = recipe.with_overrides(self.overrides)
        self.family = load_family(recipe.model)
        self.recipe = recipe.with_defaults(self.family.defaults())
        configure_family(self.family, self.recipe)
        self.objective = build_objective(self.recipe.objective, self.family.process)

    @cached_property
    def size(self):
        geometry = self.family.geometry
        height, width = geometry.fixed_size or (2 * geometry.multiple[0], 3 * geometry.multiple[1])
        frames = geometry.longest_length(2 * max(geometry.time, geometry.frame_step) + 1)
        return self.contract.size or (frames, height, width)

    @cached_property
    def frames(self):
        return smooth_frames(self.size, 1)

    @property
    def pixels(self):
        return as_pixels(self.frames)

    @property
    def image(self):
        return Image.fromarray(self.frames[0].contiguous().numpy()) if self.family.task == "i2v" else None

    @property
    def last_image(self):
        takes = self.family.takes_last_image and self.recipe.objective.last_frame
        return as_images(self.frames)[self.contract.last_image] if takes else None

    @cached_property
    def inputs(self):
        """uint8 frames of each of `data.inputs`. A mask is grey, and has soft edges that move."""
        sizes = {"aligned": self.size, "free": (1, *self.size[1:])}
        return {
            name: smooth_frames(sizes[kind], seed, channels=1 if name == "edit_mask" else 3)
            for seed, (name, kind) in enumerate(self.recipe.data.inputs.items(), 10)
        }

    @property
    def sampling_inputs(self):
        """A model that was trained to inpaint its clips is given the clip to edit as its control."""
        return {"control": self.frames} | self.inputs if "edit_mask" in self.inputs else self.inputs

    @cached_property
    def waveform(self):
        """The clip's soundtrack, [channels,samples]: a rising tone over noise, which is another in each channel."""
        geometry = self.family.audio
        seconds = torch.arange(geometry.samples(self.size[0], self.recipe.data.fps)) / geometry.sample_rate
        pitches = 300 * torch.arange(1, geometry.waveform_channels + 1)[:, None]
        tones = torch.sin(2 * torch.pi * pitches * (seconds + seconds**2))
        return 0.5 * tones + 0.05 * torch.randn(tones.shape, generator=torch.Generator().manual_seed(5))

    @cached_property
    def audio(self):
        latents = self.family.audio.latents(self.size[0], self.recipe.data.fps)
        return self.family.audio_encoder(CPU)(self.waveform, latents)

    @cached_property
    def media_encoder(self):
        return self.family.media_encoder(CPU)

    @cached_property
    def media(self):
        return self.media_encoder(self.pixels)

    @cached_property
    def encoded_inputs(self):
        pixels = {name: as_pixels(frames) for name, frames in ({VIDEO: self.frames} | self.inputs).items()}
        encoded = {}
        for name in self.inputs:
            read = {other: pixels[other] for other in (name, *self.family.streams[name].reads) if other in pixels}
            encoded[name] = self.family.encode_input(self.media_encoder, name, read)
        return encoded

    @cached_property
    def text_encoder(self):
        return self.family.text_encoder(CPU)

    @cached_property
    def text(self):
        """A function from a caption to its conditions, with the pictures that the text encoder reads."""
        given = {FIRST_FRAME: self.frames[:1], LAST_FRAME: self.frames[-1:]} | self.inputs
        pictures = [given[name][0].numpy() for name in self.family.text_pictures[-1]]
        encode = cache(self.text_encoder)
        return lambda caption=CAPTION: self.family.restore_text(encode(illustrated(caption, pictures)))

    def denoiser(self, name=None):
        """The denoiser, built and loaded as the trainer does it."""
        name = name or self.family.denoisers[0].name
        model, weights = self.family.build_denoiser(name), self.family.weights(name)
        model.load_state_dict({key: weights.read(key) for key in model.state_dict()})
        return model.eval()

    def load_stock(self, folder=None):
        if self.contract.stock:
            return self.contract.stock(folder or self.folder)
        pipeline = self.family.pipeline_class.from_pretrained(folder or self.folder, **self.contract.load())
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    @cached_property
    def stock(self):
        return self.load_stock()

    def call_stock(self, caption=CAPTION, **arguments):
        return self.call_stock_with_audio(caption, **arguments)[0]

    def call_stock_with_audio(self, caption=CAPTION, **arguments):
        """Call the stock pipeline as a user would. Arguments that it does not have are left out."""
        frames, height, width = self.size
        arguments = {
            "prompt": caption or self.contract.empty_prompt,
            "num_frames": frames,
            "height": height,
            "width": width,
            **(self.contract.arguments or Variant._conditioning_arguments)(self),
            "generator": torch.Generator().manual_seed(3),
            "output_type": "pt",
            "return_dict": False,
            **self.family.call_settings(),
            **arguments,
        }
        if "num_inference_steps" in arguments:
            arguments["num_inference_steps"] += self.contract.extra_steps
        modular = self.family.source.is_modular
        known = self.stock.blocks.input_names if modular else inspect.signature(self.stock.__call__).parameters
        arguments = {name: value for name, value in arguments.items() if name in known}
        if modular:
            state = self.stock(**arguments)
            output = state.get("videos"), state.get("audio")
        else:
            output = self.stock(**arguments)
        video = output[0][0]
        return video if video.ndim == 4 else video[None], output[1][0] if self.family.audio else None

    def _conditioning_arguments(self):
        if not self.inputs:
            return {"image": self.image, "last_image": self.last_image}
        images = {name: as_images(frames) for name, frames in self.inputs.items()}
        video, mask = images.pop("control", None), images.pop("edit_mask", None)
        if mask and not video:
            clip, mask = (frames.permute(0, 3, 1, 2)[None] / 255 for frames in (self.frames, self.inputs["edit_mask"]))
            video = torch.where(mask > 0.5, 0.5, clip)
        return {"video": video, "mask": mask, "reference_images": [image for (image,) in images.values()] or None}

    def batch(self, level=0.6, *, noise=None, clean=None, caption=CAPTION, per_frame=None, silent=None):
        """The variant's clip at one level, with its first frame given if the recipe says so; or at levels [B,F].

        `noise` is the video's, or a dict of it by stream. `silent` says of each sample whether it lacks its sound.
        """
        noises = noise if isinstance(noise, dict) else {VIDEO: noise}
        noise = noises[VIDEO]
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
        if self.last_image is not None:
            conditions["has_last_image"] = torch.tensor(True)
        streams = {}
        for name, encoded in self.encoded_inputs.items():
            conditions |= {part: value for part, value in encoded.items() if part not in ("mean", "std")}
            if "mean" in encoded:
                streams[name] = self._stream(name, encoded["mean"], levels[:, -1:], noises.get(name))
        if self.contract.conditions:
            conditions |= self.contract.conditions(self, caption)
        if self.family.trains_audio:
            silent = silent or (False,) * count
            streams[AUDIO] = self._sound(levels[:, -1:], noises.get(AUDIO), silent)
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
            streams=streams,
            silent=silent or (),
        )

    def _stream(self, name, latents, level, noise):
        clean, scored = latents.expand(len(level), *latents.shape), self.family.streams[name].scored
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(4)) if noise is None else noise
        levels = level.repeat(1, clean.shape[2]) * scored
        noisy, target = self.objective.corrupt(clean, noise, levels)
        mask = torch.full_like(clean[:, :1], scored)
        return Stream(clean=clean, noise=noise, noisy=noisy, target=target, levels=levels, given=levels == 0, mask=mask)

    def _sound(self, level, noise, silent):
        heard = torch.tensor([not one for one in silent]).view(-1, 1, 1, 1, 1)
        clean = self.audio * heard
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(6)) if noise is None else noise
        levels = shifted(level, self.family.audio.shift).repeat(1, clean.shape[2])
        noisy, target = self.objective.corrupt(clean, noise, levels)
        given, mask = torch.zeros_like(levels, dtype=torch.bool), torch.ones_like(clean[:, :1]) * heard
        return Stream(clean=clean, noise=noise, noisy=noisy, target=target, levels=levels, given=given, mask=mask)

    def write_data(self, folder):
        """A folder with the variant's clip, or its still, with its caption and its inputs."""
        folder.mkdir(parents=True)
        if sound := self.family.audio:
            fps, rate = self.recipe.data.fps, sound.sample_rate
            write_video(folder / "sample.mp4", self.frames, fps, audio=self.waveform, sample_rate=rate)
        else:
            self._write(folder, "sample", self.frames)
        for name, frames in self.inputs.items():
            self._write(folder, f"sample.{name}", frames)
        (folder / "sample.txt").write_text(CAPTION, encoding="utf-8")
        return folder

    def write_prompt_files(self, folder):
        """The settings of a validation prompt that name files, besides its image."""
        settings = {}
        if self.last_image is not None:
            settings["last_image"] = self._write(folder, "last_frame", self.frames[-1:])
        if self.inputs:
            settings["inputs"] = {
                name: self._write(folder, name, one, **EXACT) for name, one in self.sampling_inputs.items()
            }
        return settings

    def _write(self, folder, stem, frames, **format):
        if len(frames) == 1:
            as_images(frames)[0].save(folder / f"{stem}.png")
            return folder / f"{stem}.png"
        # Lossless, since x264's choices at any other quality can differ from one call to the next.
        return write_frames(
            folder / f"{stem}.mp4", frames.numpy(), fps=int(self.recipe.data.fps), options={"crf": "0"}, **format
        )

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
        return self.predict_streams(model, batch)[VIDEO]

    def predict_streams(self, model, batch):
        if len(batch.noisy) > 1 and not self.family.takes_batches:
            each = [self.predict_streams(model, sample_of(batch, index)) for index in range(len(batch.noisy))]
            return {name: torch.cat([one[name] for one in each]) for name in each[0]}
        return unpack_streams(self.family, model(**self.family.pack(batch, torch.float32)), batch)
