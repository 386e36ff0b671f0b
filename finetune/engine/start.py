"""Starting a run. Everything that can be refused is refused before any weights load."""

import logging
from contextlib import ExitStack
from functools import partial
from statistics import fmean
from typing import Any

from finetune.artifacts.checkpoint import Checkpoints, read_progress
from finetune.artifacts.run_folder import RunFolder
from finetune.config.changes import check_changes
from finetune.config.recipe import Recipe
from finetune.core.family import Family
from finetune.core.memory import free_memory
from finetune.data import Cache, Planner, Survey, build_cache, survey
from finetune.engine.custom import Functions
from finetune.engine.denoisers import DTYPES, Draft, draft_denoiser, load_denoiser
from finetune.engine.determinism import deterministic_kernels
from finetune.engine.draws import Drawer, levels_per_frame
from finetune.engine.feed import Feed
from finetune.engine.memory.adamw8bit import check_optimizer
from finetune.engine.memory.checks import check_weight_options
from finetune.engine.memory.choice import checkpointing_modes
from finetune.engine.memory.exhaustion import explaining_loading
from finetune.engine.plan import windows
from finetune.engine.progress import Progress
from finetune.engine.resolve import resolve, resolve_hardware
from finetune.engine.run import Run
from finetune.engine.speed.attention import check_backend
from finetune.engine.speed.compiling import compiles
from finetune.engine.speed.passes import Passes
from finetune.engine.state import TrainingState
from finetune.engine.summary import summarize
from finetune.engine.validation import check_validation, validation_prompts
from finetune.objectives import build_objective
from finetune.parallel.checks import check_layout, wrapped_classes
from finetune.parallel.executor import Executor
from finetune.parallel.launch import Launch
from finetune.parallel.pipeline import PipelineExecutor
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)


def join_launch(recipe: Recipe, stack: ExitStack) -> tuple[Recipe, Family, Runtime]:
    """Join the other processes and resolve the recipe. Closing `stack` undoes it."""
    launch = Launch.from_environment()
    recipe = launch.apply(recipe)
    if recipe.train.deterministic:
        stack.enter_context(deterministic_kernels())
    runtime = Runtime(launch, recipe.parallel)
    stack.callback(free_memory, runtime.device)
    stack.callback(runtime.close)
    if not runtime.is_main:
        _log_only_errors(stack)
    recipe, family = resolve(recipe)
    return recipe, family, runtime


def survey_data(recipe: Recipe, family: Family, runtime: Runtime, dataset: Any = None) -> Survey:
    runtime.require_shared(recipe.cache_dir, "data.cache_dir")
    return survey(recipe, family.geometry, team=runtime.team, dataset=dataset)


def fill_cache(recipe: Recipe, family: Family, runtime: Runtime, found: Survey) -> Cache:
    prompts = validation_prompts(recipe)
    return build_cache(found, family, recipe.cache_dir, device=runtime.device, team=runtime.team, prompts=prompts)


def start_run(recipe: Recipe, dataset: Any, functions: Functions, stack: ExitStack) -> Run:
    """A new run, or the one in `output_dir` at its last whole checkpoint."""
    recipe, family, runtime = join_launch(recipe, stack)
    free_memory(runtime.device)  # an earlier run's models, which a pipeline or an error may have held past its close
    drafts = [draft_denoiser(denoiser.name, recipe, family) for denoiser in family.denoisers]
    folder = RunFolder(recipe.output_dir.absolute())
    runtime.require_shared(recipe.output_dir, "output_dir")
    stack.callback(folder.release)
    runtime.team.first(folder.claim)
    stored = runtime.team.first(folder.stored_recipe)
    try:
        return _assemble(recipe, stored, family, runtime, drafts, folder, dataset, functions)
    except (Exception, KeyboardInterrupt) as error:
        # A start that fails must leave a run that exists exactly as it was.
        if runtime.is_main and stored is None:
            folder.write_status("failed" if isinstance(error, Exception) else "stopped", 0, str(error))
        raise


