"""Models as another's loop holds them, and the comparison of a saved one with the live one: by what they compute."""

from unittest.mock import patch

import torch
from diffusers import WanPipeline, WanTransformer3DModel
from peft import LoraConfig

from finetune.parallel.gathering import WAIT_SECONDS

TARGETS = ["to_q", "to_v", "ffn.net.2", "proj_out"]


def lora(**options):
    """With B drawn at random, so that the adapter has an effect."""
    return LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": TARGETS, "init_lora_weights": False} | options)


def impatient():
    """Inside this, a rank soon stops waiting for the others to save too."""
    return patch.dict(WAIT_SECONDS, dict.fromkeys(WAIT_SECONDS, 0.05))


def load_denoiser(folder, subfolder="transformer", **options):
    """By stock diffusers, which must find every weight and no other."""
    model, report = WanTransformer3DModel.from_pretrained(
        folder, subfolder=subfolder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def nudge(model):
    """Stands for training: every trainable number moves, and alike however it is sharded."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.mul_(1.1).add_(0.01)
    return model


@torch.no_grad()
def prediction(model, config, device="cpu"):
    source = torch.Generator().manual_seed(0)
    latents = torch.randn(1, config.in_channels, 2, 4, 4, generator=source).to(device)
    text = torch.randn(1, 8, config.text_dim, generator=source).to(device)
    timestep = torch.tensor([500.0], device=device)
    return model(hidden_states=latents, timestep=timestep, encoder_hidden_states=text, return_dict=False)[0].cpu()


def assert_computes(model, expected, base, tolerance=1e-5):
    """`model` predicts `expected`, and the pipeline `base` is far from doing so."""
    untrained = load_denoiser(base)
    assert (prediction(model, model.config) - expected).norm() <= tolerance * expected.norm()
    assert (prediction(untrained, untrained.config) - expected).norm() > 3 * tolerance * expected.norm()


def assert_pipeline_computes(folder, expected, base, tolerance=1e-5):
    saved, original = WanPipeline.from_pretrained(folder), WanPipeline.from_pretrained(base)
    assert type(saved.transformer) is WanTransformer3DModel
    assert_computes(load_denoiser(folder), expected, base, tolerance)
    for name in ("vae", "text_encoder"):
        torch.testing.assert_close(getattr(saved, name).state_dict(), getattr(original, name).state_dict())
