"""Keeping what blocks save for the backward pass in host memory.

A block's activations leave while the next block runs, and return during the next block's backward pass. So the device
holds those of two blocks, and the last block's never move. Whole storages travel, not tensors: the views of one cost
one copy, and come back with the strides that they had, which keeps gradients equal to the bit.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage, nn

from finetune.models.host_pool import Host, OffloadedStorage
from finetune.parallel.shards import is_split, joiner, local

_SMALLEST = 1024  # bytes that are worth a copy
_packing: ContextVar[Callable[[Tensor], "Saved"]] = ContextVar("packing")  # set while an offloaded block runs


def offload_activations(blocks: list[nn.Module], device: torch.device, resident: Callable[[], int] = int) -> None:
    """`blocks` are in the order in which they run. Call it after recomputation and compilation, before the rest.

    `resident` tells how many of the last blocks keep their activations on the device in the pass that is under way.
    """
    offloader = _Offloader(device, lambda: len(blocks) - resident())
    for index, block in enumerate(blocks):
        block.forward = offloader.wrap(block, index)


def is_offloading() -> bool:
    return _packing.get(None) is not None


def save(tensor: Tensor) -> "Saved":
    """Offload a tensor that the running block keeps by other means than autograd's."""
    return _packing.get()(tensor)


class _Call:
    """One forward pass of one block. It lives as long as autograd holds something that it saved."""

    def __init__(self, index: int, before: "_Call | None") -> None:
        self.index = index
        # A block that is not further on than the last one starts another micro-batch.
        self._before = ref(before) if before is not None and before.index < index else None
        # Each is freed after its last use.
        self._offloaded: WeakValueDictionary[int, OffloadedStorage] = WeakValueDictionary()
        self.in_backward = False

    def add(self, offloaded: OffloadedStorage) -> None:
        self._offloaded[id(offloaded)] = offloaded

    def storages(self) -> list[OffloadedStorage]:
        return list(self._offloaded.values())

    def start_backward(self) -> None:
        if self.in_backward:
            return
        self.in_backward = True
        for call in (self, self._before and self._before()):
            for offloaded in reversed(call.storages() if call else []):
                offloaded.fetch()


class Saved:
    """What autograd holds in place of a tensor."""

    def __init__(self, tensor: Tensor, call: _Call) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self._call = call

    def move_to(self, offloaded: OffloadedStorage) -> None:
        assert self.tensor is not None
        part = local(self.tensor)
        self._join, self._dtype = joiner(self.tensor), part.dtype
        self._place = (part.storage_offset(), part.shape, part.stride())
        self._source, self.tensor = offloaded, None
        self._call.add(offloaded)

    def unpack(self) -> Tensor:
        self._call.start_backward()
        if self.tensor is not None:
            return self.tensor
        storage = self._source.receive()
        return self._join(torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._place))


class _Offloader:
    def __init__(self, device: torch.device, count: Callable[[], int]) -> None:
        self._host, self._count = Host.of(device), count
        self._latest: Callable[[], _Call | None] = lambda: None
        # By the identity and version of a storage, so that what many blocks save, such as the text, travels once.
        self._offloaded: WeakValueDictionary[tuple[int, int], OffloadedStorage] = WeakValueDictionary()

    def wrap(self, block: nn.Module, index: int) -> Callable[..., Any]:
        forward = block.forward

        def offloaded(*args: Any, **kwargs: Any) -> Any:
            # The first block that is not offloaded still sends off and fetches what the one before it saved.
            if not torch.is_grad_enabled() or self._count() < max(index, 1):
                return forward(*args, **kwargs)
            return self._run(block, index, lambda: forward(*args, **kwargs))

        return offloaded

    def _run(self, block: nn.Module, index: int, forward: Callable[[], Any]) -> Any:
        before = self._latest()
        leaving = before.storages() if before is not None and not before.in_backward else []
        call = _Call(index, before)
        self._latest = ref(call)
        candidates: list[ref[Saved]] = []

        def pack(tensor: Tensor) -> Saved:
            saved = Saved(tensor, call)
            if index < self._count() and self._can_move(tensor):
                candidates.append(ref(saved))
            return saved

        token = _packing.set(pack)
        try:
            for offloaded in leaving:
                offloaded.send()
            with torch.autograd.graph.saved_tensors_hooks(torch.compiler.disable(pack), _unpack):
                output = forward()
        finally:
            _packing.reset(token)
            for offloaded in leaving:
                offloaded.release()
        self._pack(block, [saved for candidate in candidates if (saved := candidate()) is not None])
        return output

    def _can_move(self, tensor: Tensor) -> bool:
        plain = type(tensor) is Tensor or (is_split(tensor) and not isinstance(tensor, nn.Parameter))
        here = tensor.device.type == self._host.device.type
        return plain and here and tensor.layout == torch.strided and not tensor.is_conj() and not _is_cast(tensor)

    def _pack(self, block: nn.Module, candidates: list[Saved]) -> None:
        """Weights are told by their storage, which compiled code's views of them share too.

        A weight that FSDP2 gathered for a part of the block is either still in place, or its storage is empty again.
        """
        weights = {id(one): one for tensor in chain(block.parameters(), block.buffers()) for one in _storages(tensor)}
        for saved in candidates:
            assert saved.tensor is not None
            part = local(saved.tensor)
            if type(part) is not Tensor or id(storage := part.untyped_storage()) in weights:
                continue
            if storage.nbytes() >= _SMALLEST:
                key = (id(storage), saved.tensor._version)
                offloaded = self._offloaded.get(key)
                if offloaded is None or offloaded.original() is not storage:
                    offloaded = self._offloaded[key] = OffloadedStorage(storage, self._host)
                offloaded.hold()
                saved.move_to(offloaded)


@torch.compiler.disable
def _unpack(saved: Saved) -> Tensor:
    return saved.unpack()


def _is_cast(tensor: Tensor) -> bool:
    """Whether this is autocast's copy of a trained weight, which autocast keeps on the device in any case."""
    node: Any = (tensor if tensor._base is None else tensor._base).grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return False
    return isinstance(getattr(node.next_functions[0][0], "variable", None), nn.Parameter)


def _storages(tensor: Any) -> Iterator[UntypedStorage]:
    """A split or quantised tensor only wraps those that hold its numbers."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _storages(getattr(tensor, name))
    elif isinstance(tensor, Tensor):
        yield tensor.untyped_storage()
