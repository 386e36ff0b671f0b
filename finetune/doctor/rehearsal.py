"""`--recipe`: a few steps of the recipe's largest bucket, with random weights, in a folder of our own."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

from finetune.artifacts.video import write_video
from finetune.config.data import SourceSettings
from finetune.config.monitoring import ValidationSettings
from finetune.config.recipe import Recipe
from finetune.core.communicator import Communicator
from finetune.core.memory import device_budget, host_budget
from finetune.data import BatchSampler, Bucket, Survey, survey
from finetune.data.buckets import BatchSizes, source_buckets
from finetune.data.sources.record import Extra
from finetune.doctor.random_model import lend_tokenizers, with_random_model
from finetune.doctor.report import Failed
from finetune.doctor.trials import Trial
from finetune.engine.context import settle_context
from finetune.engine.epochs import planned_steps, with_steps
from finetune.engine.resolve import resolve, resolve_hardware
from finetune.engine.start import join_launch
from finetune.errors import counted
from finetune.families.base import Family
from finetune.families.cost import cost_of
from finetune.memory.budget import gigabytes
from finetune.memory.checkpointing import choose_checkpointing
from finetune.memory.estimate import Estimator, Footprint, NoEstimate, upper_bound
from finetune.memory.out_of_memory import bucket_name, remedies
from finetune.memory.policy import CheckpointingPolicy
from finetune.methods.method import Method
from finetune.methods.registry import METHODS
from finetune.methods.starts import names_a_lora
from finetune.models.checks import check_weight_options
from finetune.models.memory_plan import MemoryPlan
from finetune.models.meta import DTYPES
from finetune.models.skeleton import skeleton
from finetune.parallel.runtime import Runtime
from finetune.sampling.specs import frame_rate

REMEDY = "Do as the message says, or change the recipe. `finetune plan` checks one without running it."

_TIMED_STEPS = 3
_TURNS = 20  # steps, over which the shares of a method's roles are counted
_TIMED_SECONDS = 30  # no further step is begun after this long
_LONGEST_CPU_STEP = 300  # seconds
# Running out of a GPU's memory is harmless, and compiling saves some, so a near miss is tried. The host's kills.
_NEAR_MISS = 1.25


@dataclass(frozen=True, kw_only=True)
class _Setup:
    recipe: Recipe  # of the random model
    rows: list[dict[str, Any]]  # its dataset
    steps: int  # of the real run
    bucket: Bucket
    mean_share: float | None  # an average micro-batch's tokens over the bucket's, where the data is known
    plan: MemoryPlan
    estimate: int | None  # bytes


def rehearse(recipe: Recipe, folder: Path, facts: dict[str, Any]) -> str:
    """All ranks call it, with the same `folder`."""
    with ExitStack() as stack:
        recipe, runtime = join_launch(_detached(recipe, folder), stack)
        setup = _set_up(*resolve(recipe), runtime, folder)
    with _watching_host() as host, _within_budget(runtime.device), Trial(setup.recipe, dataset=setup.rows) as trial:
        runtime, train = trial.run.runtime, trial.recipe.train
        trial.run.executor.checkpointing = CheckpointingPolicy(setup.plan)
        module = None if runtime.device.type == "cpu" else torch.get_device_module(runtime.device)
        if module:
            module.reset_peak_memory_stats(runtime.device)
        first_seconds, seconds = _time_steps(trial)
        peak = module.max_memory_allocated(runtime.device) if module else max(host) - host[0]
        measured, blocks = max(runtime.comm.each(lambda: peak)), str(trial.run.forwards)
    figures = facts["recipe"] = {
        "bucket": setup.bucket.size,
        "batch_size": setup.bucket.batch_size,
        "batches_per_step": train.batches_per_step,
        "layout": str(runtime.layout),
        "precision": train.precision,
        "checkpointing": str(setup.plan),
        "blocks": blocks,
        "measured_bytes": measured,
        "estimated_bytes": setup.estimate,
        "first_step_seconds": first_seconds,
        "seconds_per_step": seconds,
        "steps": setup.steps,
        "hours": setup.steps * seconds * (setup.mean_share or 1) / 3600,
    }
    return _describe(figures, setup, runtime.device)


def _detached(recipe: Recipe, folder: Path) -> Recipe:
    """It writes only into `folder`, validates nothing, tells no tracker and reads no weights. A step costs the same."""
    changes: dict[str, Any] = {"output_dir": folder / "rehearsal", "data.cache_dir": None}
    changes |= {"logging.trackers": [], "logging.profile": [], "model.helpers.samples": []}
    changes |= {"checkpoint.every": None, "checkpoint.every_minutes": None}
    if recipe.lora:
        changes["lora.init_from"] = None
    if METHODS.get(recipe.method.name, Method) is not Method:
        # Only a role that starts as another pipeline costs anything else than one that starts as the model.
        for role in ("teacher", "critic"):
            start = getattr(recipe.method, role, None)
            if names_a_lora(start) if start else role == "teacher":
                changes[f"method.{role}"] = recipe.model.path
    model = recipe.model.model_copy(update={"files": {}})
    return recipe.model_copy(update={"model": model, "validation": ValidationSettings(drift=0)}).with_overrides(changes)


def _set_up(recipe: Recipe, family: Family, runtime: Runtime, folder: Path) -> _Setup:
    comm, layout = runtime.comm, runtime.layout
    recipe = resolve_hardware(recipe, None, precision=runtime.best_precision(), data_ranks=layout.data_ranks)
    check_weight_options(recipe.memory, layout, lora=recipe.lora is not None)
    runtime.require_shared(recipe.cache_dir, "TMPDIR")
    own = _local_data(recipe, family, comm)
    if own is not None:
        recipe = with_steps(recipe, planned_steps(recipe, BatchSampler(own.samples, recipe.seed).batches_per_epoch))
    bucket, mean_share, extras = _largest_bucket(recipe, family, own)
    rows = comm.first(lambda: _write_sample(bucket, extras, frame_rate(recipe.data, family), family, folder))
    rows = [row | dict.fromkeys(recipe.data.inputs, row["video"]) for row in rows]
    shape = dict(zip(("frames", "height", "width"), bucket.size, strict=True)) | {"batch_size": bucket.batch_size}
    blank = {"data.sources": [], "data.buckets": [shape], "data.holdout": 0, "data.workers": 0, "data.windows": None}
    found = survey(
        recipe.with_overrides(blank), family.geometry, letterboxed=family.letterboxed, comm=comm, dataset=rows
    )
    recipe, context = settle_context(recipe, family, layout, own or found)
    if context:
        runtime.share_tokens(context.size)
    lend_tokenizers(family)
    # Fixed here, so that the estimate and the measurement are of one plan.
    plan = choose_checkpointing(recipe, family, runtime, found, plain=recipe.method.name in METHODS).usual
    recipe = recipe.with_overrides({"train.activation_checkpointing": plan.mode})
    estimate = comm.first(lambda: _estimate(recipe, family, runtime, found, plan))
    if refusals := [one for one in comm.each(lambda: _refusal(recipe, family, runtime, found, estimate)) if one]:
        raise Failed(*refusals[0])
    # A run saves at its last step, which must therefore not be reached.
    steps = max(recipe.train.steps, 2 * (_TIMED_STEPS + len(family.denoisers) + _TURNS))
    on_cpu = runtime.device.type == "cpu"
    return _Setup(
        recipe=with_random_model(recipe.with_overrides(blank | {"train.steps": steps}), family, found.samples[0]),
        rows=rows,
        steps=recipe.train.steps,
        bucket=bucket,
        mean_share=mean_share,
        plan=plan,
        estimate=None if estimate is None else estimate.device + (estimate.host if on_cpu else 0),
    )


def _local_data(recipe: Recipe, family: Family, comm: Communicator) -> Survey | None:
    """None unless all of it is on this disk, since nothing may be downloaded."""
    paths = [Path(source.path).expanduser() for source in recipe.data.sources]
    if comm.first(lambda: bool(paths) and all(path.exists() for path in paths)):
        return survey(recipe, family.geometry, letterboxed=family.letterboxed, cost=cost_of(family, recipe), comm=comm)
    return None


def _largest_bucket(
    recipe: Recipe, family: Family, own: Survey | None
) -> tuple[Bucket, float | None, tuple[Extra, ...]]:
    """With `mean_share` and its extras. Without data of its `own`, it is the largest that the recipe allows."""
    data, geometry = recipe.data, family.geometry

    def tokens(bucket: Bucket, samples: int | None = None) -> int:
        return (samples or bucket.batch_size) * geometry.tokens(geometry.latent_size(bucket.size))

    if own is not None:
        sampler = BatchSampler(own.samples, recipe.seed)
        batches = sampler.batches(0, sampler.batches_per_epoch)
        largest = max(batches, key=lambda batch: tokens(batch.bucket, len(batch.samples)))
        bucket = Bucket(*largest.bucket.size, len(largest.samples))
        mean = fmean(tokens(batch.bucket, len(batch.samples)) for batch in batches)
        return bucket, mean / tokens(bucket), largest.samples[0].extras
    if data.extras:
        raise Failed("Only the data can tell the shapes of `data.extras`.", "Name local data in `data.sources`.")
    sources = data.sources or [SourceSettings(path="none")]
    sizes = BatchSizes(sources, data, geometry, cost_of(family, recipe))
    allowed = [
        sizes.settle(source, bucket)
        for index, source in enumerate(sources)
        for bucket in source_buckets(source, data, geometry, f"data.sources.{index}")
    ]
    return max(allowed, key=tokens), None, ()


def _write_sample(
    bucket: Bucket, extras: tuple[Extra, ...], fps: float, family: Family, folder: Path
) -> list[dict[str, Any]]:
    """A blank clip or still, listed often enough to fill a micro-batch. A silent clip would take fewer tokens."""
    frames = np.broadcast_to(np.uint8(128), (*bucket.size, 3))
    path = folder / ("blank.png" if bucket.frames == 1 else "blank.mp4")
    if bucket.frames == 1:
        Image.fromarray(frames[0]).save(path)
    elif audio := family.audio:
        tone = 0.1 * np.sin(0.1 * np.arange(audio.samples(bucket.frames, fps)))
        write_video(path, frames, fps, audio=tone[None], sample_rate=audio.sample_rate)
    else:
        write_video(path, frames, fps)
    columns = {name: np.zeros((bucket.frames, *shape[1:])).tolist() if shape else 0.0 for name, shape, _ in extras}
    return [{"video": str(path), "prompt": "a blank clip", **columns}] * bucket.batch_size


def _estimate(recipe: Recipe, family: Family, runtime: Runtime, found: Survey, plan: MemoryPlan) -> Footprint | None:
    try:
        estimator = Estimator(recipe, family, runtime.layout, found, gpu=runtime.device.type != "cpu")
        return estimator.footprint(found.samples[0].bucket, plan)
    except NoEstimate:
        return None


def _refusal(
    recipe: Recipe, family: Family, runtime: Runtime, found: Survey, need: Footprint | None
) -> tuple[str, str] | None:
    """Why the step must not be tried on this rank, and the remedy."""
    bucket, device = found.samples[0].bucket, runtime.device
    on_cpu = device.type == "cpu"
    if need is None:
        on_device, on_host = 0, upper_bound(recipe, family, runtime.layout, found) if on_cpu else 0
    else:
        on_device, on_host = (0, need.device + need.host) if on_cpu else (need.device, need.host)
    places = [("host", on_host, host_budget(), 1.0), (str(device), on_device, device_budget(device), _NEAR_MISS)]
    for place, needed, budget, leeway in places:
        if needed > leeway * budget:
            tries = remedies(recipe, family, runtime.layout, bucket, on_cpu=place == "host")
            finding = (
                f"The model does not fit, so it was not run: {bucket_name(bucket)} needs an estimated "
                f"{gigabytes(needed)} of {place} memory, and each process can count on {gigabytes(max(budget, 0))}."
            )
            return finding, f"Use a machine with more memory, or try: {'; '.join(tries)}."
    if on_cpu and (seconds := _least_cpu_seconds(recipe, family, runtime, bucket)) > _LONGEST_CPU_STEP:
        finding = (
            f"It fits, in an estimated {gigabytes(on_host)}, but was not run: on this CPU a step would take at least "
            f"{seconds / 60:,.0f} minutes, and the run {recipe.train.steps * seconds / 3600:,.0f} hours."
        )
        return finding, "Use a GPU, or lower `data.resolution` and `data.frames`."
    return None


def _least_cpu_seconds(recipe: Recipe, family: Family, runtime: Runtime, bucket: Bucket) -> float:
    """A step's linear layers, forward and backward, at the rate of a plain matmul."""
    matrix, times = torch.ones(512, 512, dtype=DTYPES[recipe.train.precision]), []
    for _ in range(3):
        started = time.perf_counter()
        matrix @ matrix.T
        times.append(time.perf_counter() - started)
    parameters = sum(value.numel() for value in skeleton(family, family.denoisers[0].name).parameters())
    tokens = bucket.batch_size * family.geometry.tokens(family.geometry.latent_size(bucket.size))
    work = 4 * parameters * tokens * int(recipe.train.batches_per_step) / runtime.layout.processes
    return work / (2 * len(matrix) ** 3 / min(times))


