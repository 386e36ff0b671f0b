"""The processes of a run, as code outside `parallel/` sees them."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class StopRequested(Exception):
    """Some rank was asked to stop, so all of them left their work at the same place."""


class Communicator:
    """For one process. `parallel/` has the subclass for several processes."""

    rank = 0
    size = 1

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and give every rank all the results, in rank order.

        If it raises on any rank, it raises on all.
        """
        return [work()]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give every rank its result or its error."""
        return work()

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and leave each its own result. If it raises on any rank, it raises on all."""
        return work()

    def any(self, flag: bool) -> bool:
        """Whether `flag` is set on some rank."""
        return flag
