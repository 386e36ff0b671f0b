"""Wan 2.1 and 2.2: text-to-video and image-to-video, with one denoiser or two."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.core.batch import Batch, Tensors
from finetune.core.splits import ContextSplit, PipelineSplit, TensorSplit
from finetune.families.base import DiffusersFamily, Parts, to_frames
from finetune.families.parts import flow, umt5, wan_vae
from finetune.families.source import ModelSource
from finetune.families.wan import splits


class Wan(DiffusersFamily):
    name = "wan"
    pipelines: ClassVar = {"t2v": "WanPipeline"}
    text_length = umt5.LENGTH
    lora_targets = (
        "blocks.*.attn?.to_[qkv]",
        "blocks.*.attn?.to_out.0",
        "blocks.*.ffn.net.0.proj",
        "blocks.*.ffn.net.2",
    )
    takes_frame_levels = takes_first_frame = True

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        self.geometry = wan_vae.geometry(source.config("vae"), source.config("transformer"), fps=16)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"objective": {"timesteps": "logit_normal"}}

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        return wan_vae.encode(parts["vae"], pixels)

    def encode_text(self, parts: Parts, caption: str) -> Tensors:
        return umt5.encode(parts, caption)

    def restore_text(self, stored: Tensors) -> Tensors:
        return umt5.restore(stored)

    def text_settings(self) -> dict[str, Any]:
        return umt5.settings()

    def count_tokens(self, caption: str) -> int:
        return umt5.count_tokens(self.tokenizer, caption)

    def text_bytes(self, caption: str) -> int:
        return 2 * min(self.count_tokens(caption), self.text_length) * self.text_width

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        return {
            "hidden_states": batch.noisy.to(dtype),
            "timestep": flow.timesteps(batch, self.geometry.patch),
            "encoder_hidden_states": batch.conditions["prompt_embeds"].to(dtype),
            "return_dict": False,
        }

    def context_split(self, model: nn.Module) -> ContextSplit:
        return splits.context_split(model)

    def tensor_split(self, model: nn.Module) -> TensorSplit:
        return splits.tensor_split(model)

    def pipeline_split(self, model: nn.Module) -> PipelineSplit:
        return splits.pipeline_split()

    def decode(self, pipeline: Any, latents: Tensor) -> Tensor:
        return to_frames(wan_vae.decode(pipeline.vae, latents))
