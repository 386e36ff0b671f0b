"""SkyReels-V2's diffusion-forcing models: a noise level per frame, and attention that can be causal in blocks."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import ceil
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Batch, Tensors
from finetune.core.geometry import Size
from finetune.core.tuning import FastPath
from finetune.errors import UserError
from finetune.families.base import Parts
from finetune.families.parts import wan_block, wan_vae
from finetune.families.parts.umt5 import UMT5Text
from finetune.families.requests import SampleRequest, to_frames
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
    takes_frame_levels = takes_first_frame = True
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
        for key in ("last_frame", "keyframes"):
            if self.block > 1 and getattr(recipe.objective, key):
                raise UserError(
                    f"Attention is causal in blocks of {self.block} latent frames here, so earlier frames would never "
                    f"see a later one. Remove `objective.{key}`, or set `objective.frames_per_timestep: 1`."
                )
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
        return _fast_path(model)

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


class CausalBlocks:
    """What each token of a pass may attend to, in two forms. Both are None where nothing is hidden."""

    def __init__(self, grid: Sequence[int], block: int, device: torch.device) -> None:
        """`grid` counts tokens, (F, H, W), and `block` frames."""
        frames, rows, columns = grid
        self._tokens, self._size, self._device = frames * rows * columns, block * rows * columns, device
        hides = 1 < block < frames  # To the stock model, blocks of one frame mean no mask.
        self.stops = (*range(self._size, self._tokens, self._size), self._tokens) if hides else None

    @cached_property
    def mask(self) -> Tensor | None:
        """[1,1,S,S], for the stock attention."""
        if self.stops is None:
            return None
        blocks = torch.arange(self._tokens, device=self._device) // self._size
        return (blocks[None] <= blocks[:, None])[None, None]


class BlockCausal:
    """Hooks that replace the model's mask. Its weights, its config and its arguments stay the stock ones.

    The stock forward pass raises unless the block size divides the frames. Here the last block may be short, as it is
    for a still, or for the last chunk of a clip. Where the block size does divide them, the mask is the stock one.
    """

    def __init__(self, model: Any) -> None:
        self.trained = self.block = model.config.num_frame_per_block
        model.register_forward_pre_hook(self._hide_block_size)
        model.register_forward_hook(self._restore_block_size, always_call=True)
        model.rope.register_forward_hook(self._attach_mask)
        for block in model.blocks:
            block.register_forward_pre_hook(_detach_mask)

    def _hide_block_size(self, model: Any, args: Any) -> None:
        # A stock call with `causal_block_size` overwrites the config. That holds for sampling, never for training.
        self.block = self.trained if torch.is_grad_enabled() else model.config.num_frame_per_block
        model.register_to_config(num_frame_per_block=1)

    def _restore_block_size(self, model: Any, args: Any, output: Any) -> None:
        model.register_to_config(num_frame_per_block=self.block)

    def _attach_mask(self, rope: Any, args: tuple[Tensor], positions: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
        # The mask travels with the positions, so that a block which is recomputed later gets the same one.
        grid = [size // patch for size, patch in zip(args[0].shape[2:], rope.patch_size, strict=True)]
        return (*positions, CausalBlocks(grid, self.block, args[0].device))


def _detach_mask(block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    tokens, text, modulation, (cos, sin, *causal), mask = args
    return tokens, text, modulation, (cos, sin), causal[0].mask if causal else mask


def _fast_path(model: Any) -> FastPath:
    """With Wan's shortcuts. The stock forward pass repeats each frame's modulation for all its tokens."""
    return FastPath(
        shorten=partial(wan_block.collapsed, model),
        forward=_forward,
        parts=wan_block.stand_ins(model.blocks, _block),
        embedders=(model.condition_embedder,),
    )


def _forward(
    model: Any,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    fps: list[int],
    text_bias: Tensor | None = None,
    **constants: bool,
) -> tuple[Tensor]:
    """`timestep` is [B,F]. The causal blocks come with the positions."""
    cos, sin, causal = model.rope(hidden_states)
    tokens = model.patch_embedding(hidden_states).flatten(2).transpose(1, 2).contiguous()
    time, modulation, text, _ = model.condition_embedder(timestep, encoder_hidden_states)
    if model.config.inject_sample_info:
        rate = torch.full((1,), fps[0], device=tokens.device)
        modulation = modulation + model.fps_projection(model.fps_embedding(rate))
    modulation = modulation.unflatten(-1, (6, -1)).transpose(1, 2)
    for block in model.blocks:
        visible = causal.stops if wan_block.is_stock(block.attn1) else causal.mask
        tokens = block(tokens, text, modulation, (cos, sin), visible, text_bias=text_bias)
    return (wan_block.head(model, tokens, time, hidden_states),)


def _block(block: Any, tokens: Tensor, text: Tensor, modulation: Tensor, *rest: Any, **options: Any) -> Tensor:
    """Here the six parts of the modulation come before the frames."""
    modulation = modulation.transpose(1, 2) if modulation.ndim == 4 else modulation
    return wan_block.block_forward(block, tokens, text, modulation, *rest, **options)
