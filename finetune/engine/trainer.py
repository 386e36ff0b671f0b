"""The Python interface to a run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, SupportsFloat

from accelerate import Accelerator
from torch import nn

from finetune.artifacts.export import Format
from finetune.config.export import LoraDtype
from finetune.config.recipe import Recipe
from finetune.core.communicator import StopRequested
from finetune.core.plugins import check_takes
from finetune.engine.generating import generate_video
from finetune.engine.interrupts import Interrupts
from finetune.engine.loop import Loop
from finetune.engine.progress import StepReport
from finetune.engine.save_methods import replace_save_methods, with_save_methods
from finetune.engine.start import start_run
from finetune.errors import UserError
from finetune.methods.custom import Functions, LevelsFunction, LossFunction
from finetune.methods.method import Method
from finetune.methods.registry import build_method
from finetune.monitoring.console import show_messages
from finetune.parallel.gathering import all_ranks
from finetune.sampling.given import Given
from finetune.sampling.scores import Metric, gather_metrics, one_number
from finetune.sampling.video import Video

Callback = Callable[["Trainer", StepReport], object]


class Trainer:
    """One run of a recipe. Building it caches the data, loads the model and resumes from `output_dir` if it can.

    Under a multi-process launch, all ranks make the same calls.

    Args:
        recipe: a `Recipe`, or the path or bundled name of one.
        dataset: a `datasets.Dataset` or a list of dicts, in place of `data.sources`.
        method: your own `Method`, in place of `method.name`. A class is built with the recipe's `method` keys.
        loss: `f(prediction, batch)` returns a loss per element, or that and a dict of named values.
        noise_levels: `g(latent_frames, generator)` returns one sample's final levels, [] or [F].
        metrics: by name, `f(generated, real)` scores each of `validation.rollouts` from uint8 frames [F,H,W,3].
    """

    _open: ClassVar["Trainer | None"] = None

    def __init__(
        self,
        recipe: Recipe | str | Path,
        *,
        dataset: Any = None,
        method: Method | type[Method] | None = None,
        loss: LossFunction | None = None,
        noise_levels: LevelsFunction | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
        functions = Functions.gather(recipe.objective, loss=loss, noise_levels=noise_levels)
        metrics = gather_metrics(recipe.validation, metrics)
        method = build_method(recipe.method, method)
        if Trainer._open is not None:
            Trainer._open.close()
        show_messages()
        self._interrupts = Interrupts()
        with ExitStack() as stack:
            run = start_run(recipe, dataset, method, functions, stack)
            replace_save_methods(run)
            self._loop: Loop | None = Loop(run, self._interrupts, metrics)
            stack.callback(self._loop.close)
            self._stack = stack.pop_all()
        self.recipe = run.recipe  # resolved
        self._progress = run.progress
        self._failed = False
        Trainer._open = self

    @property
    def completed_steps(self) -> int:
        return self._progress.step

    @property
    def accelerator(self) -> Accelerator:
        """The run's own. `accelerator.unwrap_model(trainer.model).save_pretrained(folder)` merges a LoRA."""
        return self._live.run.runtime.accelerator

    @property
    def model(self) -> nn.Module:
        """The prepared denoiser; of two experts, the first that trains."""
        return next(iter(self.models.values()))

    @property
    def models(self) -> dict[str, nn.Module]:
        """Every prepared denoiser, under its name in the pipeline."""
        return dict(self._live.run.models)

    def step(self) -> StepReport:
        """Make one update, and then save and validate if that is due. Ctrl-C saves before it raises."""
        with self._guarded() as loop:
            report = loop.advance_to(self.completed_steps + 1)
        if report is None:
            raise KeyboardInterrupt
        return report

    def fit(self, until: int | None = None, *, callbacks: Iterable[Callback] = ()) -> bool:
        """Train to step `until`, or to `train.steps` and export. Either way the last step is saved.

        Returns whether it got there: Ctrl-C saves and returns False, and `fit` can be called again. SIGTERM and
        SIGUSR1 save and exit with status 75.

        Args:
            callbacks: each is called as `f(trainer, report)` on every rank, after a step and before that is saved or
                validated. If one raises an error, the step is saved first.
        """
        hooks = [partial(callback, self) for callback in _checked(callbacks)]
        steps = self.recipe.train.steps
        if until is not None and until > steps:
            raise UserError(f"Cannot train until step {until}: `train.steps` is {steps}. Raise that.")
        target = max(self.completed_steps, steps if until is None else until)
        with self._guarded() as loop:
            with loop.monitor.showing(target):
                loop.advance_to(target, hooks)
            if not loop.interrupted:
                loop.finish()
        return not loop.interrupted

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Add numbers of your own to the last step's metrics, the trackers and the report. Only rank 0's are kept."""
        monitor = self._live.monitor
        if not isinstance(values, Mapping) or not all(isinstance(name, str) and name for name in values):
            raise UserError('`log` takes numbers by their names, as in trainer.log({"name": 1.5}).')
        if not self.completed_steps:
            raise UserError("`log` adds to the metrics of the last step, and there is none yet. Call it after a step.")
        monitor.logged({name: one_number(value, f"The logged `{name}`") for name, value in values.items()})

    def generate(
        self,
        prompt: str,
        *,
        inputs: Mapping[str, Given] | None = None,
        extras: Mapping[str, Given] | None = None,
        ema: bool = False,
        **settings: Any,
    ) -> Video:
        """A video from the weights as they are now. It changes nothing about the run. All ranks must call it alike.

        Args:
            inputs: for each of `data.inputs`, a file or uint8 frames [F,H,W,3].
            extras: for each of `data.extras`, a number, or an array or .npy file with a row for each frame.
            settings: any other key of a validation prompt, such as `frames`, `seed`, `image` or `last_image`. What is
                not given comes from the recipe's `validation`.
        """
        arguments = {"prompt": prompt, "inputs": inputs, "extras": extras, **settings}
        try:
            with self._interrupts:
                return generate_video(self._live.run, arguments, self._interrupts.requested, ema=ema)
        except StopRequested:
            if self._live.in_callback:
                raise
        self._live.stop()
        raise KeyboardInterrupt

    def pipeline(self) -> Any:
        """A stock diffusers pipeline around the live denoisers. If they are sharded, all ranks must call it alike."""
        run = self._live.run
        if run.runtime.layout.pipeline > 1:
            raise UserError("No rank holds all the blocks under `parallel.pipeline`. Use `export`, and load that.")
        return with_save_methods(run.family.pipeline(run.for_pipeline(), run.runtime.device))

    def export(
        self,
        output: str | Path | None = None,
        *,
        format: Format | None = None,
        dtype: LoraDtype | None = None,
        ema: bool = False,
    ) -> Path:
        """Save the current step and export it as `finetune export` does, by default to `export` in the run's folder.

        Returns the folder or the named file; of two experts' files, the high-noise one.
        """
        loop = self._live
        all_ranks("trainer.export", patient=True)
        return loop.saver.export(Path(output or loop.run.folder.export), format, ema, dtype)

    def close(self) -> None:
        """Save any unsaved steps, and free the folder, the models and Accelerate's state."""
        if self._loop is None:
            return
        self._refuse_in_callback()
        try:
            if not self._failed and self.completed_steps:
                with self._guarded():  # A local name for the loop would keep the models alive below.
                    self._live.saver.save()
        finally:
            self._loop = Trainer._open = None
            self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # After an error the other ranks may be anywhere, and a save would wait for them.
        if kind is not None and self._loop is not None and self._loop.run.runtime.layout.processes > 1:
            self._failed = True
        self.close()

    @property
    def _live(self) -> Loop:
        if self._loop is None:
            raise UserError("This Trainer is closed. Build a new one; it resumes where this one stopped.")
        return self._loop

    def _refuse_in_callback(self) -> None:
        if self._live.in_callback:
            raise UserError("A callback cannot call `step`, `fit` or `close`, or build a Trainer. Do that after `fit`.")

    @contextmanager
    def _guarded(self) -> Iterator[Loop]:
        self._refuse_in_callback()
        loop = self._live
        try:
            with self._interrupts:
                yield loop
            self._failed = False
        except (Exception, KeyboardInterrupt) as error:
            self._failed = True
            with suppress(OSError):
                loop.monitor.set_state("failed", str(error) or type(error).__name__)
            raise


def fit(recipe: Recipe | str | Path, *, callbacks: Iterable[Callback] = (), **options: Any) -> None:
    """Train a recipe to its end. This is the function to give to `accelerate.notebook_launcher`."""
    callbacks = _checked(callbacks)
    with Trainer(recipe, **options) as trainer:
        trainer.fit(callbacks=callbacks)


def _checked(callbacks: Iterable[Callback]) -> list[Callback]:
    if not isinstance(callbacks, Iterable):
        raise UserError("`callbacks` must be a list of functions, as in callbacks=[f].")
    listed = list(callbacks)
    for callback in listed:
        check_takes(callback, ("trainer", "report"), "A callback")
    return listed
