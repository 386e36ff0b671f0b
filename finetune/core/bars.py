"""Progress bars that are redrawn on a screen, and are plain lines in a log file."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm

LINE_SECONDS = 30.0


def on_screen() -> bool:
    """Whether standard error is a terminal or a notebook, where a line can be drawn again."""
    return sys.stderr is not None and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))


def bar(drawn: Any = tqdm, /, **options: Any) -> "tqdm[Any]":
    """Takes tqdm's options. `drawn` is the class to use on a screen."""
    return drawn(**options) if on_screen() else _Lines(**options)


class _Lines(tqdm):
    """A line when the work has begun, one now and then, and one at the end."""

    def __init__(self, iterable: Any = None, **options: Any) -> None:
        self._told: float | None = None  # the count in the last line
        self._due = time.monotonic() + options.get("delay", 0)
        # In `gui` mode tqdm writes nothing itself, and leaves all to `display`.
        layout = "{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
        options.update(gui=True, bar_format=layout, miniters=1)
        super().__init__(iterable, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if time.monotonic() >= self._due:
            self._tell()

    def clear(self, nolock: bool = False) -> None:
        """A line that is written stays."""

    def close(self) -> None:
        try:
            if not self.disable and (self._told is not None or time.monotonic() >= self._due):
                self._tell()
        finally:
            super().close()

    def _tell(self) -> None:
        if self.n not in (self.initial, self._told):
            self._told, self._due = self.n, time.monotonic() + LINE_SECONDS
            print(self, file=self.fp, flush=True)


def show_sampling(pipeline: Any, *, hidden: bool = False) -> None:
    """Set a diffusers pipeline's bar. In a terminal it sits under any other and then vanishes."""
    pipeline.set_progress_bar_config(desc="Sampling", leave=False, disable=hidden or None)
    if not hidden and not on_screen():
        pipeline.progress_bar = partial(_Lines, desc="Sampling", delay=LINE_SECONDS)


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Keep the bars of `from_pretrained` out of a log file. A screen still gets them."""
    import diffusers
    import transformers

    switches: list[Any] = [] if on_screen() else [diffusers.utils.logging, transformers.utils.logging]
    were_on = [switch for switch in switches if switch.is_progress_bar_enabled()]
    for switch in were_on:
        switch.disable_progress_bar()
    try:
        yield
    finally:
        for switch in were_on:
            switch.enable_progress_bar()
