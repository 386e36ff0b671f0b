"""What a family is asked to generate, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from finetune.core.batch import Tensors


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """One video to generate, from text that is already encoded."""

    text: Tensors  # as `Family.restore_text` returns it
    negative: Tensors
    frames: int
    height: int
    width: int
    steps: int
    guidance: float | None = None  # None: the pipeline's default
    shift: float | None = None  # of the sampler's noise levels; None: the checkpoint's
    seed: int = 0
    image: Any = None  # a PIL image, for image-to-video
    last_image: Any = None  # a PIL image of the last frame
    # Pixels are uint8 [F,H,W,3] at the video's size and rate.
    known: Mapping[int, Tensor] = field(default_factory=dict)  # further given frames, by the number of their first
    inputs: Mapping[str, Tensor] = field(default_factory=dict)  # of `data.inputs`
    extras: Tensors = field(default_factory=dict)  # of `data.extras`: [] or [frames,...]


@dataclass(frozen=True)
class Generated:
    """One video, on the CPU."""

    frames: Tensor  # uint8 [F,H,W,3]
    audio: Tensor | None = None  # fp32 [channels,samples] in [-1, 1], from the first frame on
    sample_rate: int | None = None  # the decoder's, which need not be the encoder's


def to_frames(video: Tensor) -> Tensor:
    """[F,3,H,W] in [0, 1] as uint8 [F,H,W,3] on the CPU."""
    return (video.float().clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu()
