"""Encoding what a rollout is given, as the cache would hold it for training."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.core.batch import Tensors
from finetune.families.base import Family
from finetune.families.requests import SampleRequest


@dataclass(frozen=True)
class Conditioning:
    """All on the CPU."""

    latents: Tensor  # [1,C,F,H,W]: the video's given frames in their places, and zeros elsewhere
    known: Tensor  # [F] bool: which those are
    conditions: Tensors  # the family's own, each [1,...]
    inputs: Tensors  # the latents of each, [1,C,F,H,W]


@torch.no_grad()
def encode_given(request: SampleRequest, family: Family, device: torch.device) -> Conditioning:
    geometry = family.geometry
    size = geometry.latent_size((request.frames, request.height, request.width))
    latents, known = torch.zeros(geometry.channels, *size), torch.zeros(size[0], dtype=torch.bool)
    stills = {0: request.image, request.frames - 1: request.last_image}
    frames = {at: torch.from_numpy(np.array(still))[None] for at, still in stills.items() if still is not None}
    frames |= request.known
    conditions: Tensors = {}
    inputs: Tensors = {}
    if frames or request.inputs:
        encode = family.media_encoder(device)
        if frames and not family.takes_first_frame:
            # Such a model reads its images from conditions, which the family takes from the ends of a clip.
            clip = frames[0].repeat(request.frames, 1, 1, 1)
            clip[-1] = frames.get(request.frames - 1, frames[0])[0]
            conditions = {name: value for name, value in encode(_scaled(clip)).items() if name not in ("mean", "std")}
            conditions["has_last_image"] = torch.tensor(request.last_image is not None)
        else:
            for at, pixels in frames.items():
                # A later latent frame holds several frames and follows others, so a still is held for two of them.
                held = pixels.repeat(2 * geometry.time + 1, 1, 1, 1) if at else pixels
                encoded = encode(_scaled(held))["mean"][:, -1 if at else 0 :]
                place = slice(geometry.latent_frame(at), geometry.latent_frame(at) + encoded.shape[1])
                latents[:, place], known[place] = encoded, True
        scaled = {name: _scaled(pixels) for name, pixels in request.inputs.items()}
        for name in scaled:
            read = {other: scaled[other] for other in (name, *family.streams[name].reads) if other in scaled}
            encoded_input = dict(family.encode_input(encode, name, read))
            encoded_input.pop("std", None)
            if "mean" in encoded_input:
                inputs[name] = encoded_input.pop("mean")
            conditions |= encoded_input
    return Conditioning(latents[None], known, _batched(conditions), _batched(inputs))


def _scaled(pixels: Tensor) -> Tensor:
    return pixels.permute(3, 0, 1, 2) / 127.5 - 1


def _batched(tensors: Tensors) -> Tensors:
    return {name: tensor[None].cpu() for name, tensor in tensors.items()}
