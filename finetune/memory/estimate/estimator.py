"""The memory of a step, by bucket and memory plan, on one rank's device and on its host."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from math import ceil
from typing import NamedTuple

from torch import nn

from finetune.config.model import LoraSettings
from finetune.config.objective import CausalSettings
from finetune.config.recipe import Recipe
from finetune.data import Bucket, Cache, Survey
from finetune.families.base import Family
from finetune.memory.estimate.fake_tensors import FakeTensors, undisturbed
from finetune.memory.estimate.helpers import HelperMemory
from finetune.memory.estimate.inputs import Inputs, fullest
from finetune.memory.estimate.resident import narrow_layers, resident_bytes, stage_share
from finetune.memory.estimate.roles import further_roles, further_starts
from finetune.memory.estimate.tracing import Trace, Tracer
from finetune.memory.policy import Shape
from finetune.methods.custom import Functions, levels_per_frame
from finetune.methods.registry import METHODS
from finetune.models.helpers import helping
from finetune.models.memory_plan import MemoryPlan
from finetune.models.meta import DTYPES, build_meta_model, set_dtypes
from finetune.models.skeleton import skeleton
from finetune.objectives.chunks import chunks_of
from finetune.parallel.layout import Layout

OWN_METHOD = "a method of your own may make any number of forward passes"

_NEAR = 0.85  # A pass with this share of the largest one's tokens is scaled from it, and not traced.


class NoEstimate(Exception):
    """The message says why."""


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes of tensors at one rank's peak."""

    weights: int  # on the device
    state: int  # on the device: AdamW's moments and the moving average
    step: int  # on the device, above those: activations, gradients and temporaries
    host: int  # what is kept off the device, the next update's batches, and a checkpoint while it is written

    @property
    def device(self) -> int:
        return self.weights + self.state + self.step


class _Gradients(NamedTuple):
    """How the gradients count. One field is set."""

    standing: int = 0  # bytes that are there all through a pass
    share: float = 0.0  # of each new gradient, which is traced
    final: int = 0  # bytes that are there by the end of the backward pass, whatever activations have left


