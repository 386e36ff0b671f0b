"""Long inference that any rank may fail in, or be asked to stop, without leaving the others waiting."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Literal, TypeVar

from torch import nn
from torch.distributed.fsdp import FSDPModule

from finetune.core.communicator import Communicator, StopRequested
from finetune.parallel import workarounds
from finetune.parallel.shards import reshard

T = TypeVar("T")
_Doing = Literal["gathering", "working", "done"]


class PeerLeft(Exception):
    """This rank's work needed the shards of a rank that had left."""


class Lockstep:
    """The ranks meet before each call of a watched module, and before each gathering of sharded weights.

    A rank that is done, or has failed, keeps coming to the meetings, so no rank enters a gathering alone.
    """

    def __init__(self, comm: Communicator, stop: Callable[[], bool]) -> None:
        self._comm, self._stop = comm, stop
        self._stopped = False

    def run(self, work: Callable[[], T], watched: Iterable[nn.Module]) -> T:
        """All ranks call. Each gets its own result or error; if one is asked to stop, all raise StopRequested."""
        watched, called = list(watched), set[nn.Module]()
        try:
            with ExitStack() as hooks:
                for root in watched:
                    units: list[nn.Module] = [module for module in root.modules() if isinstance(module, FSDPModule)]
                    for module in units or [root]:
                        hook = partial(self._before_call, "gathering" if units else "working", called)
                        hooks.callback(module.register_forward_pre_hook(hook, prepend=True).remove)
                return work()
        except BaseException:
            # FSDP2 would take the next pass for the rest of this one. Before its first, it has nothing to reset.
            for root in watched:
                if isinstance(root, FSDPModule) and root in called:
                    workarounds.abandon_forward(root)
            raise
        finally:
            for root in watched:
                reshard(root)
            while self._meet("done") != {"done"}:
                pass
            if self._stopped:
                raise StopRequested

    def _before_call(self, doing: _Doing, called: set[nn.Module], module: nn.Module, _: object) -> None:
        others = self._meet(doing)
        if self._stopped:
            raise StopRequested
        if doing == "gathering" and others != {"gathering"}:
            raise PeerLeft
        called.add(module)

    def _meet(self, doing: _Doing) -> set[_Doing]:
        answers = self._comm.each(lambda: (doing, self._stop()))
        self._stopped |= any(stop for _, stop in answers)
        return {doing for doing, _ in answers}
