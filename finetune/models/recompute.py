"""Activation checkpointing of one block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from finetune.parallel.layout import Layout

_NARROW = 8  # a layer that narrows its input this many times is an adapter's first half


def last_block_mode(mode: str, layout: Layout, *, offloads: bool) -> str:
    """Its backward pass comes first, so it would recompute at once what it has just dropped.

    A pipeline stage has other passes in between. Who asks for `full` or for offloading wants every byte, and the
    compiler can free a recomputed block's tensors a little sooner.
    """
    spare = layout.pipeline == 1 and not offloads
    return "none" if mode == "attention" and spare else mode


def recomputed(forward: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """`forward`, keeping for the backward pass everything (`none`), only its input (`full`), or `attention` too."""
    return partial(call_recomputed, forward, mode)


def call_recomputed(forward: Callable[..., Any], mode: str, /, *args: Any, **kwargs: Any) -> Any:
    if mode == "none" or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    count, names = len(args), tuple(kwargs)

    # Torch looks only at positional tensors: for the device whose generator and autocast to replay, and for what to
    # show to saved-tensor hooks. Many models call their blocks by keyword.
    def by_position(*values: Any) -> Any:
        return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

    if mode == "full":
        return checkpoint(by_position, *args, *kwargs.values(), use_reentrant=False)
    return checkpoint(by_position, *args, *kwargs.values(), use_reentrant=False, context_fn=_keeping_attention)


def _keeping_attention() -> Any:
    return create_selective_checkpoint_contexts(_policy)


def _policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if _repays_keeping(operator, args) else CheckpointPolicy.PREFER_RECOMPUTE


def _repays_keeping(operator: Any, args: tuple[Any, ...]) -> bool:
    """Whether the result costs much time for its size."""
    if operator is torch.ops.aten.mm.default:
        return _NARROW * args[1].shape[1] <= args[1].shape[0]
    name = str(operator)
    return any(kernel in name for kernel in ("scaled_dot_product", "flash_attn", "efficient_attention"))
