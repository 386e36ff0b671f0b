"""LTX-Video: text-to-video, and image-to-video from a clean first frame."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from diffusers.models.transformers.transformer_ltx import LTXVideoAttnProcessor
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Batch, Tensors
from finetune.core.geometry import Geometry
from finetune.core.splits import ContextSplit
from finetune.core.tuning import Arguments, FastPath, Redundancy
from finetune.errors import UserError
from finetune.families.base import Family, Parts
from finetune.families.parts.encoders import split_rows
from finetune.families.parts.frame_levels import flow_timesteps, require_first_frame
from finetune.families.parts.schedule import scheduler_shift
from finetune.families.parts.shortcuts import add_gated, fewer_timesteps, scale_and_shift, trimmed
from finetune.families.requests import SampleRequest, to_frames
from finetune.weights.source import ModelSource

# The shift of the first releases. Later ones space their steps in the pipeline, and store no shift at all.
_USUAL_SHIFT = {"base_image_seq_len": 1024, "base_shift": 0.95, "max_image_seq_len": 4096, "max_shift": 2.05}
# Where that line ends. Carried on to 1216x704x121, it reaches 215, and 99.9% of the levels are above 0.9.
_MAX_SHIFT = round(math.exp(_USUAL_SHIFT["max_shift"]), 2)
_MASKED = -10000.0  # what the stock model adds to the scores of padding


class LTX(Family):
    cache_name = "finetune.families.ltx:LTX"
    name = "ltx"
    pipelines: ClassVar = {"t2v": "LTXPipeline", "i2v": "LTXImageToVideoPipeline"}
    text_length = 128
    lora_targets = (
        "transformer_blocks.*.attn?.to_[qkv]",
        "transformer_blocks.*.attn?.to_out.0",
        "transformer_blocks.*.ff.net.0.proj",
        "transformer_blocks.*.ff.net.2",
    )
    takes_frame_levels = takes_first_frame = one_dtype = True
    negative_prompt = "worst quality, inconsistent motion, blurry, jittery, distorted"

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        vae, transformer, scheduler = map(source.config, ("vae", "transformer", "scheduler"))
        if (transformer["patch_size"], transformer["patch_size_t"]) != (1, 1):
            raise UserError(f"{source.path} has a patch size above 1, unlike any LTX-Video release. Use a release.")
        halvings = 2 ** sum(vae["spatio_temporal_scaling"])
        time = vae["temporal_compression_ratio"] or vae["patch_size_t"] * halvings
        self.geometry = Geometry(
            channels=vae["latent_channels"],
            time=time,
            space=vae["spatial_compression_ratio"] or vae["patch_size"] * halvings,
            patch=(1, 1, 1),
            frame_step=time,
            fps=25,
            min_frames=time + 1 if self.task == "i2v" else 1,
        )
        self.fps = self.geometry.fps
        if not scheduler.get("use_dynamic_shifting") and self.process.shift(0) == 1:
            self.process = replace(self.process, shift=scheduler_shift({"use_dynamic_shifting": True, **_USUAL_SHIFT}))

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"objective": {"first_frame": float(self.task == "i2v"), "max_shift": _MAX_SHIFT}}

    def configure(self, recipe: Recipe) -> None:
        self.fps = recipe.data.fps or self.fps
        if self.task == "i2v":
            require_first_frame(recipe.objective)

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        posterior = parts["vae"].encode(pixels).latent_dist
        mean, std = _statistics(parts["vae"])
        return {"mean": (posterior.mean - mean) / std, "std": posterior.std / std}

    def encode_text(self, parts: Parts, caption: str) -> Tensors:
        return self.encode_texts(parts, [caption])[0]

    def encode_texts(self, parts: Parts, captions: Sequence[str]) -> list[Tensors]:
        embeds, mask, *_ = self.assemble(parts).encode_prompt(
            list(captions), do_classifier_free_guidance=False, max_sequence_length=self.text_length
        )
        return split_rows(prompt_embeds=embeds, prompt_attention_mask=mask)

    def text_tokens(self, stored: Tensors) -> int:
        used = stored["prompt_attention_mask"].nonzero()
        return int(used[-1]) + 1 if len(used) else self.text_length

    def build_denoiser(self, name: str) -> nn.Module:
        model: Any = super().build_denoiser(name)
        for block in model.transformer_blocks:
            block.attn2.set_processor(LocalAttention())
        return model

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        return {
            "hidden_states": batch.noisy.flatten(2).transpose(1, 2).to(dtype),
            "timestep": flow_timesteps(batch, self.geometry.patch),
            "encoder_hidden_states": batch.conditions["prompt_embeds"].to(dtype),
            "encoder_attention_mask": batch.conditions["prompt_attention_mask"],
            "return_dict": False,
            **self.positions(batch.noisy),
        }

    def positions(self, latents: Tensor) -> dict[str, Any]:
        """Positions are in seconds and pixels. Latent frame f lies at 8f / fps."""
        frames, height, width = latents.shape[2:]
        scale = (self.geometry.time / self.fps, self.geometry.space, self.geometry.space)
        return {"num_frames": frames, "height": height, "width": width, "rope_interpolation_scale": scale}

    def unpack(self, output: Any, batch: Batch) -> Tensor:
        return output[0].transpose(1, 2).unflatten(2, batch.noisy.shape[2:])

    def tuning(self, model: nn.Module) -> FastPath:
        return _fast_path(model)

    def context_split(self, model: Any) -> ContextSplit:
        """The stock plan, but per-token timesteps are split with their tokens, and the text is not split."""
        tokens = model._cp_plan[""]["hidden_states"]
        inputs = {"hidden_states": tokens, "timestep": replace(tokens, expected_dims=2)}
        return ContextSplit(plan={**model._cp_plan, "": inputs}, heads=model.config.num_attention_heads)

    def call_settings(self) -> dict[str, Any]:
        return {"frame_rate": self.fps}

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        if request.steps < 2:
            raise UserError("LTX-Video's schedule needs at least 2 sampling steps. Raise `validation.steps`.")
        arguments = super().call_arguments(pipeline, request)
        if self.task == "i2v":
            # The stock image-to-video pipeline draws its decoder's noise on the device, and fails on a CPU generator.
            arguments["generator"] = torch.Generator(pipeline.vae.device).manual_seed(request.seed)
        return arguments

    @torch.no_grad()
    def decode(self, pipeline: Any, latents: Tensor) -> Tensor:
        vae = pipeline.vae
        mean, std = _statistics(vae)
        latents = (latents.to(vae.device) * std + mean).to(vae.dtype)
        timestep = latents.new_zeros(1) if vae.config.timestep_conditioning else None
        return to_frames(vae.decode(latents, timestep, return_dict=False)[0][0].transpose(0, 1) / 2 + 0.5)


class LTXCondition(LTX):
    """The pipeline of the later releases. It masks the text encoder's padding, and has positions of its own."""

    cache_name = "finetune.families.ltx:LTXCondition"
    pipelines: ClassVar = {"t2v": "LTXConditionPipeline", "i2v": "LTXConditionPipeline"}
    text_length = 256

    def positions(self, latents: Tensor) -> dict[str, Any]:
        """Latent frame f lies at its first pixel frame: max(0, 8f - 7) / fps."""
        time, space = self.geometry.time, self.geometry.space
        frames, rows, columns = (torch.arange(size, device=latents.device).float() for size in latents.shape[2:])
        seconds = (time * frames + 1 - time).clamp(min=0) * (1 / self.fps)
        grid = torch.stack(torch.meshgrid(seconds, space * rows, space * columns, indexing="ij"))
        return {"video_coords": grid.flatten(1).expand(len(latents), -1, -1)}


