"""Wan's VAE, which SkyReels and the later Cosmos models use too."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, unpatchify
from torch import Tensor

from finetune.core.batch import Tensors
from finetune.core.geometry import Geometry


def geometry(vae: Mapping[str, Any], transformer: Mapping[str, Any], **rest: Any) -> Geometry:
    """From the two configs. `rest` has at least `fps`."""
    time, (frames, rows, columns) = vae["scale_factor_temporal"], transformer["patch_size"]
    space, patch = vae["scale_factor_spatial"], (frames, rows, columns)
    return Geometry(channels=vae["z_dim"], time=time, space=space, patch=patch, frame_step=time, **rest)


def encode(vae: Any, pixels: Tensor) -> Tensors:
    """The normalised posterior of pixels [B,3,F,H,W]."""
    posterior = vae.encode(pixels).latent_dist
    mean, std = _statistics(vae)
    return {"mean": (posterior.mean - mean) / std, "std": posterior.std / std}


@torch.no_grad()
def decode(vae: Any, latents: Tensor) -> Tensor:
    """Normalised latents [1,C,F,H,W] as a video [F,3,H,W] in [0, 1]."""
    mean, std = _statistics(vae)
    video = vae.decode((latents.to(vae.device) * std + mean).to(vae.dtype), return_dict=False)[0]
    return video[0].transpose(0, 1) / 2 + 0.5


@torch.no_grad()
def decode_blocks(vae: Any, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
    """As `decode`, a latent frame at a time. Between them, the decoder keeps each convolution's last inputs."""
    mean, std = _statistics(vae)
    history: list[Any] = [None] * sum(isinstance(module, WanCausalConv3d) for module in vae.decoder.modules())
    first = True
    for block in blocks:
        for frame in vae.post_quant_conv((block.to(vae.device) * std + mean).to(vae.dtype)).split(1, dim=2):
            video = vae.decoder(frame, feat_cache=history, feat_idx=[0], first_chunk=first)
            first = False
            yield unpatchify(video, vae.config.patch_size or 1)[0].clamp(-1, 1).transpose(0, 1) / 2 + 0.5


def _statistics(vae: Any) -> tuple[Tensor, Tensor]:
    mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)
    return mean.view(1, -1, 1, 1, 1), std.view(1, -1, 1, 1, 1)
