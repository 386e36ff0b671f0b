"""Moving storages between a device and reused host memory, beside the computation. The host never waits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar
from weakref import WeakValueDictionary, finalize, ref

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from finetune.errors import UserError

_PAGE = 1 << 25  # bytes; a power of two, since torch rounds pinned memory up to one
_ALIGNMENT = 512


class _Lease:
    """A page in use. It is free again once no storage refers to this."""

    def __init__(self, page: Tensor) -> None:
        self.page, self.used = page, 0


Piece = tuple[Tensor, _Lease]


class Host:
    """Pages of one size, so that any shape reuses the memory of any other, and one stream for all copies.

    With one stream, a page can be reused at once: the copies into it queue behind those out of it.
    """

    _hosts: ClassVar[WeakValueDictionary[torch.device, "Host"]] = WeakValueDictionary()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._module: Any = torch.get_device_module(device)
        if not hasattr(self._module, "Stream"):
            raise UserError(f"`memory.offload_activations` needs streams, which {device.type} lacks. Remove the key.")
        self._stream = self._module.Stream() if device.type == "cpu" else self._module.Stream(device)
        self._free: list[Tensor] = []
        self._open: Callable[[], _Lease | None] = lambda: None
        self.reserved = 0  # bytes

    @classmethod
    def of(cls, device: torch.device) -> "Host":
        """Two experts never train at once, so they share their pages."""
        return cls._hosts.get(device) or cls._hosts.setdefault(device, cls(device))

    def allocate(self, size: int) -> list[Piece]:
        pieces = []
        while size > 0:
            lease = self._open()
            if lease is None or lease.used >= len(lease.page):
                lease = _Lease(self._free.pop() if self._free else self._new_page())
                finalize(lease, self._free.append, lease.page)
                self._open = ref(lease)
            piece = lease.page[lease.used : lease.used + size]
            lease.used += -(-len(piece) // _ALIGNMENT) * _ALIGNMENT
            size -= len(piece)
            pieces.append((piece, lease))
        return pieces

    def copy(self, storage: UntypedStorage, pieces: list[Piece], *, to_host: bool) -> Callable[[], None]:
        """Start once the work queued so far is done. What is returned makes later work wait for the copy."""
        parts = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage).split([len(p) for p, _ in pieces])
        with self._beside() as main:
            for part, (piece, _) in zip(parts, pieces, strict=True):
                target, source = (piece, part) if to_host else (part, piece)
                target.copy_(source, non_blocking=True)
        done = self._stream.record_event()
        return lambda: main.wait_event(done)

    @contextmanager
    def _beside(self) -> Iterator[Any]:
        main = self._module.current_stream(self.device)
        self._stream.wait_stream(main)
        with self._module.stream(self._stream):
            yield main

    def _new_page(self) -> Tensor:
        self.reserved += _PAGE
        if self.device.type == "cpu":  # outside torch's allocator, which stands for the device's there
            return torch.from_numpy(np.empty(_PAGE, np.uint8))
        return torch.empty(_PAGE, dtype=torch.uint8, device="cpu", pin_memory=True)


class OffloadedStorage:
    """One storage: on the device, on the host, or on both.

    Device memory is let go only once the main stream waits for the copy that uses it. `record_stream` would do too,
    but it frees nothing while the host runs ahead, so the peak would depend on timing.
    """

    def __init__(self, storage: UntypedStorage, host: Host) -> None:
        self._wait: Callable[[], None] | None = None
        self._host, self._size = host, storage.nbytes()
        self.original = ref(storage)
        self._storage: UntypedStorage | None = storage
        self._pieces: list[Piece] = []

    def hold(self) -> None:
        """Keep the original, if anything else still does."""
        if self._storage is None:
            self._storage = self.original()

    def send(self) -> None:
        if not self._pieces:
            assert self._storage is not None
            pieces = self._host.allocate(self._size)
            self._wait, self._pieces = self._host.copy(self._storage, pieces, to_host=True), pieces

    def release(self) -> None:
        if self._pieces:
            self._settle()
            self._storage = None

    def fetch(self) -> None:
        self.hold()
        if self._storage is None:
            storage = torch.empty(self._size, dtype=torch.uint8, device=self._host.device).untyped_storage()
            self._wait, self._storage = self._host.copy(storage, self._pieces, to_host=False), storage

    def receive(self) -> UntypedStorage:
        self.fetch()
        self._settle()
        assert self._storage is not None
        return self._storage

    def _settle(self) -> None:
        wait, self._wait = self._wait, None
        if wait is not None:
            wait()

    def __del__(self) -> None:
        self._settle()  # a backward pass may end without what was fetched for it
