"""SkyReels-V2's diffusion-forcing models: a noise level per frame, and attention that can be causal in blocks."""

import logging
from dataclasses import replace
from math import ceil
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Batch, Tensors
from finetune.core.geometry import Size
from finetune.core.tuning import FastPath
from finetune.families.base import Parts, SampleRequest, to_frames
from finetune.families.parts import wan_vae
from finetune.families.parts.umt5 import UMT5Text
from finetune.families.skyreels import forward
from finetune.families.skyreels.causal import BlockCausal
from finetune.weights.source import ModelSource

log = logging.getLogger(__name__)


class SkyReels(UMT5Text):
    cache_name = "finetune.families.skyreels.family:SkyReels"
    name = "skyreels"
    pipelines: ClassVar = {"t2v": "SkyReelsV2DiffusionForcingPipeline"}
    lora_targets = (
        "blocks.*.attn?.to_[qkv]",
        "blocks.*.attn?.to_out.0",
        "blocks.*.ffn.net.*proj",
        "blocks.*.ffn.net.2",
    )
    takes_frame_levels = takes_first_frame = masks_self_attention = True
    sampling_shift = 8.0

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        transformer = source.config("transformer")
        self.geometry = wan_vae.geometry(source.config("vae"), transformer, fps=24)
        self.fps = self.geometry.fps
        self.block: int = transformer["num_frame_per_block"]  # latent frames that attend to one another

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"objective": {"timesteps": "uniform", "weighting": "bell"}}

    def configure(self, recipe: Recipe) -> None:
        """In the stock pipeline, a block is both the unit of the mask and the frames that share a noise level."""
        chunks = recipe.objective.chunks
        self.fps = recipe.data.fps or self.fps
        self.block = recipe.objective.frames_per_timestep or (chunks.frames if chunks else self.block)
        if chunks and (chunks.context % self.block or chunks.frames % self.block):
            log.warning(
                "Attention is causal in blocks of %d latent frames, and these chunks start inside a block. Rollouts "
                "will match training, but the stock pipeline's long videos will not. To match both, make "
                "`objective.chunks.frames` and `objective.chunks.context` multiples of %d.",
                self.block,
                self.block,
            )

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        return wan_vae.encode(parts["vae"], pixels)

    def build_denoiser(self, name: str) -> nn.Module:
        model: Any = super().build_denoiser(name)
        model.register_to_config(num_frame_per_block=self.block)
        BlockCausal(model)
        return model

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        return {
            "hidden_states": batch.noisy.to(dtype),
            "timestep": 1000 * batch.levels,
            "encoder_hidden_states": batch.conditions["prompt_embeds"].to(dtype),
            "enable_diffusion_forcing": True,
            # An index, not a rate. One is enough for any batch, and more than one crashes the stock model.
            "fps": [0 if self.fps == 16 else 1],
            "return_dict": False,
        }

    def tuning(self, model: nn.Module) -> FastPath:
        return forward.tuning(model)

    def call_settings(self) -> dict[str, Any]:
        return {"causal_block_size": self.block, "fps": self.fps}

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        return super().call_arguments(pipeline, request) | {"prompt": None}

    def call_size(self, size: Size) -> dict[str, int]:
        """In one window, as it was trained. The stock sampler would cut a video of over 97 frames into several."""
        return super().call_size(size) | {"base_num_frames": size[0]}

    def call_frames(self, frames: int) -> int:
        """The stock sampler takes whole blocks only."""
        time = self.geometry.time
        return (ceil(((frames - 1) // time + 1) / self.block) * self.block - 1) * time + 1

    def generate(self, pipeline: Any, request: SampleRequest) -> Tensor:
        return super().generate(pipeline, replace(request, frames=self.call_frames(request.frames)))[: request.frames]

    def decode(self, pipeline: Any, latents: Tensor) -> Tensor:
        return to_frames(wan_vae.decode(pipeline.vae, latents))
