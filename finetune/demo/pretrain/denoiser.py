"""The miniature's transformer, trained by flow matching on balls and squares."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from finetune.demo import shapes
from finetune.demo.pretrain import text, vae
from finetune.demo.pretrain.descent import descend

SCENES = shapes.scenes(*shapes.KNOWN_SHAPES)
SHIFT = 4.0
BATCH = 32
STOCK_TOKENS, KEPT_TOKENS = 512, 21  # The longest caption has 20 tokens, so the last one kept is always padding.


def build_denoiser() -> WanTransformer3DModel:
    model = WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=24,
        in_channels=vae.CHANNELS,
        out_channels=vae.CHANNELS,
        text_dim=text.WIDTH,
        freq_dim=64,
        ffn_dim=256,
        num_layers=4,
    )
    for block in model.blocks:
        # Rotary positions are the only sign of where a token is. These biases make heads sensitive to them at once.
        nn.init.normal_(block.attn1.to_q.bias, std=0.7)
        nn.init.normal_(block.attn1.to_k.bias, std=0.7)
        for attention in (block.attn1, block.attn2):
            nn.init.constant_(attention.norm_q.weight, 1.5)
            nn.init.constant_(attention.norm_k.weight, 1.5)
    nn.init.zeros_(model.proj_out.weight)
    return model


@torch.no_grad()
def encode_clips(autoencoder: Any, rng: np.random.Generator, per_scene: int) -> Tensor:
    """Normalised latents, [scene,clip,C,F,H,W]. The statistics go into the VAE's config."""
    clips = (vae.as_pixels([scene.draw(rng) for _ in range(per_scene)]) for scene in SCENES)
    latents = torch.stack([torch.cat([autoencoder.encode(x).latent_dist.mean for x in c.split(8)]) for c in clips])
    std, mean = torch.std_mean(latents, dim=(0, 1, 3, 4, 5), keepdim=True)
    autoencoder.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=std.flatten().tolist())
    return (latents - mean) / std


def train_denoiser(pipeline: WanPipeline, latents: Tensor, rng: np.random.Generator, steps: int) -> None:
    def encode(captions: list[str]) -> Tensor:
        return pipeline.encode_prompt(captions, None, False, max_sequence_length=KEPT_TOKENS)[0]

    captions = torch.stack([encode([text.describe(scene, rng) for _ in range(256)]) for scene in SCENES])
    empty = encode([""])
    fold = fold_padding(pipeline.transformer)

    def loss_at(progress: float) -> Tensor:
        scene = torch.randint(len(SCENES), (BATCH,))
        clean = latents[scene, torch.randint(latents.shape[1], (BATCH,))]
        caption = captions[scene, torch.randint(captions.shape[1], (BATCH,))]
        caption = torch.where(torch.rand(BATCH, 1, 1) < 0.1, empty, caption)
        noise = torch.randn_like(clean)
        level = torch.sigmoid(1.2 * torch.randn(BATCH) + math.log(SHIFT))
        noisy = clean.lerp(noise, level.view(-1, 1, 1, 1, 1))
        # At first the padding would drown the words, so it is faded in.
        fold(min(1, progress / 0.2))
        with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):  # the faster, at these lengths
            prediction = pipeline.transformer(noisy, 1000 * level, caption).sample
        return nn.functional.mse_loss(prediction.float(), noise - clean)

    descend(pipeline.transformer, loss_at, steps, lr=3e-3)


def fold_padding(model: WanTransformer3DModel) -> Callable[[float], None]:
    """Make `KEPT_TOKENS` of text stand for the 512 that the stock pipeline pads to.

    Wan attends to its padding. Those tokens are all alike, so one whose score is raised by log(n) acts as n do.
    The returned function sets the share of that raise; at 1 the two are equal.
    """
    bias = torch.zeros(1, 1, 1, KEPT_TOKENS)
    for block in model.blocks:
        block.attn2.register_buffer("padding_bias", bias, persistent=False)
        block.attn2.register_forward_pre_hook(_with_padding_bias)

    def fold(share: float) -> None:
        bias[..., -1] = share * math.log(STOCK_TOKENS - KEPT_TOKENS + 1)

    return fold


def _with_padding_bias(attention: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return *args[:2], attention.padding_bias
