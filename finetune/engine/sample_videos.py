"""Sample videos from the live models, in the middle of a run."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from finetune.artifacts.video import write_picture, write_video
from finetune.core.bars import show_sampling
from finetune.core.batch import Tensors
from finetune.core.communicator import StopRequested
from finetune.core.memory import free_memory
from finetune.core.pictures import Text
from finetune.data.texts import SampleText
from finetune.engine.run import Run
from finetune.errors import UserError
from finetune.families.requests import Generated, SampleRequest
from finetune.models.helpers import helping_samples
from finetune.parallel.lockstep import Lockstep, PeerLeft
from finetune.sampling.rollout import generate
from finetune.sampling.specs import VideoSpec, frame_rate, pictures_of

log = logging.getLogger(__name__)

Generate = Callable[[SampleRequest], Generated]


class VideoJob(Protocol):
    """One video that every validation makes."""

    @property
    def entry(self) -> dict[str, Any]:
        """What `validation.jsonl` says of it even if it fails, with its `prompt`."""

    @property
    def passes(self) -> object:
        """Equal for two videos that take the same forward passes."""

    def make(self, generate: Generate, keep: bool) -> dict[str, Any]:
        """The rest of its entry. A rank that does not `keep` it takes part in the passes, and writes nothing."""


@dataclass(frozen=True)
class PromptVideo:
    run: Run
    index: int
    spec: VideoSpec

    @property
    def entry(self) -> dict[str, Any]:
        return {"prompt": self.spec.prompt}

    @property
    def passes(self) -> object:
        spec = self.spec
        return spec.size, spec.steps, spec.guidance, spec.shift, spec.given  # the shift decides between two experts

    def make(self, generate: Generate, keep: bool) -> dict[str, Any]:
        run = self.run
        request = self.spec.request(cached_text(run), run.family, run.recipe)
        made = generate(request)
        if not keep:
            return {}
        inputs = write_inputs(run, f"{self.index:02d}", pictures_of(request))
        file, fps = run.folder.sample_video(run.progress.step, self.index), frame_rate(run.recipe.data, run.family)
        write_video(file, made.frames, fps, audio=made.audio, sample_rate=made.sample_rate)
        return {"file": run.folder.relative(file)} | sound_entry(made) | inputs


def sound_entry(made: Generated) -> dict[str, Any]:
    return {} if made.audio is None else {"audio": True}


def cached_text(run: Run) -> Callable[[Text | SampleText], Tensors]:
    return lambda prompt: run.family.restore_text(run.cache.text(prompt))


def write_inputs(run: Run, video: str, pictures: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Write what a video was given, and return the part of its entry that names the files."""
    inputs = {}
    for number, (label, pixels) in enumerate(pictures.items()):
        file = run.folder.sample_input(run.progress.step, video, number, still=len(pixels) == 1)
        write_picture(file, pixels, frame_rate(run.recipe.data, run.family))
        inputs[label] = run.folder.relative(file)
    return {"inputs": inputs} if inputs else {}


class VideoSampler:
    """Makes one step's videos. All ranks make the same calls, and the data ranks share the videos."""

    def __init__(self, run: Run, jobs: Sequence[VideoJob], stop: Callable[[], bool]) -> None:
        self._run, self._jobs = run, jobs
        self._lockstep = Lockstep(run.runtime.comm, stop)
        self._pipeline: Any = None
        self._made: dict[int, dict[str, Any]] = {}  # of the videos that this rank has written

    def sample(self) -> list[dict[str, Any]]:
        """For each video, its entry, with an `error` or else a `file`."""
        run, errors = self._run, {}
        try:
            if failure := next(filter(None, run.runtime.comm.each(self._load)), None):
                errors = dict.fromkeys(range(len(self._jobs)), failure)
            else:
                for indices in self._rounds():
                    errors |= self._run_round(indices)
        finally:
            self._pipeline = None
            free_memory(run.runtime.device)
        made = {index: files for share in run.runtime.comm.each(lambda: self._made) for index, files in share.items()}
        lines = []
        for index, job in enumerate(self._jobs):
            if index in errors:
                subject = job.entry.get("clip") or job.entry["prompt"][:60]
                log.warning("No video for %r at step %d. %s", subject, run.progress.step, errors[index])
            outcome = {"error": errors[index]} if index in errors else made[index]
            lines.append(job.entry | outcome)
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
        for index, job in enumerate(self._jobs):
            alike.setdefault(job.passes if layout.fsdp else None, []).append(index)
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
        outcome = self._jobs[index].make(self._generate, keep)
        if keep:
            self._made[index] = outcome

    def _generate(self, request: SampleRequest) -> Generated:
        return generate_live(self._run, self._pipeline, request)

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


def generate_live(run: Run, pipeline: Any, request: SampleRequest) -> Generated:
    """From a `live_pipeline`, with the sampling helpers on."""
    recipe = run.recipe
    with helping_samples(pipeline, run.sample_helpers):
        return generate(run.family, pipeline, request, recipe.objective, recipe.train.precision, run.runtime.device)


def watched_modules(run: Run, pipeline: Any) -> list[nn.Module]:
    """Decoders work in slices or tiles, so with the VAE's among them, a request to stop is seen in a long decoding."""
    parts = [getattr(pipeline, name, None) for name in {*run.models, "transformer", "transformer_2"}]
    return [part for part in (*parts, getattr(pipeline.vae, "decoder", None)) if isinstance(part, nn.Module)]


def _pin_device(pipeline: Any, device: torch.device) -> None:
    """A pipeline works on the device of its first part, but an offloaded denoiser lies on the CPU between calls."""
    if pipeline.device.type != device.type:
        pipeline.__class__ = type(type(pipeline).__name__, (type(pipeline),), {"device": device})
