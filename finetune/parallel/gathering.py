"""Bringing split tensors to rank 0, one at a time and through host memory, in a call that some ranks may never make."""

import logging
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cache
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from finetune.core.communicator import Communicator
from finetune.errors import TrainingError, UserError
from finetune.parallel.communicator import GlooCommunicator
from finetune.parallel.shards import local, own_part

log = logging.getLogger(__name__)

Read = Callable[[str], Tensor]  # from a name to a whole copy of that tensor, on the CPU
_Box = tuple[tuple[int, int], ...]  # where a shard starts and stops, in each dimension

# Saving on rank 0 alone is a common habit. So that rank gives up well before the ten minutes after which a collective
# would end the others with no word of why. They wait longer for it, since it often has work of its own.
WAIT_SECONDS = {"main": 60.0, "patient main": 300.0, "other ranks": 3600.0}
_QUIET_SECONDS = 15


class MissingRanks(UserError):
    """A call that needs all ranks was made on only some."""


def world() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def is_shared(tensor: Tensor) -> bool:
    """Whether other ranks may hold parts of the tensor."""
    return isinstance(tensor, DTensor) and tensor.device_mesh.size() > 1


def all_ranks(call: str, *, patient: bool = False) -> Communicator:
    """Wait until every rank is making this `call`. If some never do, those that did raise MissingRanks.

    They meet in the launch's key-value store. A collective that some rank missed would spoil its group for good.
    """
    rank, size = world()
    if size == 1:
        return Communicator()
    assert dist.group.WORLD is not None
    store = dist.PrefixStore(f"reeltune/{call}", dist.group.WORLD.get_group_store())
    seconds = WAIT_SECONDS["other ranks" if rank else "patient main" if patient else "main"]
    turn = store.add("turn", 0)
    verdict, started, quiet = f"{turn}/verdict", time.monotonic(), True
    everyone = store.add(f"{turn}/present", 1) == size
    while not everyone and not store.check([verdict]) and time.monotonic() - started < seconds:
        if quiet and time.monotonic() - started > _QUIET_SECONDS:
            log.warning("Rank %d waits up to %d seconds for all other ranks to call `%s` too.", rank, seconds, call)
            quiet = False
        time.sleep(0.02)
    # The first rank to get here decides for all, and opens the next turn.
    met = store.compare_set(verdict, "", "met" if everyone else "missed") == b"met"
    store.compare_set("turn", str(turn), str(turn + 1))
    if not met:
        raise MissingRanks(
            f"`{call}` needs every rank, and not all of them called it, so nothing was written. Call it on all ranks, "
            "outside of any `if accelerator.is_main_process`; if some lag, after `accelerator.wait_for_everyone()`."
        )
    return GlooCommunicator(_host_group(dist.group.WORLD))


def with_gathered(comm: Communicator, tensors: Mapping[str, Tensor], work: Callable[[Read], None]) -> None:
    """Run `work` on the first rank of `comm`, while the others send it what it reads. All ranks get its error.

    A rank passes the tensors that it has a part of; pipeline stages pass different ones.
    """
    kinds: dict[str, tuple[torch.Size, torch.dtype]] = {}
    holders: dict[str, dict[_Box, int]] = {}
    held = comm.each(lambda: {name: (one.shape, one.dtype, _box(one)) for name, one in tensors.items()})
    for rank, parts in enumerate(held):
        for name, (shape, dtype, box) in parts.items():
            kinds[name] = shape, dtype
            if _count(box):
                holders.setdefault(name, {}).setdefault(box, rank)  # of several replicas, the first

    def read(name: str) -> Tensor:
        (shape, dtype), parts = kinds[name], holders.get(name, {})
        if sum(map(_count, parts)) != shape.numel():
            raise TrainingError(f"The ranks' shards of {name} do not add up to the whole tensor.")
        whole = torch.empty(shape, dtype=dtype, device="cpu")
        for box, rank in parts.items():
            place = whole[tuple(slice(*edges) for edges in box)]
            place.copy_(_receive(comm, rank, name, place) if rank else local(tensors[name]))
        return whole

    def lead() -> None:
        try:
            work(read)
        finally:
            _request(comm, None)

    if comm.rank:
        _serve(comm, tensors)
    comm.first(lead)


def _request(comm: Communicator, request: tuple[int, str] | None) -> tuple[int, str] | None:
    """The first rank's request, on every rank: who shall send which tensor, or None once it is done."""
    return comm.first(lambda: request)


def _receive(comm: Communicator, rank: int, name: str, like: Tensor) -> Tensor:
    assert isinstance(comm, GlooCommunicator)
    shard = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    _request(comm, (rank, name))
    dist.recv(_bytes(shard), group=comm.group, group_src=rank)
    return shard


def _serve(comm: Communicator, tensors: Mapping[str, Tensor]) -> None:
    assert isinstance(comm, GlooCommunicator)
    while request := _request(comm, None):
        rank, name = request
        if rank == comm.rank:
            dist.send(_bytes(local(tensors[name]).cpu().contiguous()), group=comm.group, group_dst=0)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _box(tensor: Tensor) -> _Box:
    return tuple((part.start, part.stop) for part in own_part(tensor)) or tuple((0, size) for size in tensor.shape)


def _count(box: _Box) -> int:
    return prod(stop - start for start, stop in box)


@cache
def _host_group(world: object) -> dist.ProcessGroup:
    """It waits for as long as a download or a slow disk takes. A rank that dies closes its sockets, which ends that."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=7), group_desc="gathering")
