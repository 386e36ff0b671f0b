"""The loop: update, save, validate, and stop when asked."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from finetune.core.communicator import StopRequested
from finetune.core.seeding import seed_libraries
from finetune.engine.interrupts import Interrupts
from finetune.engine.monitor import Monitor
from finetune.engine.progress import StepReport
from finetune.engine.run import Run
from finetune.engine.saving import Saver
from finetune.engine.update import run_update
from finetune.engine.validation import Validator
from finetune.errors import STOPPED_STATUS, TrainingError
from finetune.memory.out_of_memory import explain_step, explaining
from finetune.monitoring.profiling import traced
from finetune.sampling.scores import Metric

log = logging.getLogger(__name__)


class Loop:
    """All ranks make the same calls."""

    def __init__(self, run: Run, interrupts: Interrupts, metrics: Mapping[str, Metric]) -> None:
        self.run, self.interrupts = run, interrupts
        self.saver, self.validator, self.monitor = Saver(run), Validator(run, metrics), Monitor(run)
        self.interrupted = False
        self.in_callback = False

    def advance_to(self, target: int, callbacks: Sequence[Callable[[StepReport], object]] = ()) -> StepReport | None:
        """The last step's report, or None if a signal stopped the run."""
        report, self.interrupted = None, False
        try:
            with self._rescuing():
                self._validate()
                while self.run.progress.step < target:
                    report = self._step()
                    # Before the save, so that no checkpoint is ahead of what the callbacks log.
                    for callback in callbacks:
                        self.run.runtime.comm.together(partial(self._call, callback, report))
                    self.monitor.keep_up()
                    if self.saver.save_if_due():
                        self.monitor.refresh()
                    self._validate()
                    if self.run.runtime.update_comm.any(self.interrupts.requested()):
                        raise StopRequested
        except StopRequested:
            self.stop()
            return None
        return report

    def finish(self) -> None:
        run = self.run
        if run.progress.step >= run.recipe.train.steps:
            log.info("Exported to %s", self.saver.export(run.folder.export, "diffusers", ema=False))
            self.monitor.set_state("done")
        elif run.progress.step:
            self.saver.save()
            self.monitor.set_state("stopped")

    def close(self) -> None:
        self.run.prefetcher.close()
        self.saver.wait()
        self.monitor.close()

    def _step(self) -> StepReport:
        run, started = self.run, time.perf_counter()
        if run.roles.torn:
            raise TrainingError("An error cut the last optimizer step short. Build a new Trainer; it resumes.")
        if run.recipe.train.deterministic:
            seed_libraries(run.recipe.seed, run.progress.step)
        profiling = traced(run.progress.step + 1, run.recipe.logging.profile, run.folder, run.runtime)
        with explaining(self._out_of_memory), profiling:
            update, work = run.runtime.update_comm.together(lambda: run.prefetcher.next(run.progress))
            report = run_update(run, update, work, self.interrupts.requested)
        seconds = run.runtime.update_comm.first(lambda: time.perf_counter() - started)
        tokens = sum(run.family.geometry.tokens(slot.size) * len(slot.samples) for slot in update.slots)
        report = replace(report, seconds=seconds, tokens_per_second=tokens / seconds)
        self.monitor.stepped(report)
        if report.skipped and run.progress.longest_skips >= run.recipe.train.max_skips:
            whose = "" if run.progress.skips == run.progress.longest_skips else f" of {report.role or report.denoiser}"
            raise TrainingError(
                f"{run.progress.longest_skips} updates{whose} in a row were not finite, the last with "
                f"{', '.join(report.samples)}. "
                "Nothing in `checkpoints` holds any of them. Check those files, lower `optimizer.lr`, or use bf16."
            )
        return report

    def _call(self, callback: Callable[[StepReport], object], report: StepReport) -> None:
        self.in_callback = True
        try:
            with suppress(StopRequested):  # The request stands, and the loop answers it after this step.
                callback(report)
        finally:
            self.in_callback = False

    def _out_of_memory(self, on_host: bool) -> str:
        run, item = self.run, self.run.executor.current
        failed = (item.bucket, run.executor.checkpointing(item.batch).fastest) if item else None
        return explain_step(run.progress.step + 1, failed, run.recipe, run.family, run.runtime, on_host=on_host)

    @contextmanager
    def _rescuing(self) -> Iterator[None]:
        """Save the finished steps when anything fails, if all ranks are here to do it."""
        try:
            yield
        except StopRequested:
            raise
        except (Exception, SystemExit):
            run = self.run
            if run.progress.step and run.runtime.rally(able=not run.roles.torn):
                try:
                    if run.progress.longest_skips >= run.recipe.train.max_skips:
                        self.saver.save_diverged()
                    else:
                        self.saver.save()
                except Exception as failure:
                    log.error("%s", failure)
            raise

    def _validate(self) -> None:
        if line := self.validator.validate_if_due(self.interrupts.requested):
            self.monitor.validated(line)

    def stop(self) -> None:
        """Answer a signal: save, and exit unless it was Ctrl-C."""
        self.interrupted = True
        if self.run.progress.step:
            self.saver.save()
        self.monitor.set_state("stopped")
        log.info("Stopped at step %d. The same command, or `fit`, goes on from there.", self.run.progress.step)
        if self.run.runtime.comm.any(self.interrupts.must_exit()):
            raise SystemExit(STOPPED_STATUS)
