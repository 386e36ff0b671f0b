"""Signals become a flag, which the loop reads where it is safe to stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

from finetune.parallel.launch import under_launcher


def stop_signals() -> list[signal.Signals]:
    """Those of them that this system has."""
    return [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def signals_raise() -> Iterator[None]:
    """Outside the loop there is nothing to save, so every stop signal acts as Ctrl-C does."""
    previous = {number: signal.signal(number, signal.default_int_handler) for number in stop_signals()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Interrupts:
    """Catches the stop signals for the length of a `with` block. One inside another changes nothing."""

    def __init__(self) -> None:
        self._caught: set[int] = set()
        self._previous: dict[int, Any] = {}
        self._depth = 0
        self._launcher = os.getppid() if under_launcher() else None

    def __enter__(self) -> Self:
        self._depth += 1
        if self._depth > 1:
            return self
        self._caught.clear()
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._catch) for number in stop_signals()}
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}

    def requested(self) -> bool:
        return signal.SIGINT in self._caught or self.must_exit()

    def must_exit(self) -> bool:
        """Ctrl-C only stops the loop; the other signals ask for the process to end.

        So does the loss of the launcher, which dies of a signal that it does not forward, such as SIGUSR1.
        """
        orphaned = self._launcher is not None and os.getppid() != self._launcher
        return orphaned or bool(self._caught - {signal.SIGINT})

    def _catch(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C means now. Launchers repeat signals by themselves, so there it means nothing new.
        if number == signal.SIGINT and number in self._caught and self._launcher is None:
            raise KeyboardInterrupt
        self._caught.add(number)
