"""Telling people how the run goes: the folder's logs, the progress bar and the report. Only rank 0 has a voice."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from finetune.artifacts.report import write_report
from finetune.artifacts.run_folder import State
from finetune.engine.report import StepReport
from finetune.engine.run import Run

log = logging.getLogger(__name__)

_STATUS_SECONDS = 10.0


class Monitor:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._silent = not run.runtime.is_main
        self._bar: Any = None
        self._state: State = "running"
        self._status_time = time.monotonic()

    @contextmanager
    def showing(self, until: int) -> Iterator[None]:
        """Show progress towards step `until` for the length of the block."""
        with tqdm(desc="Training", total=until, initial=self._run.progress.step, disable=self._silent) as self._bar:
            yield

    def stepped(self, report: StepReport) -> None:
        if self._silent:
            return
        self._run.folder.metrics.append(report.line())
        if self._state != "running" or time.monotonic() - self._status_time > _STATUS_SECONDS:
            self.set_state("running")
        if self._bar is not None:
            self._bar.set_postfix(loss=f"{report.loss:.4f}", norm=f"{report.grad_norm:.3g}", refresh=False)
            self._bar.update()

    def validated(self, line: dict[str, Any]) -> None:
        if not self._silent:
            self._run.folder.validation.append(line)
            self.refresh()

    def set_state(self, state: State, message: str | None = None) -> None:
        if self._silent:
            return
        self._state, self._status_time = state, time.monotonic()
        self._run.folder.write_status(state, self._run.progress.step, message)
        if state != "running":
            self.refresh()

    def refresh(self) -> None:
        """The report is a convenience; no failure of it may end a run."""
        if self._silent:
            return
        try:
            write_report(self._run.folder.path)
        except Exception as error:
            log.warning("report.html could not be written: %s", error)

    def close(self) -> None:
        if self._state == "running":
            self.set_state("stopped")
