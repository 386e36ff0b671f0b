"""Two masks that the stock denoiser has no argument for, both in the attention between picture and sound.

They reach each block as its own arguments, so a block that is recomputed later sees those of its own pass.
"""

from typing import Any

import torch
from diffusers.models.transformers.transformer_ltx2 import LTX2Attention
from torch import Tensor, nn

HEARS = "hears"  # a further argument of the denoiser: bool [B,1,1], False where the video must not hear the sound

Call = tuple[tuple[Any, ...], dict[str, Any]]


def add_masks(model: Any) -> None:
    """A call that has neither `HEARS` nor a mask of keys runs as in the stock model."""
    masks = _Masks()
    model.register_forward_pre_hook(masks.take, with_kwargs=True)
    for block in model.transformer_blocks:
        block.register_forward_pre_hook(masks.hand_on, with_kwargs=True)
        block.audio_to_video_attn.__class__ = MutedAttention


class MutedAttention(LTX2Attention):
    """Its mask is `HEARS`. A muted sample gets zeros, and the weights still get a gradient, which is zero."""

    def forward(self, *args: Any, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        heard = super().forward(*args, **kwargs)
        return heard if attention_mask is None else torch.where(attention_mask, heard, 0)


class _Masks:
    _hears: Tensor | None = None

    def take(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self._hears = kwargs.get(HEARS)
        return args, {name: value for name, value in kwargs.items() if name != HEARS}

    def hand_on(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        added = {} if self._hears is None else {"a2v_cross_attention_mask": self._hears}
        keys = kwargs.get("self_attention_mask")
        if keys is not None and keys.shape[1] == 1:  # tokens that no video token sees are hidden from the sound too
            added["v2a_cross_attention_mask"] = keys
        return args, kwargs | added
