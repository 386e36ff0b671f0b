"""Starting a run. Everything that can be refused is refused before any weights load."""

import logging
from contextlib import ExitStack, suppress
from functools import partial
from statistics import fmean
from typing import Any

from finetune.artifacts.base_model import SCHEDULER, check_base, used_components
from finetune.artifacts.checkpoint import Checkpoints, read_manifest
from finetune.artifacts.identity import Identity
from finetune.artifacts.rewind import rewind
from finetune.artifacts.run_folder import RunFolder
from finetune.config.recipe import Recipe
from finetune.core.memory import free_memory
from finetune.data import BatchSampler, Cache, Survey, build_cache, survey
from finetune.engine.batches import BatchBuilder
from finetune.engine.context import ContextChoice, choose_context, training_tokens
from finetune.engine.determinism import deterministic_kernels
from finetune.engine.prefetch import Prefetcher
from finetune.engine.progress import Progress
from finetune.engine.resolve import batch_origin, resolve_hardware
from finetune.engine.resume import ResumePoint, StoredRun, find_resume_point, next_identity, resolve_run
from finetune.engine.run import Run
from finetune.engine.summary import summarize
from finetune.engine.validation import check_validation, validation_prompts
from finetune.errors import writing_to
from finetune.families.base import Family
from finetune.families.downloads import check_download
from finetune.memory.budget import expand_segments
from finetune.memory.checkpointing import checkpointing_modes
from finetune.memory.out_of_memory import explaining_loading
from finetune.methods.custom import Functions, levels_per_frame
from finetune.models.adapters import stored_name
from finetune.models.attention import check_backend
from finetune.models.checks import check_weight_options
from finetune.models.compiling import compiles
from finetune.models.forwards import Forwards
from finetune.models.meta import DTYPES, MetaModel, build_meta_model, load_denoiser
from finetune.objectives import build_objective
from finetune.optim.kinds import check_optimizer
from finetune.optim.state import TrainingState
from finetune.parallel.checks import check_layout, wrapped_classes
from finetune.parallel.executor import Executor
from finetune.parallel.launch import Launch
from finetune.parallel.pipeline import PipelineExecutor
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)

_ANOTHER_MODEL = "Name the place where that model is now, or choose another `output_dir` for a new run."


def join_launch(recipe: Recipe, stack: ExitStack) -> tuple[Recipe, Runtime]:
    """Join the other processes, and take the launch config's settings into the recipe. Closing `stack` undoes it."""
    launch = Launch.from_environment()
    recipe = launch.apply(recipe)
    if recipe.train.deterministic:
        stack.enter_context(deterministic_kernels())
    runtime = Runtime(launch, recipe.parallel)
    expand_segments(runtime.device)
    stack.callback(free_memory, runtime.device)
    stack.callback(runtime.close)
    if not runtime.is_main:
        _log_only_errors(stack)
    return recipe, runtime


def survey_data(
    recipe: Recipe, family: Family, runtime: Runtime, stored: StoredRun | None, dataset: Any = None
) -> Survey:
    runtime.require_shared(recipe.cache_dir, "data.cache_dir")
    held = stored.holdout if stored else None
    return survey(recipe, family.geometry, comm=runtime.comm, dataset=dataset, held_so_far=held)


def fill_cache(recipe: Recipe, family: Family, runtime: Runtime, found: Survey) -> Cache:
    prompts = validation_prompts(recipe)
    return build_cache(found, family, recipe.cache_dir, device=runtime.device, comm=runtime.comm, prompts=prompts)


