"""FLUX.1, on stills: each is a clip of one frame."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.config.model import ModelSettings
from finetune.core.batch import Batch, Tensors
from finetune.core.geometry import Geometry
from finetune.core.splits import ContextSplit, TokenStream
from finetune.families.base import Family, Parts
from finetune.families.parts import encoders
from finetune.families.requests import SampleRequest
from finetune.weights.source import ModelSource

_PATCH = 2  # The pipeline cuts the patches, so the transformer's config does not know their size.


class Flux(Family):
    cache_name = "finetune.families.flux:Flux"
    name = "flux"
    pipelines: ClassVar = {"t2v": "FluxPipeline"}
    text_components = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")  # CLIP, then T5
    text_length = joint_text = 512
    lora_targets = (
        "*transformer_blocks.*.attn.to_[qkv]",
        "transformer_blocks.*.attn.to_out.0",
        "transformer_blocks.*.attn.add_[qkv]_proj",
        "transformer_blocks.*.attn.to_add_out",
        "transformer_blocks.*.ff*.net.0.proj",
        "transformer_blocks.*.ff*.net.2",
        "single_transformer_blocks.*.proj_mlp",
        "single_transformer_blocks.*.proj_out",
    )
    one_dtype = True

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        vae, self.config = source.config("vae"), source.config("transformer")
        self.geometry = Geometry(
            channels=vae["latent_channels"],
            time=1,
            space=2 ** (len(vae["block_out_channels"]) - 1),
            patch=(1, _PATCH, _PATCH),
            frame_step=1,
            fps=1,
            max_frames=1,
        )

    def defaults(self) -> dict[str, Any]:
        defaults = super().defaults()
        return defaults | {"data": defaults["data"] | {"resolution": 1024}}

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        posterior = encoders.scaled_posterior(parts["vae"], pixels[:, :, 0], parts["vae"].config.shift_factor)
        return {name: value[:, :, None] for name, value in posterior.items()}

    def encode_text(self, parts: Parts, caption: str) -> Tensors:
        return self.encode_texts(parts, [caption])[0]

    def encode_texts(self, parts: Parts, captions: Sequence[str]) -> list[Tensors]:
        embeds = encoders.unmasked_t5(parts["tokenizer_2"], parts["text_encoder_2"], list(captions), self.text_length)
        pooled = encoders.pooled_clip(parts["tokenizer"], parts["text_encoder"], list(captions))
        return encoders.split_rows(prompt_embeds=embeds, pooled_prompt_embeds=pooled)

    @cached_property
    def tokenizer(self) -> Any:
        return self.source.load("tokenizer_2")

    @cached_property
    def text_width(self) -> int:
        return self.config["joint_attention_dim"]

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        patches, level = F.pixel_unshuffle(batch.noisy[:, :, 0], _PATCH), batch.levels[:, 0]
        axes = (torch.arange(size, device=level.device).float() for size in (1, *patches.shape[2:]))
        return {
            "hidden_states": patches.flatten(2).transpose(1, 2).to(dtype),
            "timestep": level,
            "encoder_hidden_states": batch.conditions["prompt_embeds"].to(dtype),
            "pooled_projections": batch.conditions["pooled_prompt_embeds"].to(dtype),
            # Guidance is distilled into [dev]. The plain target is what it should answer at a scale of 1.
            "guidance": torch.ones_like(level) if self.config["guidance_embeds"] else None,
            "img_ids": torch.cartesian_prod(*axes),
            "txt_ids": level.new_zeros(self.text_length, 3),
            "joint_attention_kwargs": {},
            "return_dict": False,
        }

    def unpack(self, output: Any, batch: Batch) -> Tensor:
        patches = output[0].transpose(1, 2).unflatten(2, (batch.noisy.shape[3] // _PATCH, -1))
        return F.pixel_shuffle(patches, _PATCH)[:, :, None]

    def context_split(self, model: Any) -> ContextSplit:
        joined = ("text", "image")
        return ContextSplit(
            plan=model._cp_plan,
            heads=model.config.num_attention_heads,
            streams={"image": TokenStream("hidden_states", "proj_out"), "text": TokenStream("encoder_hidden_states")},
            attention={"*.attn": (joined, joined)},
        )

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        arguments = super().call_arguments(pipeline, request)
        del arguments["num_frames"]
        return arguments
