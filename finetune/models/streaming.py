"""Frozen blocks that live in host memory, and visit the device for their turn in a forward or backward pass."""

import mmap
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn

from finetune.errors import UserError
from finetune.families.base import Family
from finetune.models.quantize import frozen_tensors
from finetune.weights.tensors import Weights


class Residents:
    """The streamed blocks that stay on the device from one training pass to the next.

    A run's denoisers share one of these, and only the denoiser that ran last has blocks on the device.
    """

    def __init__(self, count: Callable[[], int] = int) -> None:
        self._count = count
        self._holder: weakref.ref[_BlockStream] | None = None

    def claim(self, stream: "_BlockStream") -> int:
        """Returns how many blocks it may keep."""
        if self._holder is None or self._holder() is not stream:
            self.release()
            self._holder = weakref.ref(stream)
        return self._count()

    def release(self) -> None:
        """Make room for something else. The next training pass fetches them again."""
        if self._holder and (stream := self._holder()):
            stream.release()


def resident_blocks(count: int, blocks: int) -> set[int]:
    """Which stay. They are spread evenly, so that copies go on while they compute. The first is there in any case."""
    if count >= blocks - 2:  # The other two would take turns in the room that holds them both.
        return set(range(blocks)) if count else set()
    return {blocks - 1 - place * (blocks - 1) // count for place in range(count)}


@contextmanager
def streamed_blocks(
    model: nn.Module, weights: Weights, family: Family, device: torch.device, residents: Residents
) -> Iterator[None]:
    """Load and wrap a meta model inside this. Its blocks' frozen weights are absent until the end, and then streamed.

    So nothing moves them to the device, and DDP neither broadcasts them nor objects to where they lie.
    """
    names = {module: name for name, module in model.named_modules()}
    found = {block: _take_frozen(block) for block in family.blocks(model)}
    yield
    found = {block: taken for block, taken in found.items() if taken}
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    # All of them first: too little memory shows before the long reading, whose scraps would fragment the heap.
    blocks = [BlockWeights([meta for _, _, meta in taken], device, side) for taken in found.values()]
    for taken, packed in zip(found.values(), blocks, strict=True):
        for (owner, attribute, _), tensor in zip(taken, packed.tensors, strict=True):
            tensor.copy_(weights.read(f"{names[owner]}.{attribute}"))
            setattr(owner, attribute, tensor)
    stream = _BlockStream(blocks, residents)
    for index, block in enumerate(found):
        block.register_forward_pre_hook(partial(stream.before_forward, index), prepend=True)
        block.register_forward_hook(partial(stream.after_forward, index), with_kwargs=True)


def _take_frozen(block: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    taken = [(owner, name, tensor) for owner in block.modules() for name, tensor in frozen_tensors(owner)]
    for owner, name, _ in taken:
        setattr(owner, name, None)
    return taken


class _BlockStream:
    """Besides the resident blocks, the device holds the two that are needed next. Between passes it holds the first.

    Each turn states in full what should be there, so a pass that ended in an error leaves nothing to repair.
    """

    def __init__(self, blocks: list["BlockWeights"], residents: Residents) -> None:
        self._blocks, self._residents = blocks, residents
        self._resident: set[int] = set()

    @torch.compiler.disable
    def before_forward(self, index: int, block: nn.Module, args: Any) -> None:
        count, blocks = self._residents.claim(self), len(self._blocks)
        self._resident = resident_blocks(count if block.training else 0, blocks)
        afterwards = reversed(range(blocks)) if torch.is_grad_enabled() else [0]
        self._turn(index, chain(range(index, blocks), afterwards))

    @torch.compiler.disable
    def after_forward(self, index: int, block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            if index and index not in self._resident:
                self._blocks[index].release()
            return
        inputs = [tensor for tensor in _tensors((args, kwargs)) if tensor.requires_grad]
        coming = range(index, -1, -1) if inputs else [index, 0]
        # Autograd runs later operations first, so an output's gradient is due only once later blocks are done.
        # An input that is passed through is due in an earlier block's turn.
        for tensor in _tensors(output):
            if tensor.requires_grad and not any(tensor is given for given in inputs):
                tensor.register_hook(lambda _: self._turn(index, coming))

    def release(self) -> None:
        self._resident = set()
        for packed in self._blocks:
            packed.release()

    def _turn(self, index: int, coming: Iterable[int]) -> None:
        """`coming` are the blocks in the order in which they will be needed, from this one on."""
        visiting = list(dict.fromkeys(one for one in coming if one not in self._resident))[:2]
        for other, packed in enumerate(self._blocks):
            if other not in visiting and other not in self._resident:
                packed.release()
        self._blocks[index].use()
        for other in visiting:
            self._blocks[other].fetch()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


_ALIGNMENT = 512  # bytes, as the device's allocator would give each tensor


class BlockWeights:
    """`tensors` are on the device from `use` to `release`, and otherwise on the host, so they can always be read.

    What autograd saved of them views the device's storage. That is therefore emptied and refilled, never replaced.
    """

    def __init__(self, like: list[Tensor], device: torch.device, side: torch.cuda.Stream | None) -> None:
        *starts, size = accumulate((_round_up(tensor.nbytes, _ALIGNMENT) for tensor in like), initial=0)
        self._host, self._buffer = _host_buffer(size, side), torch.empty(size, dtype=torch.uint8, device=device)
        self._on_host, self._on_device = _views(self._host, like, starts), _views(self._buffer, like, starts)
        self._storage = self._buffer.untyped_storage()
        self._storage.resize_(0)
        self._side, self._arrival = side, torch.cuda.Event() if side else None
        self._fetched = False
        self.tensors = [
            nn.Parameter(view, requires_grad=False) if isinstance(tensor, nn.Parameter) else view.data
            for tensor, view in zip(like, self._on_host, strict=True)
        ]

    def fetch(self) -> None:
        """Start the copy. The host does not wait for it."""
        if self._fetched:
            return
        self._storage.resize_(self._host.nbytes)
        if self._side is None:
            self._buffer.copy_(self._host)
        else:
            # The memory is the computing stream's, and work that is queued there may still be using it.
            self._side.wait_stream(torch.cuda.current_stream(self._side.device))
            with torch.cuda.stream(self._side):
                self._buffer.copy_(self._host, non_blocking=True)
                self._side.record_event(self._arrival)
        self._fetched = True

    def use(self) -> None:
        self.fetch()
        self._await_arrival()
        self._point_at(self._on_device)

    def release(self) -> None:
        if self._storage.nbytes():
            self._fetched = False
            self._point_at(self._on_host)
            self._await_arrival()  # a copy that nobody used must not land in the memory's next owner
            self._storage.resize_(0)

    def _await_arrival(self) -> None:
        if self._side is not None and self._arrival is not None:
            torch.cuda.current_stream(self._side.device).wait_event(self._arrival)

    def _point_at(self, views: list[Tensor]) -> None:
        for tensor, view in zip(self.tensors, views, strict=True):
            tensor.data = view


def _views(buffer: Tensor, like: list[Tensor], starts: list[int]) -> list[Tensor]:
    pairs = zip(like, starts, strict=True)
    return [buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape) for tensor, start in pairs]


def _host_buffer(size: int, side: torch.cuda.Stream | None) -> Tensor:
    """Whole pages, pinned where they lie: torch's pinned allocator would round each size up to a power of two.

    The storage must start on the first of them, since that is the address by which torch tells pinned memory.
    """
    pinned = _round_up(max(size, 1), mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, pinned, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    buffer = memory[:size]
    if side is not None:
        with torch.cuda.device(side.device):
            error = int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), pinned, 0))
        if error:
            raise UserError(
                f"`memory.stream_blocks` could not pin more host memory (CUDA error {error}). Free some, store the "
                "blocks in less with `memory.quantize`, or use `memory.quantize: nf4` without streaming."
            )
        weakref.finalize(buffer, _unpin, memory, buffer.data_ptr(), side).atexit = False
    return buffer


def _unpin(memory: Tensor, address: int, side: torch.cuda.Stream) -> None:
    """Holding `memory` keeps the pages allocated until they are unpinned."""
    side.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
