"""A family that only encodes, and shorthands for surveying with it."""

from pathlib import Path

import av
import numpy as np
import torch
from torch.nn.functional import avg_pool2d, max_pool1d

from finetune import Recipe
from finetune.core.audio import AudioGeometry
from finetune.core.geometry import Geometry
from finetune.data import build_cache, survey
from finetune.data.decoding import Request, decode
from finetune.families.base import EncoderIdentity, Family

GEOMETRY = Geometry(channels=3, time=4, space=8, patch=(1, 2, 2), frame_step=4, fps=16)
SOUND = AudioGeometry(sample_rate=32_000, waveform_channels=2, latent_rate=40, channels=1, width=2)
CPU = torch.device("cpu")


class PoolingFamily:
    """Its latents are block averages and its text embeddings are bytes, so a test can read both."""

    geometry, streams, encode_input = GEOMETRY, Family.streams, Family.encode_input
    audio, trains_audio, text_pictures = None, False, Family.text_pictures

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


class SoundingFamily(PoolingFamily):
    """A latent of its sound is each side's peak, so a test can read when there is what."""

    trains_audio = True

    def __init__(self, audio_vae=(), audio=SOUND):
        super().__init__()
        self.audio_vae, self.audio, self.waveforms = tuple(audio_vae), audio, []

    def audio_identity(self):
        return EncoderIdentity(self.audio_vae, {})

    def audio_encoder(self, device):
        self.loaded.append("sound")
        return self.encode_waveform

    def encode_waveform(self, waveform, latents):
        self.waveforms.append(waveform)
        hop = round(self.audio.sample_rate / self.audio.latent_rate)
        return max_pool1d(waveform.abs(), hop, ceil_mode=True).T[None, :latents, :, None]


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
    return build_cache(found, family or PoolingFamily(), found.cache_dir, device=CPU, **options)


def captions(found):
    return {Path(sample.path).name: sample.captions for sample in found.samples}


def reasons(found):
    return {Path(path).name: reason for path, reason in found.skipped}


def pixels_of(found):
    """For each sample, the uint8 frames [F,H,W,3] that the VAE would get."""
    decoded = dict(decode([Request(sample.media, sample.cut) for sample in found.samples], 0))
    return [decoded[index].pixels for index in range(len(found.samples))]


def shown(path, frames=1, height=32, width=32, **data):
    """The frames that one file gives in one bucket."""
    buckets = [{"frames": frames, "height": height, "width": width}]
    found = look(path.parent, [path], buckets=buckets, default_caption="", **data)
    return pixels_of(found)[0].astype(int)


def counting(frames, side=32):
    """Frames that tell their own number, as eight black or white stripes."""
    bits = (np.arange(frames)[:, None] >> np.arange(8)) & 1
    return np.broadcast_to(np.repeat(bits * 255, side // 8, 1)[:, None, :, None], (frames, side, side, 3)).astype(
        np.uint8
    )


def numbers_in(pixels):
    step = pixels.shape[2] // 8
    return ((pixels[:, 0, step // 2 :: step, 0] > 127) @ (1 << np.arange(8))).tolist()


def cut_short(path, keep):
    """Garble all but the first `keep` frames of an MP4, and leave its index whole."""
    with av.open(str(path)) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]
    data = bytearray(path.read_bytes())
    for position, size in packets[keep:]:
        data[position : position + size] = b"\xff" * size
    path.write_bytes(data)
