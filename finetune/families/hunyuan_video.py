"""HunyuanVideo 1.0 and 1.5, text-to-video."""

from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
from diffusers.pipelines.hunyuan_video1_5.pipeline_hunyuan_video1_5 import format_text_input
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.core.batch import Batch, Tensors
from finetune.core.family import SampleRequest
from finetune.core.geometry import Geometry
from finetune.families.base import DiffusersFamily, Parts
from finetune.families.parts import encoders
from finetune.families.source import ModelSource

_DOUBLE_BLOCKS = (
    "transformer_blocks.*.attn.to_[qkv]",
    "transformer_blocks.*.attn.to_out.0",
    "transformer_blocks.*.attn.add_[qkv]_proj",
    "transformer_blocks.*.attn.to_add_out",
    "transformer_blocks.*.ff*.net.0.proj",
    "transformer_blocks.*.ff*.net.2",
)
_SINGLE_BLOCKS = (
    "single_transformer_blocks.*.attn.to_[qkv]",
    "single_transformer_blocks.*.proj_mlp",
    "single_transformer_blocks.*.proj_out",
)


class _Hunyuan(DiffusersFamily):
    """What both versions share: two text encoders, and a VAE with one scale."""

    text_components = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")
    tile_vae = True  # These VAEs attend over all of their input, with a dense mask.

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        vae, self.config = source.config("vae"), source.config("transformer")
        self.geometry = Geometry(
            channels=vae["latent_channels"],
            time=vae["temporal_compression_ratio"],
            space=vae["spatial_compression_ratio"],
            patch=(self.config["patch_size_t"], self.config["patch_size"], self.config["patch_size"]),
            frame_step=vae["temporal_compression_ratio"],
            fps=24,
        )

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        return encoders.scaled_posterior(parts["vae"], pixels)


class HunyuanVideo(_Hunyuan):
    name = "hunyuan-video"
    pipelines: ClassVar = {"t2v": "HunyuanVideoPipeline"}
    text_length = 256
    lora_targets = _DOUBLE_BLOCKS + _SINGLE_BLOCKS

    def encode_text(self, parts: Parts, caption: str) -> Tensors:
        """Llama reads the caption inside a template, whose own tokens are then cut off."""
        llama, start = parts["text_encoder"], DEFAULT_PROMPT_TEMPLATE["crop_start"]
        text = DEFAULT_PROMPT_TEMPLATE["template"].format(caption)
        tokens = encoders.padded_tokens(parts["tokenizer"], text, start + self.text_length).to(llama.device)
        layers = llama(tokens.input_ids, attention_mask=tokens.attention_mask, output_hidden_states=True).hidden_states
        return {
            "prompt_embeds": layers[-3][:, start:],
            "prompt_attention_mask": tokens.attention_mask[:, start:],
            "pooled_prompt_embeds": encoders.pooled_clip(parts["tokenizer_2"], parts["text_encoder_2"], caption),
        }

    def count_tokens(self, caption: str) -> int:
        text = DEFAULT_PROMPT_TEMPLATE["template"].format(caption)
        return super().count_tokens(text) - DEFAULT_PROMPT_TEMPLATE["crop_start"]

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        timestep = 1000 * batch.levels[:, 0]
        return {
            "hidden_states": batch.noisy.to(dtype),
            "timestep": timestep,
            "encoder_hidden_states": batch.conditions["prompt_embeds"].to(dtype),
            "encoder_attention_mask": batch.conditions["prompt_attention_mask"],
            "pooled_projections": batch.conditions["pooled_prompt_embeds"].to(dtype),
            # Guidance is distilled into the model. The plain target is what it should answer at a scale of 1.
            "guidance": torch.full_like(timestep, 1000),
            "return_dict": False,
        }


