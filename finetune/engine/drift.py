"""Drift: how far the model's predictions have moved from the base model's, as a share of their size.

Both see the same noised clips, without any helper, so the figure is that of an export. A LoRA run finds the base
model under its adapters. A full finetune has it only at step 0, and keeps what it predicted then in the run's folder.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext

import torch
from safetensors.torch import save

from finetune.config.objective import FURTHER_FRAMES
from finetune.config.recipe import Recipe
from finetune.core.batch import Tensors
from finetune.core.files import atomic_file
from finetune.data import BatchSampler, MicroBatch, Survey
from finetune.data.file_index import key_of
from finetune.engine.held_out_loss import evaluate, levels_of
from finetune.engine.plan import build_update
from finetune.engine.run import Run
from finetune.errors import UserError
from finetune.methods import Loss, Method, Models, Rng, WorkItem
from finetune.weights.tensors import TensorFile

log = logging.getLogger(__name__)

_USUAL_CLIPS = 4
_VALUES = 16_384  # of each prediction, at random places. All of a long clip's would take tens of megabytes.
_SHAPE_THE_INPUT = {"first_frame", *FURTHER_FRAMES, "max_keyframes", "max_leading_frames", "chunks", "causal"}


def drift_clips(recipe: Recipe, found: Survey) -> list[MicroBatch]:
    """Each clip by itself. Empty if drift is not measured."""
    count = recipe.validation.drift
    if count is None:
        count = _USUAL_CLIPS if found.holdout else 0
    if not count:
        return []
    if not found.holdout and found.samples.prompts:
        raise UserError(
            "`validation.drift` needs clips, and this run has prompts. Hold some clips out, or set it to 0."
        )
    sampler = BatchSampler(found.holdout or found.samples, recipe.seed)
    batches = sampler.batches(0, min(count, sampler.batches_per_epoch))
    return [MicroBatch(batch.bucket, (sample,)) for batch in batches for sample in batch.samples][:count]


class Drift:
    """All ranks make the same calls."""

    def __init__(self, run: Run) -> None:
        self._run, self.clips = run, drift_clips(run.recipe, run.cache.survey)
        self._base: Tensors | None = None

    def measure(self, stop: Callable[[], bool]) -> dict[str, float]:
        """By stream, |p - p_base| / |p_base|. Empty if a full finetune has missed its base model."""
        if self._base is None:
            self._base = self._find_base(stop)
        if not self._base:
            return {}
        moved, size = defaultdict[str, float](float), defaultdict[str, float](float)
        for name, values in sorted(self._predict(stop).items()):
            stream, base = name.rpartition("/")[2], self._base[name].double()
            moved[stream] += (values - base).square().sum().item()
            size[stream] += base.square().sum().item()
        return {stream: (moved[stream] / size[stream]) ** 0.5 for stream in sorted(size, reverse=True) if size[stream]}

    def _find_base(self, stop: Callable[[], bool]) -> Tensors:
        run = self._run
        if run.recipe.lora:
            return self._predict(stop, adapters=False)
        if run.progress.step:
            return run.runtime.comm.first(self._read)
        base = self._predict(stop)
        run.runtime.comm.first(lambda: self._write(base))
        return base

    def _predict(self, stop: Callable[[], bool], *, adapters: bool = True) -> Tensors:
        """By denoiser, level, clip, chunk and stream."""
        run = self._run
        own: Tensors = {}
        for denoiser in run.family.denoisers:
            update = build_update(0, self.clips, denoiser, run.roles.first, run.family)
            switch = run.roles.models[denoiser.name][run.roles.first].switch
            for level in levels_of(denoiser)[::2]:
                # Of pipeline stages only the last calls the method, and it may have no adapter.
                probe = _Probe(adapters or not switch.layers)
                with nullcontext() if adapters else switch.using(None):
                    evaluate(run, probe, update, level, stop, helped=False)
                own |= {f"{denoiser.name}/{level:.3g}/{name}": values for name, values in probe.values.items()}
        return {name: values for share in run.runtime.comm.each(lambda: own) for name, values in share.items()}

    def _inputs(self) -> str:
        """Names what the model is shown."""
        recipe, samples = self._run.recipe, (clip.samples[0] for clip in self.clips)
        clips = [(one.keys, one.captions, one.extras) for one in samples]
        return key_of(clips, recipe.objective.model_dump(include=_SHAPE_THE_INPUT), self._run.family.trains_audio)

    def _write(self, base: Tensors) -> None:
        path = self._run.folder.drift_file
        try:
            with atomic_file(path) as partial:
                partial.write_bytes(save(base, {"inputs": self._inputs()}))
        except OSError as error:
            log.warning("%s cannot be written: %s. After a resume, no drift is measured.", path, error.strerror)

    def _read(self) -> Tensors:
        path = self._run.folder.drift_file
        try:
            file = TensorFile(path)
            if file.header.metadata.get("inputs") == self._inputs():
                return {name: file.read(name).clone() for name in file.header.shapes}
            problem = "The clips to measure it on, or the frames that they give, have changed since."
        except UserError:
            problem = f"{path} should hold its predictions, and is missing or damaged."
        log.warning(
            "No drift is measured, since a full finetune has its base model only at step 0. %s "
            "`validation.drift: 0` ends this warning.",
            problem,
        )
        return {}


class _Probe(Method):
    """Keeps some of the scored values of each prediction. Their places depend on the clip alone."""

    def __init__(self, adapters: bool) -> None:
        self._adapters = adapters
        self.values: Tensors = {}

    def loss(self, item: WorkItem, models: Models, rng: Rng) -> Loss:
        predictions = models.predict_streams(models.turn, item.batch, adapters=self._adapters)
        for stream, weights in () if item.filler else item.weights.items():
            scored = predictions[stream].masked_select(weights > 0).cpu()
            places = torch.randperm(len(scored), generator=rng.per_sample(f"drift of {stream}")[0])[:_VALUES]
            self.values[f"{rng.positions[0]}/{rng.frame}/{stream}"] = scored[places]
        return Loss(item.batch.levels.new_zeros(1))