def _assemble(
    recipe: Recipe,
    stored: Recipe | None,
    family: Family,
    runtime: Runtime,
    drafts: list[Draft],
    folder: RunFolder,
    dataset: Any,
    functions: Functions,
) -> Run:
    recipe = resolve_hardware(recipe, stored, precision=runtime.best_precision(), data_ranks=runtime.layout.data_ranks)
    changes = check_changes(stored, recipe) if stored else []
    found = survey_data(recipe, family, runtime, dataset)
    longest = max(family.geometry.latent_size(sample.bucket.size)[0] for sample in (*found.samples, *found.holdout))
    per_frame = levels_per_frame(recipe, family, functions, longest)
    objective = build_objective(recipe.objective, family.process)
    _check(recipe, family, runtime, drafts, found)
    checkpoints = Checkpoints(folder.path / "checkpoints")
    resumed = checkpoints.newest_whole(runtime.team)
    if stored and resumed is None:
        runtime.team.first(folder.refuse_restart)

    cache = fill_cache(recipe, family, runtime, found)
    # Like lengths share an update, so that frame sync has less to even out.
    group = int(recipe.train.batches_per_step) if recipe.objective.chunks else 1
    planner = Planner(cache.survey.samples, recipe.seed, group)
    modes = checkpointing_modes(recipe, family, runtime, cache.survey, cache)
    compiled = compiles(recipe.train, runtime.device, _mean_work(family, drafts[0], cache.survey))
    passes = Passes(recipe, family, modes, compiles=compiled, many_shapes=_many_shapes(recipe, cache.survey))
    summary = summarize(recipe, family, runtime, drafts, cache.survey, planner, modes=modes, blocks=str(passes))
    with explaining_loading(recipe, runtime.layout, runtime.device):
        models = {
            one.name: passes.prepare(one.model, runtime.device, partial(load_denoiser, one, recipe, family, runtime))
            for one in drafts
        }
        state, progress = TrainingState(models, recipe, runtime), Progress()
    if resumed is not None:
        runtime.team.each(lambda: state.restore(checkpoints.path(resumed)))
        progress = Progress(**read_progress(checkpoints.path(resumed)))
        log.info("Resuming from step %d.", progress.step)
    elif stored:
        log.warning("The run in %s ended before its first checkpoint, so it starts again.", folder.path)
    stream = f"{cache.survey.fingerprint}/{recipe.train.batches_per_step}/{group}"
    _notice_changes(changes, progress, functions, stream, planner)
    runtime.team.first(lambda: _open_folder(folder, recipe, progress.step, summary))

    kind = PipelineExecutor if runtime.layout.pipeline > 1 else Executor
    executor = kind(runtime, family, DTYPES[recipe.train.precision], passes.running, lora=recipe.lora is not None)
    drawer = Drawer(
        recipe=recipe, family=family, objective=objective, cache=cache, functions=functions, per_frame=per_frame
    )
    runtime.start_clock()
    return Run(
        recipe=recipe,
        family=family,
        runtime=runtime,
        folder=folder,
        cache=cache,
        functions=functions,
        models=models,
        state=state,
        progress=progress,
        executor=executor,
        feed=Feed(planner, drawer, runtime),
    )


def _check(recipe: Recipe, family: Family, runtime: Runtime, drafts: list[Draft], found: Survey) -> None:
    geometry, tokens = family.geometry, {}
    for size in {sample.bucket.size for sample in (*found.samples, *found.holdout)}:
        frames, height, width = geometry.latent_size(size)
        # Truncation can end a clip at any shorter bucket's length, so any length of window may occur.
        lengths = range(1, frames + 1) if recipe.parallel.frame_sync == "truncate" else [frames]
        for window in (window for length in lengths for window in windows(length, recipe.objective.chunks)):
            seen = window.stop - window.start
            name = ("bucket" if seen == frames else f"{seen} latent frames of bucket") + " {} x {} x {}".format(*size)
            tokens[name] = geometry.tokens((seen, height, width))
    for draft in drafts:
        check_layout(runtime.layout, family, draft.model, lora=recipe.lora is not None, tokens=tokens)
        wrapped_classes(recipe.parallel.wrap, family, draft.model)
    compiles(recipe.train, runtime.device, work=0)
    if backend := recipe.train.attention_backend:
        dtype = DTYPES[recipe.train.precision]
        check_backend(backend, drafts[0].model, runtime.device, dtype, masked=family.masks_self_attention)
    check_weight_options(recipe, runtime.layout)
    check_optimizer(recipe)
    check_validation(recipe, family, runtime, drafts[0].model, found)


def _mean_work(family: Family, draft: Draft, found: Survey) -> float:
    """Roughly, a micro-batch's FLOP: two for each parameter and token, forward and again backward."""
    geometry, buckets = family.geometry, {sample.bucket for sample in found.samples}
    return 4 * draft.count() * fmean(b.batch_size * geometry.tokens(geometry.latent_size(b.size)) for b in buckets)


def _many_shapes(recipe: Recipe, found: Survey) -> bool:
    return recipe.objective.chunks is not None or len({sample.bucket for sample in found.samples}) > 1


def _notice_changes(changes: list[str], progress: Progress, functions: Functions, stream: str, plan: Planner) -> None:
    if progress.step and progress.functions != functions.names():
        changes.append(f"the custom functions were {progress.functions or None} and are {functions.names() or None}")
    progress.functions = functions.names()
    if progress.follow(stream, plan.batches_per_epoch):
        changes.append("the samples or their batching differ, so a new epoch starts here")
    for change in changes:
        log.warning("Changed since the last start: %s.", change)


def _open_folder(folder: RunFolder, recipe: Recipe, step: int, summary: dict[str, Any]) -> None:
    folder.write_status("running", step)
    folder.write_recipe(recipe, step)
    folder.write_json("summary.json", summary)
    folder.metrics.cut_after(step)
    folder.validation.cut_after(step or -1)


def _log_only_errors(stack: ExitStack) -> None:
    """Every rank knows what rank 0 knows, so one voice is enough."""
    logger = logging.getLogger("finetune")
    stack.callback(logger.setLevel, logger.level)
    logger.setLevel(logging.ERROR)