def _time_steps(trial: Trial) -> tuple[float, float]:
    """The first step's seconds, and a usual one's. Each denoiser's and each role's first step compiles and warms up."""
    turns = Counter(map(trial.run.method.turn, range(1, _TURNS + 1)))
    first: dict[tuple[str, str], float] = {}
    timed: dict[str, list[float]] = {}
    for _ in range(2 * _TURNS):
        report = trial.step()
        if report.dropped:
            raise Failed("The loss of the random model is not finite.", "Set `train.precision: bf16`, or fp32.")
        role = report.role or trial.run.roles.first
        if (report.denoiser, role) in first:
            timed.setdefault(role, []).append(report.seconds)
        first.setdefault((report.denoiser, role), report.seconds)
        seconds = [one for of_role in timed.values() for one in of_role]
        if timed.keys() >= turns.keys() and (len(seconds) >= _TIMED_STEPS or sum(seconds) >= _TIMED_SECONDS):
            break
    usual = fmean([median(of_role) for of_role in timed.values()], [turns[role] for role in timed])
    return next(iter(first.values())), usual


@contextmanager
def _within_budget(device: torch.device) -> Iterator[None]:
    """Should the estimate be too low, an allocation fails and is explained, before Linux kills the process."""
    if device.type != "cpu" or sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    usual, ceiling = process.rlimit(psutil.RLIMIT_DATA)
    limit = process.memory_info().data + host_budget()
    process.rlimit(psutil.RLIMIT_DATA, (limit if usual == psutil.RLIM_INFINITY else min(limit, usual), ceiling))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (usual, ceiling))


