"""The denoiser's two sequences, and where in space and time each of their tokens lies.

Coordinates are [B,axes,S,2]: for each axis, the start and the end of a token's cell, in seconds and pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.core.audio import AudioGeometry
from finetune.core.geometry import Geometry

MELS_PER_LATENT = 4  # along time and along the bands: a constant of the audio VAE's class


@dataclass(frozen=True)
class Tokens:
    """A part of the video's sequence."""

    values: Tensor  # [B,S,C]
    levels: Tensor  # [B,S]
    coords: Tensor  # [B,3,S,2]
    real: Tensor | None = None  # [B,S] bool, where some only fill a place


def clip_tokens(latents: Tensor, levels: Tensor, geometry: Geometry, fps: float, downscale: int = 1) -> Tokens:
    """Latents [B,C,F,H,W] at levels [B,F]. A `downscale`d clip is stretched over the video's area."""
    spans = _causal_spans(latents.shape[2], geometry.time, latents.device) / fps
    return _tokens(latents, levels, spans.expand(len(latents), -1, -1), geometry.space * downscale)


def keyframe_tokens(
    stills: Tensor, chosen: Tensor, places: int, geometry: Geometry, fps: float, *, always_full: bool
) -> Tokens:
    """The `chosen` latent frames, [B,F] bool, in order and each as the still that it opens with.

    `stills` holds those of a clip's last latent frames. Every sample has the same number of `places`, so that no
    shape depends on a draw.
    """
    order = chosen.logical_not().byte().argsort(dim=1, stable=True)[:, :places]
    among_stills = (order - (chosen.shape[1] - stills.shape[2])).clamp(min=0)
    picked = stills.take_along_dim(among_stills[:, None, :, None, None], dim=2)
    start = _causal_spans(chosen.shape[1], geometry.time, stills.device)[order, 0]
    spans = torch.stack([start, start + 1], dim=-1) / fps
    real = None if always_full else chosen.gather(1, order)
    return _tokens(picked, torch.zeros_like(start), spans, geometry.space, real)


def joined(parts: Sequence[Tokens]) -> Tokens:
    values = torch.cat([part.values for part in parts], dim=1)
    levels = torch.cat([part.levels for part in parts], dim=1)
    coords = torch.cat([part.coords for part in parts], dim=2)
    if all(part.real is None for part in parts):
        return Tokens(values, levels, coords)
    masks = [torch.ones_like(part.levels, dtype=torch.bool) if part.real is None else part.real for part in parts]
    # On an H100, cuDNN's masked attention can give NaN gradients if the keys number 64 more than a multiple of 128.
    more = (0, 64 if levels.shape[1] % 128 == 64 else 0)
    real = F.pad(torch.cat(masks, dim=1), more)
    return Tokens(F.pad(values, (0, 0, *more)), F.pad(levels, more), F.pad(coords, (0, 0, *more)), real)


def audio_tokens(latents: Tensor, audio: AudioGeometry) -> tuple[Tensor, Tensor]:
    """Latents [B,C,T,M,1] as tokens [B,T,C*M] and their coordinates. The denoiser needs one, even where T is 0."""
    values = latents.transpose(1, 2).flatten(2)
    values = F.pad(values, (0, 0, 0, max(0, 1 - values.shape[1])))
    spans = _causal_spans(values.shape[1], MELS_PER_LATENT, latents.device) / (MELS_PER_LATENT * audio.latent_rate)
    return values, spans.expand(len(values), 1, -1, -1)


def _causal_spans(count: int, step: int, device: torch.device) -> Tensor:
    """[count,2]. The first latent holds one frame, and each later one holds `step`."""
    ends = step * torch.arange(count, device=device, dtype=torch.float32) + 1
    return torch.stack([(ends - step).clamp(min=0), ends], dim=-1)


def _tokens(latents: Tensor, levels: Tensor, seconds: Tensor, cell: int, real: Tensor | None = None) -> Tokens:
    """`levels` and `real` are [B,F], and `seconds` is [B,F,2]."""
    height, width = latents.shape[3:]
    edges = cell * torch.arange(max(height, width) + 1, device=latents.device, dtype=torch.float32).unfold(0, 2, 1)
    axes = torch.broadcast_tensors(seconds[:, :, None, None], edges[:height, None], edges[:width])
    return Tokens(
        latents.flatten(2).transpose(1, 2),
        levels.repeat_interleave(height * width, dim=1),
        torch.stack(axes, dim=1).flatten(2, 4),
        None if real is None else real.repeat_interleave(height * width, dim=1),
    )