class HunyuanVideo15(_Hunyuan):
    name = "hunyuan-video-1.5"
    pipelines: ClassVar = {"t2v": "HunyuanVideo15Pipeline"}
    text_length = 1000
    lora_targets = _DOUBLE_BLOCKS

    @cached_property
    def _empty_pipeline(self) -> Any:
        """A stock pipeline with no weights, which knows the chat template's message and lengths."""
        with torch.device("meta"):
            vae = self.source.component_class("vae").from_config(self.source.config("vae"))
        return self.assemble({"vae": vae})

    def encode_text(self, parts: Parts, caption: str) -> Tensors:
        """Qwen reads the caption, and ByT5 whatever stands in double quotes, which the model is to write."""
        pipeline = self.assemble({**parts, "vae": self._empty_pipeline.vae})
        encoded = pipeline.encode_prompt(caption, device=parts["text_encoder"].device)
        names = ("prompt_embeds", "prompt_embeds_mask", "prompt_embeds_2", "prompt_embeds_mask_2")
        return dict(zip(names, encoded, strict=True))

    def count_tokens(self, caption: str) -> int:
        stock = self._empty_pipeline
        chat = format_text_input([caption], stock.system_message)[0]
        tokens = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        return len(tokens["input_ids"]) - stock.prompt_template_encode_start_idx

    def text_bytes(self, caption: str) -> int:
        glyphs = self._empty_pipeline.tokenizer_2_max_length * self.config["text_embed_2_dim"]
        return super().text_bytes(caption) + 2 * glyphs

    def build_denoiser(self, name: str) -> nn.Module:
        model: Any = super().build_denoiser(name)
        for block in model.transformer_blocks:
            block.attn.set_processor(MaskedKeys())
        return model

    def unused_modules(self, model: Any) -> tuple[str, ...]:
        """Nothing reads the text that leaves the last block."""
        last = f"transformer_blocks.{len(model.transformer_blocks) - 1}"
        second_time = ("time_embed.timestep_embedder_r",) if self.config["use_meanflow"] else ()
        return (f"{last}.attn.to_add_out", f"{last}.ff_context", *second_time)

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        """The image's channels, its mask and its tokens are all zeros, which is how the model knows the task."""
        latents, text = batch.noisy.to(dtype), batch.conditions
        count, channels, *size = latents.shape
        image_tokens = self._empty_pipeline.vision_num_semantic_tokens
        return {
            "hidden_states": torch.cat([latents, latents.new_zeros(count, channels + 1, *size)], dim=1),
            "timestep": 1000 * batch.levels[:, 0],
            "encoder_hidden_states": text["prompt_embeds"].to(dtype),
            "encoder_attention_mask": text["prompt_embeds_mask"],
            "encoder_hidden_states_2": text["prompt_embeds_2"].to(dtype),
            "encoder_attention_mask_2": text["prompt_embeds_mask_2"],
            "image_embeds": latents.new_zeros(count, image_tokens, self.config["image_embed_dim"]),
            "return_dict": False,
        }

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        arguments = super().call_arguments(pipeline, request)
        arguments.pop("guidance_scale", None)
        return arguments

    def generate(self, pipeline: Any, request: SampleRequest) -> Tensor:
        """This pipeline keeps the guidance scale in a component, not in an argument."""
        stock = pipeline.guider
        if request.guidance is not None:
            pipeline.guider = stock.new(guidance_scale=request.guidance, enabled=True)
        try:
            return super().generate(pipeline, request)
        finally:
            pipeline.guider = stock


class MaskedKeys(HunyuanVideoAttnProcessor2_0):
    """Version 1.0's attention for 1.5's blocks. It masks keys alone, where 1.5's own builds [S,S] masks in each block.

    Only the outputs at padded text differ, and those are never attended to.
    """

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor,
        image_rotary_emb: Any,
    ) -> tuple[Tensor, Tensor]:
        keys = F.pad(attention_mask.bool(), (hidden_states.shape[1], 0), value=True)[:, None, None]
        return super().__call__(attn, hidden_states, encoder_hidden_states, keys, image_rotary_emb)
