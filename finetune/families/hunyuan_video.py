"""HunyuanVideo 1.0 and 1.5, text-to-video."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
from diffusers.pipelines.hunyuan_video1_5.pipeline_hunyuan_video1_5 import format_text_input
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.core.batch import Batch, Tensors
from finetune.core.geometry import Geometry
from finetune.core.tuning import Arguments, FastPath, Redundancy
from finetune.families.base import Family, Parts
from finetune.families.parts import encoders
from finetune.families.parts.shortcuts import trimmed
from finetune.families.requests import SampleRequest
from finetune.weights.source import ModelSource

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
_TEXT_MASKS = ("encoder_attention_mask", "encoder_attention_mask_2")


class _Hunyuan(Family):
    """What both versions share: a VAE with one scale, and text whose padding is masked, and so is not cached."""

    text_components = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")
    tile_vae = True  # These VAEs attend over all of their input, with a dense mask.
    encoding_version = 2
    joint_text = 128  # without most of its padding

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

    def text_bytes(self, caption: str) -> int:
        return 2 * min(self.count_tokens(caption), self.text_length) * self.text_width

    def text_tokens(self, stored: Tensors) -> int:
        return max(len(value) for name, value in stored.items() if name.startswith("prompt_embeds"))

    def tuning(self, model: Any) -> FastPath:
        """Text shares every block's layers and attention with the video, so its padding costs as much as pixels."""
        return FastPath(shorten=_trim_text, forward=_forward, embedders=(model.context_embedder,))


class HunyuanVideo(_Hunyuan):
    cache_name = "finetune.families.hunyuan_video:HunyuanVideo"
    name = "hunyuan-video"
    pipelines: ClassVar = {"t2v": "HunyuanVideoPipeline"}
    text_length = 256
    encoding_version = 3
    lora_targets = _DOUBLE_BLOCKS + _SINGLE_BLOCKS

    def encode_text(self, parts: Parts, caption: str) -> Tensors:
        """Llama reads the caption inside a template, whose own tokens are then cut off."""
        llama, start = parts["text_encoder"], DEFAULT_PROMPT_TEMPLATE["crop_start"]
        text = DEFAULT_PROMPT_TEMPLATE["template"].format(caption)
        tokens = parts["tokenizer"](text, max_length=start + self.text_length, truncation=True, return_tensors="pt")
        layers = llama(tokens.input_ids.to(llama.device), output_hidden_states=True).hidden_states
        pooled = encoders.pooled_clip(parts["tokenizer_2"], parts["text_encoder_2"], caption)
        return {"prompt_embeds": layers[-3][:, start:], "pooled_prompt_embeds": pooled}

    def restore_text(self, stored: Tensors) -> Tensors:
        embeds, mask = _padded(stored["prompt_embeds"], self.text_length)
        return stored | {"prompt_embeds": embeds, "prompt_attention_mask": mask}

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
    cache_name = "finetune.families.hunyuan_video:HunyuanVideo15"
    name = "hunyuan-video-1.5"
    vae_takes_batches = False  # its attention mask takes the batch for the heads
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
        embeds, mask, glyphs, glyph_mask = pipeline.encode_prompt(caption, device=parts["text_encoder"].device)
        return {"prompt_embeds": embeds[:, mask[0].bool()], "prompt_embeds_2": glyphs[:, glyph_mask[0].bool()]}

    def restore_text(self, stored: Tensors) -> Tensors:
        embeds, mask = _padded(stored["prompt_embeds"], self.text_length)
        glyphs, glyph_mask = _padded(stored["prompt_embeds_2"], self._empty_pipeline.tokenizer_2_max_length)
        return {
            "prompt_embeds": embeds,
            "prompt_embeds_mask": mask,
            "prompt_embeds_2": glyphs,
            "prompt_embeds_mask_2": glyph_mask,
        }

    def count_tokens(self, caption: str) -> int:
        stock = self._empty_pipeline
        chat = format_text_input([caption], stock.system_message)[0]
        tokens = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        return len(tokens["input_ids"]) - stock.prompt_template_encode_start_idx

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
        attention_mask: Tensor | None,
        image_rotary_emb: Any,
    ) -> tuple[Tensor, Tensor]:
        if attention_mask is not None:
            attention_mask = F.pad(attention_mask.bool(), (hidden_states.shape[1], 0), value=True)[:, None, None]
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


def _trim_text(arguments: Arguments, redundancy: Redundancy) -> Arguments:
    """Captions of one length, as a single one always is, lose all their padding, and attention then needs no mask."""
    arguments = trimmed(arguments, redundancy, *(name for name in arguments if name.startswith("encoder_")))
    if redundancy.text is None:
        return arguments
    # This waits for the device, once in a pass. Only the mask knows the length of 1.5's second text.
    caption, *glyphs = (_exact_length(arguments[name]) for name in _TEXT_MASKS if name in arguments)
    if not caption or None in glyphs:
        return arguments
    exact = trimmed(arguments, replace(redundancy, text=caption), "encoder_hidden_states", "encoder_attention_mask")
    return exact | {"text_tokens": caption + sum(filter(None, glyphs))}


def _exact_length(mask: Tensor) -> int | None:
    """Of the tokens before the padding, if that is the same in all rows."""
    mask = mask.cpu().bool()
    length = int(mask[0].sum())
    return length if mask[:, :length].all() and not mask[:, length:].any() else None


def _forward(model: Any, text_tokens: int | None = None, **arguments: Any) -> Any:
    """The stock pass always makes masks. With `text_tokens`, hooks take them away again."""
    with ExitStack() as hooks:
        if text_tokens is not None:
            hooks.enter_context(model.context_embedder.token_refiner.register_forward_pre_hook(_unmask_refiner))
            for block in (*model.transformer_blocks, *getattr(model, "single_transformer_blocks", ())):
                hooks.enter_context(block.register_forward_pre_hook(partial(_unmask_block, text_tokens)))
        return type(model).forward(model, **arguments)


def _unmask_refiner(refiner: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    text, time, _ = args
    return text, time, None


def _unmask_block(text_tokens: int, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Version 1.5 has joined its texts by now, with their padding and that of the absent image at the end."""
    tokens, text, time, _, *rest = args
    return tokens, text[:, :text_tokens].contiguous(), time, None, *rest


def _padded(embeds: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """[tokens,D] as [length,D], and its mask."""
    return F.pad(embeds, (0, 0, 0, length - len(embeds))), (torch.arange(length) < len(embeds)).long()