class LocalAttention(LTXVideoAttnProcessor):
    """The stock processor, which never exchanges heads: every rank attends to the whole text.

    That saves four exchanges in each block, and the exchange would fail on a mask that has an entry for every head.
    """

    _parallel_config = property(lambda self: None, lambda self, value: None)


def _statistics(vae: Any) -> tuple[Tensor, Tensor]:
    mean, std = vae.latents_mean.float(), vae.latents_std.float() / vae.config.scaling_factor
    return mean.view(1, -1, 1, 1, 1), std.view(1, -1, 1, 1, 1)


def _fast_path(model: Any) -> FastPath:
    """The forward pass with less work: modulation per frame, and text without most of its masked padding."""
    parts = dict.fromkeys(model.transformer_blocks, _block)
    return FastPath(
        shorten=_shorten, forward=_forward, parts=parts, embedders=(model.time_embed, model.caption_projection)
    )


def _shorten(arguments: Arguments, redundancy: Redundancy) -> Arguments:
    return trimmed(
        fewer_timesteps(arguments, redundancy), redundancy, "encoder_hidden_states", "encoder_attention_mask"
    )


def _forward(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    encoder_attention_mask: Tensor,
    return_dict: bool,
    **positions: Any,
) -> tuple[Tensor]:
    """`timestep` is [B], or [B,G] for G groups of tokens."""
    rotary = model.rope(hidden_states, **positions)
    bias = (1 - encoder_attention_mask.to(hidden_states.dtype))[:, None] * _MASKED
    tokens, text = model.proj_in(hidden_states), model.caption_projection(encoder_hidden_states)
    embedded = model.time_embed(timestep.flatten(), batch_size=len(tokens), hidden_dtype=tokens.dtype)
    modulation, time = (part.unflatten(0, (len(tokens), -1)) for part in embedded)
    for block in model.transformer_blocks:
        tokens = block(
            hidden_states=tokens,
            encoder_hidden_states=text,
            temb=modulation,
            image_rotary_emb=rotary,
            encoder_attention_mask=bias,
        )
    shift, scale = (model.scale_shift_table + time[:, :, None]).unbind(2)
    return (model.proj_out(scale_and_shift(model.norm_out(tokens), scale, shift)),)


def _block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    encoder_attention_mask: Tensor | None = None,
) -> Tensor:
    """The tokens are fp32 inside the block, as the norms want them, and are rounded once."""
    tokens, text, dtype = hidden_states.float(), encoder_hidden_states, temb.dtype
    table = block.scale_shift_table + temb.float().unflatten(2, (6, -1))
    shift, scale, gate, ff_shift, ff_scale, ff_gate = table.unbind(2)

    normed = scale_and_shift(block.norm1(tokens), scale, shift).to(dtype)
    tokens = add_gated(tokens, block.attn1(hidden_states=normed, image_rotary_emb=image_rotary_emb), gate)
    tokens = tokens + block.attn2(tokens.to(dtype), encoder_hidden_states=text, attention_mask=encoder_attention_mask)
    normed = scale_and_shift(block.norm2(tokens), ff_scale, ff_shift).to(dtype)
    return add_gated(tokens, block.ff(normed), ff_gate).to(torch.promote_types(dtype, block.scale_shift_table.dtype))