@contextmanager
def _watching_host() -> Iterator[list[int]]:
    """This process's resident bytes, from now on. A CPU's allocator keeps no peak."""
    if hasattr(psutil, "heap_trim"):
        psutil.heap_trim()  # or memory that the other checks have freed would be used again, unseen
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()


def _describe(figures: dict[str, Any], setup: _Setup, device: torch.device) -> str:
    origin = "that the recipe allows, as its data is not on this disk" if setup.mean_share is None else "of the data"
    place = "as the process's growth" if device.type == "cpu" else "as tensors on the fullest GPU"
    estimate = "no estimate is possible" if setup.estimate is None else f"{gigabytes(setup.estimate)} estimated"
    mix = (
        f"an average micro-batch has {setup.mean_share:.0%} of these tokens" if setup.mean_share else "all of this size"
    )
    return (
        f"Ran {bucket_name(setup.bucket)}, the largest {origin}, with random weights: {figures['layout']}, "
        f"{figures['precision']}, checkpointing {figures['checkpointing']}; {figures['blocks']}.\n"
        f"Memory: {gigabytes(figures['measured_bytes'])} measured ({place}), {estimate}.\n"
        f"Speed: {figures['seconds_per_step']:,.2f} seconds per step of "
        f"{counted(figures['batches_per_step'], 'micro-batch')}. The first took {figures['first_step_seconds']:,.1f}.\n"
        f"Time: {figures['hours']:,.2f} hours for {counted(figures['steps'], 'step')} ({mix}), "
        "without caching, saving and validation."
    )
