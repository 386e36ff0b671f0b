"""Activation checkpointing of one block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from finetune.models.offload import Saved, is_offloading, save
from finetune.parallel import workarounds
from finetune.parallel.layout import Layout

_NARROW = 8  # a layer that narrows its input this many times is an adapter's first half
_ATTENTION = ("scaled_dot_product", "flash_attn", "efficient_attention")  # in the names of its operators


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
    """What compiled code keeps is offloaded like any saved tensor. Uncompiled, torch would keep it out of reach."""
    if is_offloading() and get_proxy_mode() is None:
        results: dict[int, Any] = {}
        return _Recording(results), _Replaying(results)
    return create_selective_checkpoint_contexts(_policy)


def _policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if _repays_keeping(operator, args) else CheckpointPolicy.PREFER_RECOMPUTE


def _repays_keeping(operator: Any, args: tuple[Any, ...]) -> bool:
    """Whether the result costs much time for its size."""
    if operator is torch.ops.aten.mm.default:
        return _NARROW * args[1].shape[1] <= args[1].shape[0]
    if not any(kernel in str(operator) for kernel in _ATTENTION):
        return False
    # Attention to a short text has as large a result as self-attention, and is made again in a moment.
    query, key = [one for one in args if isinstance(one, Tensor)][:2]
    return bool(2 * key.numel() > query.numel())


class _Recording(TorchDispatchMode):
    """The forward pass: fills `results` with what repays keeping, by its place among such results."""

    supports_higher_order_operators = True

    def __init__(self, results: dict[int, Any]) -> None:
        super().__init__()
        self._results, self._made = results, list[Any]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if _repays_keeping(operator, args):
            self._made.append((result, _edits(result)))
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        made, self._made = self._made, []
        for place, (result, edits) in enumerate(made):
            if _edits(result) == edits:
                self._results[place] = tree_map_only(Tensor, save, result)


class _Replaying(TorchDispatchMode):
    """The recomputation: hands each of `results` back once, in place of running its operator."""

    supports_higher_order_operators = True

    def __init__(self, results: dict[int, Any]) -> None:
        super().__init__()
        self._results, self._ready, self._place = results, dict[int, Any](), -1

    def __enter__(self) -> Any:
        self._place = -1
        self._ready = {place: tree_map_only(Saved, Saved.unpack, kept) for place, kept in self._results.items()}
        self._results.clear()
        return super().__enter__()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _repays_keeping(operator, args):
            self._place += 1
            if self._place in self._ready:
                return self._ready.pop(self._place)
        return operator(*args, **kwargs or {})


def _edits(result: Any) -> list[int]:
    return [workarounds.edits(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
