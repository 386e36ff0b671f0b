"""Held-out clips, made anew from their first frames and their own conditions, and scored against the real ones."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import fsum, nan
from typing import Any

import numpy as np
import torch
from PIL import Image

from finetune.artifacts.video import write_video
from finetune.config.monitoring import PSNR, PromptSettings, SampleSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Tensors
from finetune.data import Sample
from finetune.data.attachments import decode_attachments
from finetune.data.decoding import Request, decode
from finetune.data.sounds import decode_sounds
from finetune.data.texts import text_of
from finetune.engine.run import Run
from finetune.engine.sample_videos import Generate, cached_text, sound_entry, write_inputs
from finetune.errors import UserError, counted
from finetune.families.base import Family
from finetune.families.requests import SampleRequest
from finetune.sampling.scores import Metric, one_number, psnr
from finetune.sampling.specs import VideoSpec, check_sampler, frame_rate, video_spec

log = logging.getLogger(__name__)


def clips_to_roll_out(held_out: Iterable[Sample], count: int) -> list[Sample]:
    """A window of each file before a second of any. Stills are passed over, as they would be given whole."""
    windows, turns = Counter[str](), []
    for sample in held_out if count else ():
        if sample.bucket.frames > 1:
            turns.append((windows[sample.media.digest], sample))
            windows[sample.media.digest] += 1
    return [sample for _, sample in sorted(turns, key=lambda pair: pair[0])[:count]]


def check_rollouts(recipe: Recipe, family: Family, held_out: Iterable[Sample]) -> None:
    """Refuse, before weights load, rollouts that could not be made."""
    count, objective = recipe.validation.rollouts, recipe.objective
    if family.task != "i2v" and not family.takes_frames_anywhere:
        raise UserError(
            f"`validation.rollouts` starts each held-out clip from its first frame, which this {family.name} model "
            "cannot be given: it is not image-to-video, and takes no noise level per frame. Remove that key."
        )
    clips = clips_to_roll_out(held_out, count)
    if not clips:
        raise UserError(
            "`validation.rollouts` needs held-out clips, and this run has none (stills do not count). Set "
            "`data.holdout`, or give a source `role: holdout`."
        )
    if len(clips) < count:
        log.warning("`validation.rollouts` is %d, but the run holds out only %s.", count, counted(len(clips), "clip"))
    # Which sampler makes a video depends on the names of its conditions alone.
    inputs = {one.name: torch.empty(0) for one in clips[0].inputs if one.name in family.streams}
    request = replace(
        _spec(clips[0], recipe).request(lambda _: {}, family, recipe),
        **_given_frames(np.zeros((1, 1, 1, 3), np.uint8), family),
        inputs=inputs,
        extras=dict.fromkeys(recipe.data.extras, torch.empty(0)),
    )
    check_sampler(request, recipe, family, "A held-out rollout", "`validation.{}`".format)
    blocks = objective.causal or objective.chunks
    practised = objective.first_frame or objective.leading_frames or objective.frames_per_timestep
    if family.task != "i2v" and not practised and not (blocks and blocks.frames == 1):
        log.warning(
            "`validation.rollouts` gives the model a clean first frame, which this run never trains it with. Unless it "
            "has learnt that already, set `objective.first_frame`."
        )


@dataclass(frozen=True)
class HeldOutRollout:
    run: Run
    index: int
    sample: Sample
    metrics: Mapping[str, Metric]

    @property
    def entry(self) -> dict[str, Any]:
        return {"prompt": self.sample.captions[0], "clip": self.sample.path}

    @property
    def passes(self) -> object:
        return self.sample.bucket.size, *(one.name for one in self.sample.inputs)

    def make(self, generate: Generate, keep: bool) -> dict[str, Any]:
        run, step, real = self.run, self.run.progress.step, self._real_frames()
        request = self._request(real)
        made = generate(request)
        if not keep:
            return {}
        (file, truth), fps = run.folder.rollout_videos(step, self.index), frame_rate(run.recipe.data, run.family)
        write_video(file, made.frames, fps, audio=made.audio, sample_rate=made.sample_rate)
        audio, sample_rate = self._real_sound()
        write_video(truth, real, fps, audio=audio, sample_rate=sample_rate)
        inputs = {name: pixels.numpy() for name, pixels in request.inputs.items()}
        outcome = {"file": run.folder.relative(file), "truth": run.folder.relative(truth)} | sound_entry(made)
        outcome |= {} if audio is None else {"truth_audio": True}
        return outcome | write_inputs(run, f"rollout-{self.index:02d}", inputs) | self._score(made.frames.numpy(), real)

    def _real_frames(self) -> np.ndarray:
        """As the VAE got them."""
        ((_, frames),) = decode([Request(self.sample.media, self.sample.cut)], self.run.recipe.data.workers)
        if isinstance(frames, str):
            raise UserError(f"{self.sample.path} can no longer be read: {frames}.")
        return frames.pixels

    def _real_sound(self) -> tuple[np.ndarray | None, int | None]:
        """As the audio encoder got it, with its rate. Both are None where it trained no sound."""
        if audio := self.run.cache.audio:
            ((_, _, sound),) = decode_sounds([self.sample], audio, self.run.recipe.data.workers)
            if sound:
                return sound.waveform, audio.sample_rate
        return None, None

    def _request(self, real: np.ndarray) -> SampleRequest:
        run, sample = self.run, self.sample
        attached = [(sample, one) for one in sample.inputs if one.name in run.family.streams]
        inputs: Tensors = {}
        for (_, one), pixels in decode_attachments(attached, run.cache.source_frames, run.recipe.data.workers):
            if isinstance(pixels, str):
                raise UserError(f"{sample.path} can no longer be used: {pixels}.")
            inputs[one.name] = torch.tensor(pixels)
        spec, text = _spec(sample, run.recipe), cached_text(run)
        return replace(
            spec.request(lambda _: {}, run.family, run.recipe),
            text=text(text_of(sample, spec.prompt, run.family.text_pictures[0])),
            negative=text(spec.negative_prompt),
            **_given_frames(real, run.family),
            inputs=dict(sorted(inputs.items())),
            extras=run.cache.read(sample).extras,
        )

    def _score(self, generated: np.ndarray, real: np.ndarray) -> dict[str, Any]:
        """A metric that fails costs neither the video nor the other scores."""
        made = slice(1, -1 if self.run.family.needs_last_image else None)
        scores, errors = {PSNR: psnr(generated[made], real[made])}, {}
        for name, metric in self.metrics.items():
            try:
                with torch.no_grad():
                    scores[name] = one_number(metric(generated.copy(), real.copy()), "Its result")
            except Exception as error:
                log.debug("The metric failed.", exc_info=True)
                scores[name] = nan
                errors[name] = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        return {"scores": scores} | ({"metric_errors": errors} if errors else {})


def mean_scores(entries: Sequence[Mapping[str, Any]], metrics: Iterable[str], step: int) -> dict[str, float]:
    """NaN for a score that some clip lacks, since a mean of the others would not compare with other steps'."""
    means = {}
    for name in (PSNR, *metrics):
        if failed := next((entry for entry in entries if name in entry.get("metric_errors", ())), None):
            error = failed["metric_errors"][name]
            log.warning("The metric `%s` failed on %s at step %d. %s", name, failed["clip"], step, error)
        scores = [entry.get("scores", {}).get(name, nan) for entry in entries]
        means[name] = fsum(scores) / len(scores) if np.isfinite(scores).all() else nan
    return means


def _spec(sample: Sample, recipe: Recipe) -> VideoSpec:
    """With the sampler's settings from `validation`. Its sizes, frames and conditions are for the prompts."""
    sampler = recipe.validation.model_dump(include={"steps", "guidance", "shift", "negative_prompt", "seed"})
    return video_spec(PromptSettings(prompt=sample.captions[0]), SampleSettings(**sampler), sample.bucket.size)


def _given_frames(real: np.ndarray, family: Family) -> dict[str, Any]:
    if family.task != "i2v":
        return {"known": {0: torch.tensor(real[:1])}}
    return {
        "image": Image.fromarray(real[0]),
        "last_image": Image.fromarray(real[-1]) if family.needs_last_image else None,
    }
