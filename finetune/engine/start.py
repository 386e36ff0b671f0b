"""Starting a run. Everything that can be refused is refused before any weights load."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from statistics import fmean
from typing import Any

from finetune.artifacts.base_model import SCHEDULER, check_base, check_helpers, used_components
from finetune.artifacts.checkpoint import Checkpoints
from finetune.artifacts.identity import Fingerprint, Identity
from finetune.artifacts.rewind import rewind
from finetune.artifacts.run_folder import RunFolder
from finetune.config.recipe import Recipe
from finetune.core.communicator import Communicator
from finetune.core.memory import free_memory
from finetune.core.seeding import deterministic_kernels
from finetune.data import Cache, Survey, build_cache, survey
from finetune.engine.attention import settle_attention
from finetune.engine.batching import build_sampler
from finetune.engine.context import settle_context
from finetune.engine.epochs import planned_steps, total_steps, with_steps
from finetune.engine.executors import Executor, PipelineExecutor
from finetune.engine.prefetch import Prefetcher
from finetune.engine.progress import Progress
from finetune.engine.resolve import batch_origin, resolve_hardware
from finetune.engine.resume import ResumePoint, StoredRun, find_resume_point, next_identity, resolve_run
from finetune.engine.roles import MetaRole, Roles, build_meta_roles
from finetune.engine.run import Run
from finetune.engine.summary import Choices, summarize
from finetune.engine.validation import check_validation, validation_prompts
from finetune.errors import UserError, writing_to
from finetune.families.base import Family
from finetune.families.cost import cost_of
from finetune.families.downloads import check_download
from finetune.memory.budget import expand_segments
from finetune.memory.checkpointing import choose_checkpointing
from finetune.memory.out_of_memory import explaining_loading
from finetune.methods.batches import BatchBuilder
from finetune.methods.custom import Functions, levels_per_frame
from finetune.methods.method import Method
from finetune.methods.registry import check_samples, configure_method, is_bundled, is_plain, name_of
from finetune.methods.starts import blaming
from finetune.models.checks import check_weight_options
from finetune.models.compiling import compiles
from finetune.models.fast_path import has_fast_path
from finetune.models.forwards import Forwards
from finetune.models.helpers import Helpers
from finetune.models.meta import DTYPES, MetaModel
from finetune.models.prepare import prepare_model
from finetune.optim.kinds import check_optimizer
from finetune.parallel.checks import check_added_modules, check_layout, wrapped_classes
from finetune.parallel.launch import Launch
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
    return survey(
        recipe,
        family.geometry,
        letterboxed=family.letterboxed,
        cost=cost_of(family, recipe),
        comm=runtime.comm,
        dataset=dataset,
        held_so_far=held,
    )


def fill_cache(recipe: Recipe, family: Family, runtime: Runtime, found: Survey, prompts: Sequence[str] = ()) -> Cache:
    texts, device = partial(validation_prompts, recipe, family), runtime.device
    return build_cache(
        found, family, recipe.cache_dir, device=device, comm=runtime.comm, prompts=prompts, sample_texts=texts
    )


def start_run(recipe: Recipe, dataset: Any, method: Method, functions: Functions, stack: ExitStack) -> Run:
    """A new run, or the one in `output_dir` at its last whole checkpoint."""
    recipe, runtime = join_launch(recipe, stack)
    free_memory(runtime.device)  # an earlier run's models, which a pipeline or an error may have held past its close
    folder = RunFolder(recipe.output_dir.absolute())
    runtime.require_shared(recipe.output_dir, "output_dir")
    stack.callback(folder.release)
    runtime.comm.first(folder.claim)
    stored = runtime.comm.first(lambda: StoredRun.read(folder))
    try:
        return _assemble(recipe, stored, runtime, folder, dataset, method, functions)
    except (Exception, KeyboardInterrupt) as error:
        # A start that fails must leave a run that exists exactly as it was.
        if runtime.is_main and stored is None:
            with suppress(OSError):
                folder.write_status("failed" if isinstance(error, Exception) else "stopped", 0, str(error))
        raise


def _assemble(
    asked: Recipe,
    stored: StoredRun | None,
    runtime: Runtime,
    folder: RunFolder,
    dataset: Any,
    method: Method,
    functions: Functions,
) -> Run:
    comm, earlier = runtime.comm, stored.recipe if stored else None

    # 1. Settle what the run is, and where it stands.
    recipe, family = resolve_run(asked, stored)
    recipe = resolve_hardware(recipe, earlier, precision=runtime.best_precision(), data_ranks=runtime.layout.data_ranks)
    changes = stored.check(recipe) if stored else []
    point = find_resume_point(folder, stored, comm)
    portable, progress = point.reachable(recipe), point.progress()  # `portable` is stored, and suits any launch
    configure_method(method, portable, family, functions.loss)
    changes += _note_functions(progress, method, functions, folder)

    # 2. Read the data's facts and build the models without weights. Refuse whatever cannot work.
    metas = build_meta_roles(method.roles, family, portable, point.adapters(portable.lora))
    dtype = DTYPES[recipe.train.precision]
    helpers = comm.together(partial(Helpers.read, family, dtype))
    helped = check_helpers(helpers.training, point.identity.base)
    found = survey_data(portable, family, runtime, stored, dataset)
    check_samples(method, portable, family, found)
    recipe, context = settle_context(portable, family, runtime.layout, found)
    if context:
        runtime.share_tokens(context.size)
    buckets = {*found.samples.buckets, *found.holdout.buckets}
    per_frame = levels_per_frame(recipe.objective, family, functions, buckets)
    _check(recipe, family, runtime, metas, found)
    recipe, attention = settle_attention(recipe, family, runtime, metas[0].denoisers[0].model, found)
    about_as_long = with_steps(recipe, planned_steps(recipe, len(found.samples))).train  # the batches come later
    compiled = compiles(about_as_long, runtime.device, _mean_work(family, metas[0].denoisers[0], found), comm)
    comm.each(partial(check_download, recipe, family))
    base = check_base(family, [SCHEDULER, *used_components(family)], point.identity.base, _ANOTHER_MODEL, comm)
    base |= _check_other_bases(metas, point.identity.base, comm) | helped

    # 3. Encode the data, and free the encoders.
    cache = fill_cache(recipe, family, runtime, found, method.prompts)
    method.texts = {prompt: family.restore_text(cache.text(prompt)) for prompt in method.prompts}
    found, batches_per_step = cache.survey, int(recipe.train.batches_per_step)
    sampler = build_sampler(recipe, family, found)
    if progress.follow(f"{found.fingerprint}/{batches_per_step}/{sampler.group}", sampler.batches_per_epoch):
        changes.append("the samples or their batching differ, so a new epoch starts here")
    steps = total_steps(recipe, progress)
    recipe, portable = with_steps(recipe, steps), with_steps(portable, steps)

    # 4. Load the models.
    bundled = is_bundled(method, recipe.method)
    policy = choose_checkpointing(recipe, family, runtime, found, cache, per_frame=per_frame, plain=bundled)
    forwards = _forwards(recipe, family, runtime, found, compiled)
    batch_note = batch_origin(asked, earlier, runtime.layout)
    choices = Choices(policy, str(forwards), batch_note, context, attention)
    summary = summarize(recipe, family, runtime, method, metas[0], cache, sampler, choices)
    prepare = partial(
        prepare_model, runtime=runtime, forwards=forwards, train=recipe.train, memory=recipe.memory, helpers=helpers
    )
    with explaining_loading(recipe, runtime.layout, runtime.device):
        roles = Roles(metas, prepare, recipe.optimizer, recipe.train.ema, runtime, helpers.training, dtype)
    if checkpoint := point.checkpoint:
        comm.each(lambda: roles.restore(checkpoint))
        log.info("Resuming from step %d.", progress.step)
    elif stored:
        log.warning("The run in %s ended before its first checkpoint, so it starts again.", folder.path)

    # 5. Only now is the folder changed.
    for change in changes:
        log.warning("Changed since the last start: %s.", change)
    identity = next_identity(point.identity, stored, asked, portable, base, found)
    comm.first(lambda: _open_folder(folder, point, portable, identity, summary))

    builder = _batch_builder(recipe, family, method, cache, functions, per_frame)
    kind = PipelineExecutor if runtime.layout.pipeline > 1 else Executor
    runtime.start_clock()
    return Run(
        recipe=recipe,
        family=family,
        method=method,
        runtime=runtime,
        folder=folder,
        identity=identity,
        cache=cache,
        roles=roles,
        sample_helpers=helpers.samples,
        progress=progress,
        forwards=forwards,
        executor=kind(runtime, family, roles.models, forwards, policy, lora=recipe.lora is not None),
        prefetcher=Prefetcher(sampler, builder, method, runtime, batches_per_step),
    )


def _note_functions(progress: Progress, method: Method, functions: Functions, folder: RunFolder) -> list[str]:
    """Record the user's own code by its names. Other functions deserve a notice; another method is another run."""
    before, now = dict(progress.functions), functions.names()
    earlier_method = before.pop("method", "finetune")
    if progress.step and earlier_method != name_of(method):
        raise UserError(
            f"{folder.path} holds a run of the method {earlier_method}, which {name_of(method)} cannot continue. To "
            "build on it, export it, name the export in `lora.init_from` or `model.path`, and use another `output_dir`."
        )
    progress.functions = now if is_plain(method) else now | {"method": name_of(method)}
    if progress.step and before != now:
        return [f"the custom functions were {before or None} and are {now or None}"]
    return []


