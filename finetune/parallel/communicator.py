"""Small messages between all ranks. They travel over gloo, so they never wait for a GPU."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune.core.communicator import Communicator
from finetune.errors import TrainingError, UserError

T = TypeVar("T")


class GlooCommunicator(Communicator):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()

    def each(self, work: Callable[[], T]) -> list[T]:
        return self._share(work, self._gather)

    def first(self, work: Callable[[], T]) -> T:
        # A gather would pad every rank's message to the size of this one, which may list a whole dataset.
        return self._share(work, self._broadcast)[0] if self.rank == 0 else _results(self._broadcast(None))[0]

    def together(self, work: Callable[[], T]) -> T:
        # Every step calls this, so only a flag travels unless some rank fails.
        try:
            result = work()
        except Exception as error:
            self.any(True)
            self._gather((None, self._for_others(error)))
            raise
        if self.any(False):
            _results(self._gather((None, None)))
        return result

    def any(self, flag: bool) -> bool:
        votes = torch.tensor([int(flag)])
        dist.all_reduce(votes, group=self.group)
        return bool(votes)

    def _share(self, work: Callable[[], T], send: Callable[[Any], list[Any]]) -> list[T]:
        try:
            result = work()
        except Exception as error:
            send((None, self._for_others(error)))
            raise
        return _results(send((result, None)))

    def _for_others(self, error: Exception) -> Exception:
        if isinstance(error, UserError):
            return UserError(str(error))
        return TrainingError(f"Rank {self.rank} failed: {type(error).__name__}: {error}")

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def _broadcast(self, value: Any) -> list[Any]:
        values = [value]
        dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values


def _results(outcomes: list[tuple[T, Exception | None]]) -> list[T]:
    for _, error in outcomes:
        if error is not None:
            raise error
    return [result for result, _ in outcomes]
