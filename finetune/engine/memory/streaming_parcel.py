"""One block's frozen weights, packed so that a single copy takes them to the device."""

import mmap
import weakref
from itertools import accumulate

import torch
from torch import Tensor, nn

from finetune.errors import UserError

_ALIGNMENT = 512  # bytes, as the device's allocator would give each tensor


class Parcel:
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