def _check(recipe: Recipe, family: Family, runtime: Runtime, metas: list[MetaRole], found: Survey) -> None:
    layout, lora = runtime.layout, recipe.lora is not None
    for meta in (meta for one in metas if one is metas[0] or one.family is not family for meta in one.denoisers):
        check_layout(layout, family, meta.model, lora=lora)
        check_added_modules(layout, family, meta.model, meta.added)
        wrapped_classes(recipe.parallel.wrap, family, meta.model)
    check_weight_options(recipe.memory, layout, lora=lora)
    for one in metas:
        if one.role.trains:
            check_optimizer(one.optimizer(recipe.optimizer), layout, list(one.parameters()))
    check_validation(recipe, family, runtime, found)


def _check_other_bases(
    metas: list[MetaRole], known: Mapping[str, Fingerprint], comm: Communicator
) -> dict[str, Fingerprint]:
    """No checkpoint holds the pretrained weights of a role that starts as another pipeline."""
    found: dict[str, Fingerprint] = {}
    for one in metas:
        if one.family is not metas[0].family:
            keys = {meta.name: f"{one.role.name}/{meta.name}" for meta in one.denoisers}
            earlier = {name: known[key] for name, key in keys.items() if key in known}
            with blaming(one.role.name, one.role.start):
                now = check_base(one.family, keys, earlier, _ANOTHER_MODEL, comm)
            found |= {key: now[name] for name, key in keys.items()}
    return found


