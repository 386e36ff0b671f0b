"""Block-causal attention for Wan: one attention call for each block of frames, and never a mask.

It is fitted to a stock model from outside. The model then takes one more argument, `causal`, and a subclass or a fast
path needs to know nothing of it: the layout travels to the layers beside the rotary positions.
"""

import logging
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor, nn

from finetune.core.causal import Causal, LayerCache
from finetune.families.parts import wan_block

log = logging.getLogger(__name__)

_THETA = 10000.0  # of Wan's rotary positions


class Blocks(NamedTuple):
    """`Causal`, counted in tokens."""

    size: int
    context: int | None
    clean: int
    commit: bool


def make_causal(model: Any) -> None:
    positions = _Positions(model.rope)
    model.rope.forward = positions.of_pass
    model.register_forward_pre_hook(positions.begin_pass, with_kwargs=True)
    model.register_forward_hook(positions.end_pass, always_call=True)
    for layer, block in enumerate(model.blocks):
        block.attn1.set_processor(BlockCausalAttention())
        block.register_forward_pre_hook(partial(positions.add_cache, layer))


class _Positions:
    """Gives each frame its true place in the video, however far past the stock table that is."""

    def __init__(self, rope: Any) -> None:
        self._rope, self._stock = rope, rope.forward
        self._causal: Causal | None = None
        self._start, self._warned = 0, False

    def begin_pass(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if "causal" not in kwargs and not self._warned:
            log.warning("This model trains causally, but is called as a stock one. `generate` runs it as it trains.")
            self._warned = True
        kwargs = dict(kwargs)
        self._causal, self._start = kwargs.pop("causal", (None, 0))
        return args, kwargs

    def end_pass(self, *call: Any) -> None:
        self._causal = None  # so that the model does not keep a rollout's cache alive

    def of_pass(self, latents: Tensor) -> tuple[Any, ...]:
        if (causal := self._causal) is None:
            return self._stock(latents)
        frames = [*range(causal.clean), *range(latents.shape[2] - causal.clean)]
        width = self._rope.t_dim
        rates = _THETA ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
        angles = torch.outer(torch.tensor(frames, dtype=torch.float64) + self._start, rates).repeat_interleave(2, dim=1)
        tables = []
        for time, one_frame in zip((angles.cos(), angles.sin()), self._stock(latents[:, :, :1]), strict=True):
            tokens = one_frame.shape[1]
            by_token = time.float().to(latents.device, non_blocking=True).repeat_interleave(tokens, dim=0)
            space = one_frame[..., width:].float().repeat(1, len(frames), 1, 1)
            tables.append(torch.cat([by_token[None, :, None], space], dim=-1))
        context = None if causal.context is None else causal.context * tokens
        return *tables, Blocks(causal.frames * tokens, context, causal.clean * tokens, causal.commit)

    def add_cache(self, layer: int, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Outside the block, so that all layers share one compiled graph."""
        if self._causal is None or self._causal.cache is None:
            return None
        if torch.is_grad_enabled():
            raise RuntimeError("A pass with a KV cache cannot be differentiated: recomputing it would read later keys.")
        return *args[:3], (*args[3], self._causal.cache.layers[layer]), *args[4:]


class BlockCausalAttention(WanAttnProcessor):
    def __call__(self, attn: Any, tokens: Tensor, text: None, mask: None, positions: tuple[Any, ...]) -> Tensor:
        query, key, value = wan_block.projected(attn, tokens, positions[:2])
        match positions[2:]:
            case (blocks,):
                mixed = self._by_block(query, key, value, blocks)
            case (blocks, cache):
                mixed = self._after_cache(query, key, value, blocks, cache)
            case _:
                mixed = self._attend(query, key, value)
        return attn.to_out[1](attn.to_out[0](mixed.flatten(2)))

    def _by_block(self, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks) -> Tensor:
        """The clean frames are whole blocks, so one walk covers them and then the clip."""
        mixed = []
        for start in range(0, query.shape[1], blocks.size):
            own = slice(start, start + blocks.size)
            in_clip = blocks.clean > 0 and start >= blocks.clean
            place = start - blocks.clean if in_clip else start
            first = 0 if blocks.context is None else max(0, place - blocks.context)
            if in_clip:
                keys, values = (torch.cat([one[:, first:place], one[:, own]], dim=1) for one in (key, value))
            else:
                keys, values = key[:, first : own.stop], value[:, first : own.stop]
            mixed.append(self._attend(query[:, own], keys, values))
        return torch.cat(mixed, dim=1)

    def _after_cache(self, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, cache: LayerCache) -> Tensor:
        if cache.key is not None and cache.value is not None:
            key, value = torch.cat([cache.key, key], dim=1), torch.cat([cache.value, value], dim=1)
        if blocks.commit and blocks.context != 0:
            kept = slice(None if blocks.context is None else -blocks.context, None)
            cache.key, cache.value = key[:, kept].contiguous(), value[:, kept].contiguous()
        return self._attend(query, key, value)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return dispatch_attention_fn(query, key, value, backend=self._attention_backend)
