"""When a run is saved, and what comes of a save: a checkpoint, a snapshot, named LoRA files, an export."""

import logging
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from finetune.artifacts.best import Criterion
from finetune.artifacts.checkpoint import Checkpoints, trained_weights
from finetune.artifacts.export import Format, export_to
from finetune.artifacts.export.lora import LoraSpec, write_snapshot
from finetune.artifacts.export.named import NamedFiles
from finetune.config.export import LoraDtype
from finetune.engine.run import Run
from finetune.errors import TrainingError
from finetune.parallel.storage import share_of_replicas

log = logging.getLogger(__name__)


class Saver:
    """All ranks make the same calls."""

    def __init__(self, run: Run) -> None:
        self._recipe, self._family, self._runtime = run.recipe, run.family, run.runtime
        self._folder, self._roles, self._progress = run.folder, run.roles, run.progress
        self._identity = run.identity
        self._checkpoints = Checkpoints(run.folder.checkpoints)
        # The step of the last save that was begun.
        self._step = max(run.runtime.comm.first(self._checkpoints.steps), default=None)
        self._time = time.monotonic()
        self._failure: Exception | None = None
        self._named = NamedFiles(run.recipe, run.family) if run.runtime.is_main and run.recipe.export.formats else None
        if run.runtime.is_main and self._step is not None:  # the run may have been killed right after a checkpoint
            if not self._folder.snapshot(self._step).exists():
                self._snapshot(self._step)
            self._write_loras(self._step, only_missing=True)

    def save_if_due(self) -> bool:
        """Begin a save in the background. Returns whether one was due."""
        settings, step = self._recipe.checkpoint, self._progress.step
        if step == self._step:  # a callback has saved it
            return False
        if not self._checkpoints.writing:
            self.wait()
        due = settings.every is not None and step // settings.every > (self._step or 0) // settings.every
        due |= step == self._recipe.train.steps  # before the last validation, which may fail
        if settings.every_minutes and not due:
            due = self._runtime.update_comm.any(time.monotonic() - self._time >= 60 * settings.every_minutes)
        # Not during a streak of skips: rotation would replace the checkpoints from before the trouble.
        if due := due and not self._progress.skips:
            self._begin()
        return due

    def save(self) -> None:
        """Return once the current step is on disk."""
        self.wait()
        if self._step != self._progress.step or self._failure:
            self._begin()
            self.wait()
        if self._failure:
            spare = self._save_elsewhere()
            move = f"move {spare}, where that step is for now, into {self._checkpoints.folder}, " if spare else ""
            raise TrainingError(
                f"Step {self._step} could not be saved ({self._failure}). Earlier checkpoints are whole. "
                f"Make room in {self._folder.path}, {move}and run the same command again."
            )

    def save_diverged(self) -> None:
        """After a streak of skips. The weights may be ruined, so no resume takes them unless the user says so."""
        self.wait()
        if self._progress.step - self._progress.skips <= (self._step or 0) and not self._failure:
            return
        aside = Checkpoints(self._folder.diverged)
        self._runtime.comm.first(lambda: shutil.rmtree(aside.path(self._progress.step), ignore_errors=True))
        self._write(aside, lambda: None)
        aside.wait()
        log.warning(
            "The steps since the last checkpoint are saved in %s. If the files were at fault, and not the weights, "
            "move that into %s before you resume.",
            *(aside.path(self._progress.step), self._checkpoints.folder),
        )

    def export(self, output: Path, format: Format | None, ema: bool, dtype: LoraDtype | None = None) -> Path:
        """From a checkpoint, tensor by tensor, so that no device and no host ever holds the whole model."""
        self.save()
        step = self._progress.step

        def write() -> Path:
            trained = trained_weights(self._checkpoints.path(step), ema)
            recipe, family = self._recipe, self._family
            return export_to(output, recipe, family, trained, step=step, format=format, dtype=dtype, ema=ema)[0]

        return self._runtime.comm.first(write)

    def wait(self) -> None:
        """A failed save does not end the run: the next may find room."""
        try:
            self._checkpoints.wait()
        except (OSError, TrainingError) as error:
            self._failure = error
            log.warning("Step %s could not be saved: %s. Earlier checkpoints are whole.", self._step, error)

    def _begin(self) -> None:
        self.wait()
        step = self._progress.step
        self._step, self._time, self._failure = step, time.monotonic(), None
        best = None
        if self._runtime.is_main:
            best = self._folder.best_step(self._checkpoints.steps(), Criterion.of(self._recipe.model_dump()))
            self._folder.metrics.sync()

        def then() -> None:
            self._snapshot(step)
            self._write_loras(step)
            self._checkpoints.rotate(self._recipe.checkpoint.keep, [] if best is None else [best])

        self._write(self._checkpoints, then)

    def _write(self, checkpoints: Checkpoints, then: Callable[[], None]) -> None:
        runtime, tensors = self._runtime, self._roles.tensors()
        if not runtime.layout.fsdp:
            tensors = share_of_replicas(tensors, runtime.rank, runtime.layout.processes)
        record: dict[str, Any] = {"run": self._identity.id, "adopted": self._identity.adopted}
        record["progress"] = asdict(self._progress)
        # Lines that a full disk has refused travel with the checkpoint, so that the logs have no gap after a resume.
        record |= {name: list(one.unwritten) for name, one in self._folder.journals.items() if one.unwritten}
        checkpoints.start_saving(self._progress.step, tensors, record, runtime.save_comm, then)

    def _save_elsewhere(self) -> Path | None:
        """The last resort of a run that is about to end: another of this machine's disks, if one has room."""
        comm, size = self._runtime.comm, sum(tensor.nbytes for tensor in self._roles.tensors().values())
        machines = set(comm.each(socket.gethostname))
        spare = comm.first(lambda: _spare_folder(self._folder.path, size)) if len(machines) == 1 else None
        if spare is None:
            return None
        checkpoints = Checkpoints(spare)
        try:
            self._write(checkpoints, lambda: None)
            checkpoints.wait()
        except (OSError, TrainingError):
            shutil.rmtree(spare, ignore_errors=True)
            return None
        return checkpoints.path(self._progress.step)

    def _snapshot(self, step: int) -> None:
        """Its failure, whatever the library calls a full disk, must not cost the checkpoint or the run."""
        if self._recipe.lora:
            try:
                trained = trained_weights(self._checkpoints.path(step))
                write_snapshot(self._folder.snapshot(step), self._family.denoisers, trained, self._recipe.lora.scale)
            except Exception as error:
                log.warning("Step %d is saved, but has no snapshot: %s. `finetune export` can make one.", step, error)

    def _write_loras(self, step: int, *, only_missing: bool = False) -> None:
        """The files that the recipe's `export` asks for. Like a snapshot, they may fail without harm to the run."""
        if self._named is None:
            return
        settings, folder = self._recipe.export, self._folder.loras
        for format in settings.formats:
            spec = LoraSpec(step, format, settings.dtype)
            try:
                if only_missing and all(path.exists() for path in self._named.paths(folder, spec)):
                    continue
                trained = trained_weights(self._checkpoints.path(step))
                paths = self._named.write(folder, trained, spec, in_background=True)
            except Exception as error:
                log.warning(
                    "Step %d is saved, but has no %s file in %s: %s. `finetune export` can make one.",
                    *(step, format, folder, str(error).rstrip(".")),
                )
            else:
                if step == self._recipe.train.steps:
                    log.info("The LoRA in %s format is %s", format, " and ".join(map(str, paths)))


def _spare_folder(full: Path, size: int) -> Path | None:
    for place in (Path(tempfile.gettempdir()), Path("/dev/shm")):
        with suppress(OSError):
            if place.stat().st_dev != full.stat().st_dev and shutil.disk_usage(place).free > 2 * size:
                return Path(tempfile.mkdtemp(prefix="reeltune-", dir=place))
    return None