def _mean_work(family: Family, meta: MetaModel, found: Survey) -> float:
    """Roughly, a micro-batch's FLOP: two for each parameter and token, forward and again backward."""
    geometry, buckets = family.geometry, found.samples.buckets
    return 4 * meta.count() * fmean(b.batch_size * geometry.tokens(geometry.latent_size(b.size)) for b in buckets)


def _forwards(recipe: Recipe, family: Family, runtime: Runtime, found: Survey, compiled: bool) -> Forwards:
    return Forwards(
        family,
        runtime,
        recipe.train,
        recipe.lora,
        offloads=bool(recipe.memory.offload_activations),
        resident_blocks=recipe.memory.resident_blocks,
        compiles=compiled,
        many_shapes=recipe.objective.chunks is not None or len(found.samples.buckets) > 1,
    )


def _batch_builder(
    recipe: Recipe, family: Family, method: Method, cache: Cache, functions: Functions, per_frame: bool
) -> BatchBuilder:
    return BatchBuilder(
        seed=recipe.seed,
        settings=recipe.objective,
        caption_dropout=recipe.data.caption_dropout,
        inputs=recipe.data.inputs,
        family=family,
        objective=method.objective,
        cache=cache,
        functions=functions,
        per_frame=per_frame,
        counts_text=recipe.train.tuning and has_fast_path(family),
    )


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
