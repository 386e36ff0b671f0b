"""The miniature's VAE: Wan's architecture, compressing 4 times in time and 8 in space."""

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from numpy.typing import NDArray
from torch import Tensor

from finetune.demo import shapes
from finetune.demo.pretrain.descent import descend

CHANNELS = 8
CROP = 32
BATCH = 4


def build_vae() -> AutoencoderKLWan:
    # Folding 2x2 pixels into channels, as Wan 2.2 does, leaves no convolution at full size.
    return AutoencoderKLWan(
        base_dim=16,
        z_dim=CHANNELS,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        is_residual=True,
        patch_size=2,
        in_channels=12,
        out_channels=12,
        latents_mean=[0.0] * CHANNELS,
        latents_std=[1.0] * CHANNELS,
    )


def train_vae(vae: AutoencoderKLWan, rng: np.random.Generator, steps: int) -> None:
    def loss_at(progress: float) -> Tensor:
        # Small clips are cheap. The last steps see whole frames, whose middles are far from any border.
        side, count = (CROP, BATCH) if progress < 0.9 else (shapes.SIDE, BATCH // 2)
        pixels = as_pixels([_clutter(rng, side) for _ in range(count)])
        with torch.autocast("cpu", torch.bfloat16):
            latents = vae.encode(pixels).latent_dist.mean.float()
            # Noise in place of a KL term: it keeps the latents smooth, and the decoder forgives a denoiser's errors.
            spread = latents.std(dim=(0, 2, 3, 4), keepdim=True) * 0.3 * torch.rand(count, 1, 1, 1, 1)
            error = vae.decode(latents + spread * torch.randn_like(latents)).sample.float() - pixels
        return error.abs().mean() + 2 * error.square().mean()

    descend(vae, loss_at, steps, lr=4e-3)
    with torch.no_grad():  # The posterior's variance was not trained: make it negligible.
        vae.quant_conv.weight[CHANNELS:] = 0
        vae.quant_conv.bias[CHANNELS:] = -14


def as_pixels(clips: list[NDArray]) -> Tensor:
    """Clips [F,H,W,3] in 0..255 as [B,3,F,H,W] in -1..1."""
    return torch.from_numpy(np.stack(clips)).permute(0, 4, 1, 2, 3) / 127.5 - 1


def _clutter(rng: np.random.Generator, side: int) -> NDArray[np.float32]:
    """Balls and squares, some inside others, so that the VAE can carry more than the denoiser will know."""
    palette = list(shapes.COLOURS.values())
    background = shapes.BACKGROUND if rng.random() < 0.85 else rng.uniform(10, 245, 3)
    canvas = np.full((shapes.FRAMES, side, side, 3), background, np.float32)
    for _ in range(rng.integers(1, side // 16, endpoint=True)):
        heading = list(shapes.DIRECTIONS.values())[rng.integers(4)] if rng.random() < 0.85 else rng.uniform(-1, 1, 2)
        times = np.arange(shapes.FRAMES) - shapes.FRAMES // 2
        path = rng.uniform(2, side - 2, 2) + np.outer(times, heading) * shapes.SPEED
        colour = palette[rng.integers(4)] if rng.random() < 0.8 else rng.uniform(10, 245, 3)
        radius = rng.uniform(11, 16)
        paint_shape = rng.choice(shapes.KNOWN_SHAPES, p=[0.6, 0.4])
        shapes.paint(canvas, paint_shape, colour, path, radius)
        if rng.random() < 0.35:
            inner = background if rng.random() < 0.7 else rng.uniform(10, 245, 3)
            shapes.paint(canvas, "ball", inner, path + rng.uniform(-2, 2, 2), radius * rng.uniform(0.35, 0.7))
    return canvas
