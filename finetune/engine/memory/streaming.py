"""Frozen blocks that live in host memory, and visit the device for their turn in a forward or backward pass."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from finetune.core.family import Family, Weights
from finetune.engine.memory.quantize import frozen_tensors
from finetune.engine.memory.streaming_parcel import Parcel


@contextmanager
def streamed_blocks(model: nn.Module, weights: Weights, family: Family, device: torch.device) -> Iterator[None]:
    """Load and wrap a meta model inside this. Its blocks' frozen weights are absent until the end, and then streamed.

    So nothing moves them to the device, and DDP neither broadcasts them nor objects to where they lie.
    """
    names = {module: name for name, module in model.named_modules()}
    found = {block: _take_frozen(block) for block in family.blocks(model)}
    yield
    found = {block: taken for block, taken in found.items() if taken}
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    # All of them first: too little memory shows before the long reading, whose scraps would fragment the heap.
    parcels = [Parcel([meta for _, _, meta in taken], device, side) for taken in found.values()]
    for taken, parcel in zip(found.values(), parcels, strict=True):
        for (owner, attribute, _), tensor in zip(taken, parcel.tensors, strict=True):
            tensor.copy_(weights.read(f"{names[owner]}.{attribute}"))
            setattr(owner, attribute, tensor)
    stream = _BlockStream(parcels)
    for index, block in enumerate(found):
        block.register_forward_pre_hook(partial(stream.before_forward, index), prepend=True)
        block.register_forward_hook(partial(stream.after_forward, index), with_kwargs=True)


def _take_frozen(block: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    taken = [(owner, name, tensor) for owner in block.modules() for name, tensor in frozen_tensors(owner)]
    for owner, name, _ in taken:
        setattr(owner, name, None)
    return taken


class _BlockStream:
    """The device holds the block that runs and the one that comes next. Between passes it holds the first.

    Each turn states in full what should be there, so a pass that ended in an error leaves nothing to repair.
    """

    def __init__(self, parcels: list[Parcel]) -> None:
        self._parcels = parcels

    @torch.compiler.disable
    def before_forward(self, index: int, block: nn.Module, args: Any) -> None:
        following = index + 1
        if following == len(self._parcels):
            following = max(index - 1, 0) if torch.is_grad_enabled() else 0
        self._turn(index, following)

    @torch.compiler.disable
    def after_forward(self, index: int, block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            if index:
                self._parcels[index].release()
            return
        inputs = [tensor for tensor in _tensors((args, kwargs)) if tensor.requires_grad]
        following = max(index - 1, 0) if inputs else 0
        # Autograd runs later operations first, so an output's gradient is due only once later blocks are done.
        # An input that is passed through is due in an earlier block's turn.
        for tensor in _tensors(output):
            if tensor.requires_grad and not any(tensor is given for given in inputs):
                tensor.register_hook(lambda _: self._turn(index, following))

    def _turn(self, index: int, following: int) -> None:
        for other, parcel in enumerate(self._parcels):
            if other not in (index, following):
                parcel.release()
        self._parcels[index].use()
        self._parcels[following].fetch()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
