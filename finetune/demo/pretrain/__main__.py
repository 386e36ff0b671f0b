"""Train the miniature pipeline from nothing, on one CPU thread."""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanPipeline

from finetune.demo.pretrain import denoiser, text, vae


def pretrain(
    folder: Path, vae_steps: int, denoiser_steps: int, *, clips_per_scene: int = 64, compiled: bool = False
) -> None:
    """Write the pipeline to `folder`. A VAE that an earlier attempt left there is kept."""
    if not (folder / "vae").is_dir():
        torch.manual_seed(0)
        autoencoder = vae.build_vae()
        vae.train_vae(autoencoder, np.random.default_rng(0), vae_steps)
        autoencoder.save_pretrained(folder / "vae")
    pipeline = build_pipeline(AutoencoderKLWan.from_pretrained(folder / "vae"))
    latents = denoiser.encode_clips(pipeline.vae, np.random.default_rng(1), clips_per_scene)
    if compiled:
        for block in pipeline.transformer.blocks:
            block.compile(dynamic=False)
    denoiser.train_denoiser(pipeline, latents, np.random.default_rng(2), denoiser_steps)
    pipeline.save_pretrained(folder)


def build_pipeline(trained: AutoencoderKLWan) -> WanPipeline:
    # A copy, whose weights are not mapped from the file that will be saved over and whose config names no folder.
    autoencoder = vae.build_vae().eval()
    autoencoder.load_state_dict(trained.state_dict())
    torch.manual_seed(1)
    tokenizer = text.build_tokenizer()
    return WanPipeline(
        tokenizer=tokenizer,
        text_encoder=text.build_text_encoder(tokenizer),
        vae=autoencoder,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=denoiser.SHIFT),
        transformer=denoiser.build_denoiser(),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m finetune.demo.pretrain", description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the pipeline")
    parser.add_argument("--vae-steps", type=int, default=3400)
    parser.add_argument("--denoiser-steps", type=int, default=4000)
    parser.add_argument("--compile", action="store_true", help="train a little faster; needs a C++ compiler")
    args = parser.parse_args()
    if (args.folder / "model_index.json").exists():
        parser.error(f"{args.folder} already holds a pipeline. Name a new folder.")
    torch.set_num_threads(1)
    pretrain(args.folder, args.vae_steps, args.denoiser_steps, compiled=args.compile)