class Estimator:
    """For the uncompiled model and full-length captions. `recipe` has its precision and `batches_per_step` resolved."""

    def __init__(
        self,
        recipe: Recipe,
        family: Family,
        layout: Layout,
        survey: Survey,
        *,
        gpu: bool,
        stored: Cache | None = None,
        per_frame: bool | None = None,
    ) -> None:
        """`per_frame` is whether noise levels differ inside a sample. Without it, the recipe tells."""
        if recipe.method.name not in METHODS:
            raise NoEstimate(OWN_METHOD)
        self._recipe, self._family, self._layout, self._gpu = recipe, family, layout, gpu
        buckets = survey.samples.buckets
        self.shapes = {bucket: Shape.largest(bucket, family, recipe.objective.chunks) for bucket in buckets}
        chunks = max(len(chunks_of(family.geometry.latent_size(b.size)[0], recipe.objective.chunks)) for b in buckets)
        chunks *= max(bucket.batch_size // shape.batch for bucket, shape in self.shapes.items())
        self._passes = ceil(int(recipe.train.batches_per_step) * chunks / layout.data_ranks)
        if per_frame is None:
            functions = Functions.gather(recipe.objective, noise_levels=None)
            per_frame = levels_per_frame(recipe.objective, family, functions, buckets)
        self._per_frame = per_frame
        self._traced, self._interpolated = cache(self._trace), cache(self._interpolate)
        with attempt():
            fakes, model = FakeTensors(), self._model(family, recipe.lora)
            self._held = resident_bytes(model, family, recipe, layout)
            self._others = further_roles(recipe, family, layout, model, self._model)
            self.blocks = len(family.blocks(model))
            self._stage = stage_share(self.blocks, layout)
            self._inputs = Inputs(family, fullest(survey.samples), stored, fakes, _traced_pass(recipe), recipe.data.fps)
            # FSDP2 casts each unit's weights as it gathers them, so autocast makes no copies of its own.
            fakes.adopt(model, DTYPES[recipe.train.precision] if layout.fsdp else None)
            offloads = bool(recipe.memory.offload_activations)
            guided = recipe.objective.guided
            self._tracer = Tracer(model, family, recipe.train, layout, fakes, offloads=offloads, guided=guided, gpu=gpu)
            self._helpers = HelperMemory(family, DTYPES[recipe.train.precision])
            self._helping = partial(helping, model, self._helpers.stand_ins(model, fakes))
        if self._others.widest_trained > 1:
            raise NoEstimate("the critic is a larger model than the student")

    def footprint(self, bucket: Bucket, plan: MemoryPlan | str) -> Footprint:
        """A mode's name stands for that mode in every block, with all that can leave the device on the host."""
        held, recipe, experts = self._held, self._recipe, len(self._family.denoisers)
        plan = MemoryPlan(plan) if isinstance(plan, str) else plan
        trace = self._interpolated(self.shapes[bucket], plan.mode)
        if plan.faster:
            trace = trace.ending_as(self._interpolated(self.shapes[bucket], plan.fastest), plan.faster)
        activations, offloaded = self._activations(trace, plan.resident_activations)
        activations = self._with_passes_without_gradients(activations, trace, self.shapes[bucket])
        streamed, fetched = sum(held.streamed), held.fetched(recipe.memory.resident_blocks or plan.resident_weights)
        weights, state = experts * (held.trained + held.frozen - streamed), experts * held.state
        host = experts * (streamed + held.trained + held.state) + offloaded
        host += trace.batch * self._passes * 2
        others = self._others
        weights, state = weights + others.weights, state + others.state
        host += others.streamed + others.trained + others.state
        if recipe.parallel.cpu_offload:
            host, weights, state = host + weights + state + held.trained, 0, 0
        weights, host = weights + round(self._helpers.device * self._stage), host + self._helpers.host
        step = activations + max(held.visiting, others.visiting) + fetched + self._gradients().standing
        return Footprint(weights=weights, state=state, step=step, host=host)

    def between_steps(self, bucket: Bucket, plan: MemoryPlan | str) -> Footprint:
        """What the run holds while its denoiser makes a sample video: no activations, and no resident blocks."""
        step = self._held.visiting + self._held.fetched(0) + self._gradients().standing
        return replace(self.footprint(bucket, plan), step=step)

    def _with_passes_without_gradients(self, activations: int, trace: Trace, shape: Shape) -> int:
        """A wider teacher runs beside what the student keeps. A rollout's KV cache is gone before anything is kept."""
        working, causal = trace.peak - sum(trace.kept), self._recipe.objective.causal
        activations += round(working * (self._others.widest - 1))
        if causal is None or self._recipe.method.name != "self_forcing":
            return activations
        earlier = (shape.frames - 1) // causal.frames * causal.frames
        remembered = earlier if causal.context is None else min(earlier, causal.context)
        a_frame = trace.carried / (shape.frames + earlier)  # in one layer, of its keys or of its values
        return max(activations, round(2 * self.blocks * remembered * a_frame) + working)

    def _model(self, family: Family, lora: LoraSettings | None, trains: bool = True) -> nn.Module:
        """The largest of the experts stands for each."""
        recipe, names = self._recipe, [one.name for one in family.denoisers]
        name = max(names, key=lambda name: _count(skeleton(family, name))) if len(names) > 1 else names[0]
        model = build_meta_model(name, family, lora, recipe.seed, start={}).model
        if not (trains or lora):
            model.requires_grad_(False)
        set_dtypes(model, DTYPES[recipe.train.precision])
        if self._layout.tensor > 1 and (split := family.tensor_split(model)):
            narrow_layers(model, split, self._layout.tensor)
        return model

    def _gradients(self) -> _Gradients:
        layout, trained = self._layout, self._held.trained
        shards, on_device = layout.shards * layout.context, not self._recipe.parallel.cpu_offload
        if layout.processes > 1 and not layout.fsdp:
            return _Gradients(standing=trained * len(self._family.denoisers) + self._others.trained)  # DDP's buckets
        if self._passes > 1 and layout.fsdp and self._recipe.lora:
            return _Gradients(standing=trained * (shards + on_device))  # A LoRA's stay whole until the last pass.
        if self._passes > 1 or layout.pipeline > 1:
            return _Gradients(standing=trained * on_device)
        # Offloaded activations do not make room for gradients as they go.
        if self._recipe.memory.offload_activations:
            return _Gradients(final=trained * on_device)
        return _Gradients(share=on_device / shards)

    def _activations(self, trace: Trace, resident: int) -> tuple[int, int]:
        """On the device, and offloaded."""
        layout, passes, in_flight, buffers = self._layout, 1, 1, 0
        if layout.pipeline > 1:
            passes = min(self._passes, layout.group_size)
            in_flight = min(passes, layout.pipeline) if self._recipe.parallel.pipeline_schedule == "1f1b" else passes
            buffers = 2 * passes * trace.carried
        kept, offloaded = round(sum(trace.kept) * self._stage * in_flight), 0
        if self._recipe.memory.offload_activations and trace.kept:
            moved = trace.kept[: self.blocks - resident]
            leaving = round(sum(moved) * self._stage * in_flight)
            # Autocast holds on to its copies of the trained weights. FSDP2 makes none.
            casts = 0 if layout.fsdp or self._recipe.train.precision == "fp32" else self._held.trained // 2
            casts = casts * len(moved) // self.blocks
            offloaded = max(0, leaving - casts)
            # The peak comes as the backward pass begins, or as it ends, with two blocks' activations on the device.
            first, last = (min(kept, one + casts) for one in (kept - leaving, 2 * max(trace.kept)))
            kept = max(first, last + self._gradients().final)
        return trace.peak - sum(trace.kept) + kept + buffers + passes * trace.batch * self._gpu, offloaded

    def _interpolate(self, shape: Shape, mode: str) -> Trace:
        """Only the ends of each batch size's range are traced. Memory is convex in tokens, so a line errs high."""
        alike = sorted((one for one in self.shapes.values() if one.batch == shape.batch), key=self._tokens)
        least, own, most = (self._tokens(one) for one in (alike[0], shape, alike[-1]))
        largest = self._traced(alike[-1], mode)
        if own >= _NEAR * most:
            return largest
        return self._traced(alike[0], mode).towards(largest, (own - least) / (most - least))

    def _trace(self, shape: Shape, mode: str) -> Trace:
        with attempt(), self._helping():
            batch = self._inputs.batch(shape, per_frame=self._per_frame)
            return self._tracer.trace(batch, mode, self._gradients().share)

    def _tokens(self, shape: Shape) -> int:
        return self._family.geometry.tokens(shape.size)


def upper_bound(recipe: Recipe, family: Family, layout: Layout, survey: Survey) -> int:
    """Several times what any mode needs, in no time. It spares small models the tracing."""
    geometry, total = family.geometry, 0
    shapes = {Shape.largest(bucket, family, recipe.objective.chunks) for bucket in survey.samples.buckets}
    with attempt():
        families = [family, *(start.family for _, start in further_starts(recipe, family))]
        for model in (skeleton(one, denoiser.name) for one in families for denoiser in one.denoisers):
            features = sum(sum(value.shape[:2]) for value in model.parameters() if value.ndim > 1)
            adapters = features * recipe.lora.rank if recipe.lora else 0
            lengths = [(one.batch, geometry.tokens(one.size) + family.text_length) for one in shapes]
            # A block may hold a mask of all pairs of tokens.
            one_pass = max(count * n * (32 * features + 4 * n * len(family.blocks(model))) for count, n in lengths)
            total += 32 * (_count(model) + adapters) + layout.group_size * one_pass
    return total


def _traced_pass(recipe: Recipe) -> CausalSettings | None:
    """Self-forcing takes its gradients by teacher forcing, whatever trained the stage before."""
    causal = recipe.objective.causal
    if causal and recipe.method.name == "self_forcing":
        return causal.model_copy(update={"forcing": "teacher"})
    return causal


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@contextmanager
def attempt() -> Iterator[None]:
    """A family's code may do anything with tensors that it takes to have values."""
    try:
        with undisturbed():
            yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise NoEstimate(f"the model does not run without weights ({type(error).__name__}: {reason})") from error
