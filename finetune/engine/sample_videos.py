"""Sample videos from the live models, in the middle of a run."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finetune.artifacts.video import write_picture, write_video
from finetune.core.bars import show_sampling
from finetune.core.batch import Tensors
from finetune.core.communicator import StopRequested
from finetune.core.memory import free_memory
from finetune.engine.run import Run
from finetune.errors import UserError
from finetune.parallel.lockstep import Lockstep, PeerLeft
from finetune.sampling.rollout import generate
from finetune.sampling.specs import VideoSpec, frame_rate, pictures_of

log = logging.getLogger(__name__)


class VideoSampler:
    """Makes one step's videos. All ranks make the same calls, and the data ranks share the prompts."""

    def __init__(self, run: Run, specs: list[VideoSpec], stop: Callable[[], bool]) -> None:
        self._run, self._specs = run, specs
        self._lockstep = Lockstep(run.runtime.comm, stop)
        self._pipeline: Any = None
        self._made: dict[int, dict[str, Any]] = {}  # the files that this rank has written

    def sample(self) -> list[dict[str, Any]]:
        """For each video, its `prompt` and its `error`, or its `file` and the files of any `inputs`."""
        run, errors = self._run, {}
        try:
            if failure := next(filter(None, run.runtime.comm.each(self._load)), None):
                errors = dict.fromkeys(range(len(self._specs)), failure)
            else:
                for indices in self._rounds():
                    errors |= self._run_round(indices)
        finally:
            self._pipeline = None
            free_memory(run.runtime.device)
        made = {index: files for share in run.runtime.comm.each(lambda: self._made) for index, files in share.items()}
        lines = []
        for index, spec in enumerate(self._specs):
            if index in errors:
                log.warning("No video for %r at step %d. %s", spec.prompt[:60], run.progress.step, errors[index])
            outcome = {"error": errors[index]} if index in errors else made[index]
            lines.append({"prompt": spec.prompt, **outcome})
        return lines

    def _load(self) -> str | None:
        try:
            self._pipeline = live_pipeline(self._run)
        except Exception as error:
            return self._describe(error)
        return None

    def _rounds(self) -> list[list[int]]:
        """The videos that are made at once, one on each data rank. Sharded ranks need equal numbers of passes."""
        layout, alike = self._run.runtime.layout, dict[object, list[int]]()
        for index, spec in enumerate(self._specs):
            # The shift decides which of two experts takes each step.
            passes = (spec.size, spec.steps, spec.guidance, spec.shift, spec.given)
            alike.setdefault(passes if layout.fsdp else None, []).append(index)
        ranks = layout.data_ranks
        return [pile[start : start + ranks] for pile in alike.values() for start in range(0, len(pile), ranks)]

    def _run_round(self, indices: list[int]) -> dict[int, str]:
        """One round. Returns the error of each video that failed."""
        runtime = self._run.runtime
        place = runtime.layout.data_rank(runtime.rank)
        own = indices[place % len(indices)]
        keeps = place < len(indices) and runtime.layout.reports(runtime.rank)
        # A rank with no video of its own still holds shards that the others need, so it repeats one of theirs.
        work = partial(self._make, own, keeps) if keeps or runtime.layout.fsdp else lambda: None
        outcome = self._attempt(work)
        outcomes = runtime.comm.each(lambda: (own, keeps, outcome))
        cause = next((outcome for _, _, outcome in outcomes if outcome), "The ranks made unlike numbers of passes.")
        errors: dict[int, str] = {}
        for index, keeper, outcome in outcomes:
            if keeper and outcome == "" and len(indices) > 1:
                errors |= self._run_round([index])  # another video's failure cut it short
            elif keeper and outcome is not None:
                errors[index] = outcome or cause
        return errors

    def _attempt(self, work: Callable[[], None]) -> str | None:
        """None, or what went wrong: the empty text if that was on another rank."""
        try:
            self._lockstep.run(work, watched_modules(self._run, self._pipeline))
        except StopRequested:
            raise
        except PeerLeft:
            return ""
        except Exception as error:
            log.debug("The sample failed.", exc_info=True)
            return self._describe(error)
        return None

    def _make(self, index: int, keep: bool) -> None:
        run, step = self._run, self._run.progress.step
        request = self._specs[index].request(self._text, run.family, run.recipe)
        precision, fps = run.recipe.train.precision, frame_rate(run.recipe.data, run.family)
        frames = generate(run.family, self._pipeline, request, run.recipe.objective, precision, run.runtime.device)
        if not keep:
            return
        inputs = {}
        for number, (label, pixels) in enumerate(pictures_of(request).items()):
            file = run.folder.sample_input(step, index, number, still=len(pixels) == 1)
            write_picture(file, pixels, fps)
            inputs[label] = self._relative(file)
        write_video(file := run.folder.sample_video(step, index), frames, fps)
        self._made[index] = {"file": self._relative(file)} | ({"inputs": inputs} if inputs else {})

    def _text(self, prompt: str) -> Tensors:
        return self._run.family.restore_text(self._run.cache.text(prompt))

    def _relative(self, file: Path) -> str:
        return file.relative_to(self._run.folder.path).as_posix()

    def _describe(self, error: Exception) -> str:
        runtime = self._run.runtime
        text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        if isinstance(error, torch.OutOfMemoryError):
            text = "Out of memory. Lower `validation.frames`, `height` or `width`, or use `finetune sample` later."
        return f"Rank {runtime.rank}: {text}" if runtime.layout.processes > 1 else text


def live_pipeline(run: Run) -> Any:
    """The stock pipeline around the denoisers that are training, without its text encoders."""
    pipeline = run.family.pipeline(run.for_pipeline(), run.runtime.device, text=False)
    _pin_device(pipeline, run.runtime.device)
    show_sampling(pipeline, hidden=not run.runtime.is_main)
    return pipeline


def watched_modules(run: Run, pipeline: Any) -> list[nn.Module]:
    """Decoders work in slices or tiles, so with the VAE's among them, a request to stop is seen in a long decoding."""
    parts = [getattr(pipeline, name, None) for name in {*run.models, "transformer", "transformer_2"}]
    return [part for part in (*parts, getattr(pipeline.vae, "decoder", None)) if isinstance(part, nn.Module)]


def _pin_device(pipeline: Any, device: torch.device) -> None:
    """A pipeline works on the device of its first part, but an offloaded denoiser lies on the CPU between calls."""
    if pipeline.device.type != device.type:
        pipeline.__class__ = type(type(pipeline).__name__, (type(pipeline),), {"device": device})