def start_run(recipe: Recipe, dataset: Any, functions: Functions, stack: ExitStack) -> Run:
    """A new run, or the one in `output_dir` at its last whole checkpoint."""
    recipe, runtime = join_launch(recipe, stack)
    free_memory(runtime.device)  # an earlier run's models, which a pipeline or an error may have held past its close
    folder = RunFolder(recipe.output_dir.absolute())
    runtime.require_shared(recipe.output_dir, "output_dir")
    stack.callback(folder.release)
    runtime.comm.first(folder.claim)
    stored = runtime.comm.first(lambda: StoredRun.read(folder))
    try:
        return _assemble(recipe, stored, runtime, folder, dataset, functions)
    except (Exception, KeyboardInterrupt) as error:
        # A start that fails must leave a run that exists exactly as it was.
        if runtime.is_main and stored is None:
            with suppress(OSError):
                folder.write_status("failed" if isinstance(error, Exception) else "stopped", 0, str(error))
        raise


def _assemble(
    asked: Recipe, stored: StoredRun | None, runtime: Runtime, folder: RunFolder, dataset: Any, functions: Functions
) -> Run:
    comm, earlier = runtime.comm, stored.recipe if stored else None
    recipe, family = resolve_run(asked, stored)
    recipe = resolve_hardware(recipe, earlier, precision=runtime.best_precision(), data_ranks=runtime.layout.data_ranks)
    changes = stored.check(recipe) if stored else []
    point = find_resume_point(folder, stored, comm)
    recipe = point.reachable(recipe)
    metas = [
        build_meta_model(denoiser.name, recipe, family, point.adapters(recipe, denoiser.name))
        for denoiser in family.denoisers
    ]
    found = survey_data(recipe, family, runtime, stored, dataset)
    portable = recipe  # as it is stored, for any launch
    recipe, context = _settle_context(recipe, family, runtime, metas[0], found)
    longest = max(family.geometry.latent_size(sample.bucket.size)[0] for sample in (*found.samples, *found.holdout))
    per_frame = levels_per_frame(recipe, family, functions, longest)
    objective = build_objective(recipe.objective, family.process)
    _check(recipe, family, runtime, metas, found)
    compiled = compiles(recipe.train, runtime.device, _mean_work(family, metas[0], found), comm)
    comm.each(partial(check_download, recipe, family))
    base = check_base(family, [SCHEDULER, *used_components(family)], point.identity.base, _ANOTHER_MODEL, comm)

    cache = fill_cache(recipe, family, runtime, found)
    # Like lengths share an update, so that frame sync has less to even out.
    group = int(recipe.train.batches_per_step) if recipe.objective.chunks else 1
    sampler = BatchSampler(cache.survey.samples, recipe.seed, group)
    modes = checkpointing_modes(recipe, family, runtime, cache.survey, cache, per_frame=per_frame)
    passes = Forwards(recipe, family, modes, compiles=compiled, many_shapes=_many_shapes(recipe, cache.survey))
    summary = summarize(
        recipe,
        family,
        runtime,
        metas,
        cache.survey,
        sampler,
        modes=modes,
        blocks=str(passes),
        batch=batch_origin(asked, earlier, runtime.layout),
        context=context,
    )
    with explaining_loading(recipe, runtime.layout, runtime.device):
        models = {
            one.name: passes.prepare(one.model, runtime.device, partial(load_denoiser, one, recipe, family, runtime))
            for one in metas
        }
        parameters = {
            f"{denoiser}/{stored_name(name)}": parameter
            for denoiser, model in models.items()
            for name, parameter in runtime.accelerator.unwrap_model(model).named_parameters()
            if parameter.requires_grad
        }
        state, progress = TrainingState(models, parameters, recipe.optimizer, recipe.train.ema, runtime), Progress()
    if checkpoint := point.checkpoint:
        comm.each(lambda: state.restore(checkpoint))
        progress = Progress(**read_manifest(checkpoint)["progress"])
        log.info("Resuming from step %d.", progress.step)
    elif stored:
        log.warning("The run in %s ended before its first checkpoint, so it starts again.", folder.path)
    stream = f"{cache.survey.fingerprint}/{recipe.train.batches_per_step}/{group}"
    _notice_changes(changes, progress, functions, stream, sampler)
    identity = next_identity(point.identity, stored, asked, portable, base, cache.survey)
    comm.first(lambda: _open_folder(folder, point, portable, identity, summary))

    kind = PipelineExecutor if runtime.layout.pipeline > 1 else Executor
    executor = kind(runtime, family, DTYPES[recipe.train.precision], passes.running, lora=recipe.lora is not None)
    drawer = BatchBuilder(
        recipe=recipe, family=family, objective=objective, cache=cache, functions=functions, per_frame=per_frame
    )
    runtime.start_clock()
    return Run(
        recipe=recipe,
        family=family,
        runtime=runtime,
        folder=folder,
        identity=identity,
        cache=cache,
        functions=functions,
        models=models,
        state=state,
        progress=progress,
        passes=passes,
        executor=executor,
        feed=Prefetcher(sampler, drawer, runtime),
    )


