"""Small messages between all ranks. They travel over gloo, so they never wait for a GPU."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune.core.team import Team
from finetune.errors import TrainingError, UserError

T = TypeVar("T")


class GroupTeam(Team):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()

    def each(self, work: Callable[[], T]) -> list[T]:
        try:
            result = work()
        except Exception as error:
            kind = UserError if isinstance(error, UserError) else TrainingError
            message = str(error) if kind is UserError else f"Rank {self.rank} failed: {type(error).__name__}: {error}"
            self._gather((None, (kind, message)))
            raise
        outcomes = self._gather((result, None))
        for _, failure in outcomes:
            if failure is not None:
                kind, message = failure
                raise kind(message)
        return [result for result, _ in outcomes]

    def any(self, flag: bool) -> bool:
        votes = torch.tensor([int(flag)])
        dist.all_reduce(votes, group=self.group)
        return bool(votes)

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values
