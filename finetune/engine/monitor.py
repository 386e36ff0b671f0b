"""Telling people how the run goes: its logs, progress bar, report, trackers and notebook. Only rank 0 has a voice."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from finetune.artifacts.best import score_label
from finetune.artifacts.report.history import History
from finetune.artifacts.report.page import REFRESH_SECONDS, write_history
from finetune.artifacts.run_folder import State
from finetune.core.audio import AUDIO
from finetune.core.bars import bar
from finetune.core.batch import VIDEO
from finetune.engine.progress import StepReport
from finetune.engine.run import Run
from finetune.monitoring.notebook import NotebookView, in_notebook
from finetune.monitoring.trackers import Trackers

log = logging.getLogger(__name__)

_STATUS_SECONDS = 10.0


class Monitor:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._silent = not run.runtime.is_main
        self._bar: Any = None
        self._state: State = "running"
        self._status_time = time.monotonic()
        self._history: History | None = None
        self._report_due = 0.0
        self._losses: dict[str, str] = {}  # the latest of each expert and stream, as the bar shows it
        self._last_epoch = 0.0  # where the bar ends
        self._view: NotebookView | None = None
        self._refused: set[Path] = set()  # the files that could not be written at the last try
        self._trackers = None if self._silent else Trackers(run.recipe, run.folder, run.progress.step)

    @contextmanager
    def showing(self, until: int) -> Iterator[None]:
        """Show progress towards step `until` for the length of the block."""
        progress = self._run.progress
        batches = (until - progress.step) * self._run.prefetcher.batches_per_step
        self._last_epoch = progress.epoch + batches / progress.batches_per_epoch
        with suppress(OSError):
            self._bar = bar(tqdm, desc="Training", total=until, initial=progress.step, disable=self._silent)
        self._view = NotebookView(self._read) if in_notebook() and not self._silent else None
        try:
            yield
        finally:
            self._draw(now=True)
            with suppress(OSError):
                if self._bar is not None:
                    self._bar.close()
            self._bar = self._view = None

    def stepped(self, report: StepReport) -> None:
        if self._trackers is None:
            return
        line = report.line()
        with self._writing(self._run.folder.metrics.path):
            self._run.folder.metrics.append(line)
        self._trackers.stepped(line)
        if self._state != "running" or time.monotonic() - self._status_time > _STATUS_SECONDS:
            self.set_state("running")
        if self._bar is not None:
            self._losses[report.expert or "loss"] = f"{report.loss:.4f}"
            if report.video_losses:
                self._losses |= {name: f"{report.values[name]:.4f}" for name in (VIDEO, AUDIO) if name in report.values}
            epoch = f"{report.epoch:.2f}/{round(self._last_epoch, 2):g}"
            self._bar.set_postfix({"epoch": epoch, **self._losses, "norm": f"{report.grad_norm:.3g}"}, refresh=False)
            with suppress(OSError):  # the console may be a file on the same disk
                self._bar.update()

    def logged(self, values: dict[str, float]) -> None:
        """The user's own, of the last step."""
        if self._trackers is None:
            return
        step, metrics = self._run.progress.step, self._run.folder.metrics
        with self._writing(metrics.path):
            metrics.amend(step, "logged", values)
        self._trackers.logged(step, values)
        if self._state != "running":
            self.refresh()

    def keep_up(self) -> None:
        """After a step, once its line is final: a line that changes makes the report read the whole log again."""
        if time.monotonic() >= self._report_due:
            self.refresh()
        self._draw()

    def validated(self, line: dict[str, Any]) -> None:
        if self._trackers is None:
            return
        if line["loss"] is not None:
            parts = ", ".join(f"{name} {loss:.5g}" for name, loss in line.get("by_stream", {}).items())
            log.info("Step %d: the held-out loss is %.5g%s.", line["step"], line["loss"], parts and f" ({parts})")
        if drift := ", ".join(f"{name} {share:.1%}" for name, share in line.get("drift", {}).items()):
            log.info("Step %d: the drift from the base model is: %s.", line["step"], drift)
        if scores := ", ".join(f"{score_label(name)} {score:.5g}" for name, score in line.get("scores", {}).items()):
            log.info("Step %d: the held-out rollouts score %s.", line["step"], scores)
        with self._writing(self._run.folder.validation.path):
            self._run.folder.validation.append(line)
        self._trackers.validated(line)
        self.refresh()
        self._draw(now=True)

    def set_state(self, state: State, message: str | None = None) -> None:
        if self._silent:
            return
        self._state, self._status_time = state, time.monotonic()
        with self._writing(self._run.folder.status_file):
            self._run.folder.write_status(state, self._run.progress.step, message)
        if state != "running":
            self.refresh()

    def refresh(self) -> None:
        """The report is a convenience; no failure of it may end a run."""
        if self._silent:
            return
        try:
            with self._writing(self._run.folder.report_file):
                write_history(self._read())
        except Exception as error:
            log.warning("report.html could not be written: %s", error)
        self._report_due = time.monotonic() + REFRESH_SECONDS

    def close(self) -> None:
        if self._trackers is not None:
            self._trackers.close()
        if self._state == "running":
            self.set_state("stopped")

    def _read(self) -> History:
        if self._history is None:
            self._history = History(self._run.folder.path)
        else:
            self._history.update()
        return self._history

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        """A full disk may have room again by the next save, so it must not end the run. It is told of once."""
        try:
            yield
        except OSError as error:
            if path not in self._refused:
                log.warning("%s cannot be written: %s. The run goes on, and writes it later.", path, error.strerror)
            self._refused.add(path)
        else:
            self._refused.discard(path)

    def _draw(self, *, now: bool = False) -> None:
        try:
            if self._view is not None:
                self._view.update(now=now)
        except Exception as error:
            self._view = None
            log.warning("The notebook's plots could not be drawn: %s", error)