def _settle_context(
    recipe: Recipe, family: Family, runtime: Runtime, meta: MetaModel, found: Survey
) -> tuple[Recipe, ContextChoice | None]:
    if recipe.parallel.context != "auto":
        return recipe, None
    choice = choose_context(recipe, family, runtime.layout, meta.model, found)
    runtime.share_tokens(choice.size)
    return recipe.with_overrides({"parallel.context": choice.size}), choice


def _check(recipe: Recipe, family: Family, runtime: Runtime, metas: list[MetaModel], found: Survey) -> None:
    tokens = training_tokens(recipe, family, found)
    for meta in metas:
        check_layout(runtime.layout, family, meta.model, lora=recipe.lora is not None, tokens=tokens)
        wrapped_classes(recipe.parallel.wrap, family, meta.model)
    if backend := recipe.train.attention_backend:
        dtype = DTYPES[recipe.train.precision]
        check_backend(backend, metas[0].model, runtime.device, dtype, masked=family.masks_self_attention)
    check_weight_options(recipe, runtime.layout)
    check_optimizer(recipe.optimizer, runtime.layout, [name for meta in metas for name in meta.trained_names()])
    check_validation(recipe, family, runtime, metas[0].model, found)


def _mean_work(family: Family, meta: MetaModel, found: Survey) -> float:
    """Roughly, a micro-batch's FLOP: two for each parameter and token, forward and again backward."""
    geometry, buckets = family.geometry, {sample.bucket for sample in found.samples}
    return 4 * meta.count() * fmean(b.batch_size * geometry.tokens(geometry.latent_size(b.size)) for b in buckets)


def _many_shapes(recipe: Recipe, found: Survey) -> bool:
    return recipe.objective.chunks is not None or len({sample.bucket for sample in found.samples}) > 1


def _notice_changes(
    changes: list[str], progress: Progress, functions: Functions, stream: str, plan: BatchSampler
) -> None:
    if progress.step and progress.functions != functions.names():
        changes.append(f"the custom functions were {progress.functions or None} and are {functions.names() or None}")
    progress.functions = functions.names()
    if progress.follow(stream, plan.batches_per_epoch):
        changes.append("the samples or their batching differ, so a new epoch starts here")
    for change in changes:
        log.warning("Changed since the last start: %s.", change)


def _open_folder(
    folder: RunFolder, point: ResumePoint, recipe: Recipe, identity: Identity, summary: dict[str, Any]
) -> None:
    with writing_to(folder.path, "move the run to another disk"):
        Checkpoints(folder.checkpoints).set_aside(point.damaged, point.step)
        rewind(folder, point.step, recipe.checkpoint.every)
        folder.write_status("running", point.step)
        folder.write_recipe(recipe, point.step)
        folder.write_identity(identity)
        folder.write_summary(summary)


def _log_only_errors(stack: ExitStack) -> None:
    """Every rank knows what rank 0 knows, so one voice is enough."""
    logger = logging.getLogger("finetune")
    stack.callback(logger.setLevel, logger.level)
    logger.setLevel(logging.ERROR)
