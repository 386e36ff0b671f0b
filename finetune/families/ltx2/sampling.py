"""Driving LTX-2's four stock pipelines from cached text."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers.pipelines.ltx2 import LTX2ReferenceCondition, LTX2VideoCondition
from PIL import Image
from torch import Tensor

from finetune.core.batch import Tensors
from finetune.core.geometry import Geometry
from finetune.families.requests import SampleRequest

# The pipelines read 0 for a setting of the sound as "the video's", which is 0 here too.
_PLAIN = {"guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
_SKIPPED_BLOCK, _RELEASED_BLOCKS = 28, 48


def guidance_settings(guidance: float | None, transformer: Mapping[str, Any]) -> dict[str, Any]:
    """At 1 or less, all four kinds are off for picture and sound. More is the video's CFG, beside the usual rest."""
    if guidance is not None and guidance <= 1:
        return _PLAIN | {f"audio_{name}": value for name, value in _PLAIN.items()}
    settings: dict[str, Any] = {} if guidance is None else {"guidance_scale": guidance}
    if not transformer["perturbed_attn"]:  # the blocks cannot skip their attention, so that pass would change nothing
        return settings | {"stg_scale": 0.0, "audio_stg_scale": 0.0}
    if (blocks := transformer["num_layers"]) != _RELEASED_BLOCKS:
        settings["spatio_temporal_guidance_blocks"] = [blocks * _SKIPPED_BLOCK // _RELEASED_BLOCKS]
    return settings


def frame_conditions(request: SampleRequest, geometry: Geometry, crf: int) -> list[LTX2VideoCondition]:
    """All given frames, in order of time. The pipeline counts in latent frames."""
    stills = {0: request.image, request.frames - 1: request.last_image}
    given = {at: [still] for at, still in stills.items() if still is not None}
    given |= {at: _images(pixels) for at, pixels in request.known.items()}
    return [LTX2VideoCondition(given[at], index=geometry.latent_frame(at), crf=crf) for at in sorted(given)]


def reference_conditions(request: SampleRequest, names: Sequence[str]) -> list[LTX2ReferenceCondition]:
    return [LTX2ReferenceCondition(_images(request.inputs[name])) for name in names if name in request.inputs]


def text_arguments(request: SampleRequest, device: torch.device, dtype: torch.dtype) -> Tensors:
    """As a pipeline from `around_cached_text` takes them."""
    arguments = {}
    for prefix, text in (("", request.text), ("negative_", request.negative)):
        embeds = torch.cat([text["prompt_embeds"], text["audio_prompt_embeds"]], dim=-1)[None].to(device, dtype)
        arguments[f"{prefix}prompt_embeds"] = embeds
        arguments[f"{prefix}prompt_attention_mask"] = torch.ones_like(embeds[..., 0], dtype=torch.int64)
    return arguments


def around_cached_text(pipeline: Any, kind: type, video_width: int) -> Any:
    """A pipeline of this `kind` with the same parts. Its `prompt_embeds` are both connectors' outputs, side by side."""

    def connected(embeds: Tensor, mask: Tensor, padding_side: str) -> tuple[Tensor, Tensor, Tensor]:
        return embeds[..., :video_width].contiguous(), embeds[..., video_width:].contiguous(), mask

    parts = {name: getattr(pipeline, name, None) for name in inspect.signature(kind).parameters}
    other = kind(**parts | {"connectors": connected})
    other.progress_bar = pipeline.progress_bar
    return other


def _images(pixels: Tensor) -> list[Image.Image]:
    return [Image.fromarray(frame) for frame in pixels.numpy()]
