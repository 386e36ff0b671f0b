"""From the recipe that a user wrote to the one that defines the run."""

import logging
from typing import Any

from finetune.artifacts.export.formats import settle_formats
from finetune.config.recipe import Recipe, origin_of
from finetune.core.audio import AUDIO
from finetune.errors import UserError
from finetune.families import load_family
from finetune.families.base import Family
from finetune.families.configuring import configure_family
from finetune.methods.registry import METHODS, with_method_defaults
from finetune.objectives import training_shift
from finetune.optim.kinds import default_lr, kind_of
from finetune.parallel.layout import Layout
from finetune.weights.source import local_path

log = logging.getLogger(__name__)


def resolve(recipe: Recipe) -> tuple[Recipe, Family]:
    """Fill the unset keys from the model's family, and refuse what it cannot train. Reads no weights."""
    family = load_family(recipe.model)
    if recipe.model.helpers.training and "guidance" in family.defaults().get("objective", {}):
        recipe = recipe.with_defaults({"objective": {"guidance": 1.0}})  # de-distilled, it has none to take out
    recipe = with_method_defaults(recipe).with_defaults(family.defaults())
    if "optimizer.lr" in origin_of(recipe).values and kind_of(recipe.optimizer).estimates_rate:
        recipe = recipe.with_overrides({"optimizer.lr": None})  # the bundled recipe's rate is for AdamW
    lr = default_lr(recipe.optimizer, lora=recipe.lora is not None)
    defaults: dict[str, Any] = {"model": {"task": family.task}, "optimizer": {"lr": lr}}
    if recipe.objective.student_steps:  # An exported student's scheduler stores another, so the recipe must tell.
        defaults["objective"] = {"shift": training_shift(recipe.objective, family.process, tokens=0)}
    if recipe.lora:
        defaults["lora"] = {"alpha": recipe.lora.rank, "targets": list(family.lora_targets)}
    recipe = recipe.with_defaults(defaults).with_overrides(_absolute_paths(recipe))
    recipe = recipe.with_overrides({"model.revision": family.source.revision})
    _check_objective(recipe, family)
    configure_family(family, recipe)
    _check_sound(recipe, family)
    recipe = recipe.with_overrides({"data.audio": family.trains_audio if family.audio else None})
    return settle_formats(recipe, family), family


def resolve_hardware(recipe: Recipe, stored: Recipe | None, *, precision: str, data_ranks: int) -> Recipe:
    """Fix the values that hardware suggests but that change the result. The first start decides them for good."""
    train, chosen = recipe.train, {}
    if train.precision == "auto":
        chosen["train.precision"] = stored.train.precision if stored else precision
    if train.batches_per_step == "auto":
        # A pipeline is full with one micro-batch in each stage.
        here = data_ranks * (train.gradient_accumulation_steps or recipe.parallel.pipeline)
        batches: Any = stored.train.batches_per_step if stored else here
        chosen["train.batches_per_step"] = batches
        if train.gradient_accumulation_steps and batches != here:
            log.warning(
                "This run keeps its %s micro-batches per update, though `train.gradient_accumulation_steps` would now "
                "give %d. To change it, set `train.batches_per_step`.",
                *(batches, here),
            )
    return recipe.with_overrides(chosen)


def batch_origin(asked: Recipe, stored: Recipe | None, layout: Layout) -> str | None:
    """Where the size of an update came from, if the recipe does not give it."""
    if asked.train.batches_per_step != "auto":
        return None
    if stored:
        return "`train.batches_per_step` is auto, so the run keeps the batch that it had"
    return (
        f"It comes from the number of GPUs ({layout.processes}), and is kept. To start the same run on any number, set "
        "`train.batches_per_step`"
    )


def _absolute_paths(recipe: Recipe) -> dict[str, str]:
    """So that `finetune export RUN_DIR` finds the model from any working directory. Hub ids stay as they are."""
    paths: dict[str, Any] = {"model.path": recipe.model.path, "lora.init_from": recipe.lora and recipe.lora.init_from}
    paths |= {f"model.files.{name}": path for name, path in recipe.model.files.items()}
    for use, helpers in recipe.model.helpers:
        paths |= {f"model.helpers.{use}.{index}.path": helper.path for index, helper in enumerate(helpers)}
    if recipe.method.name in METHODS:
        paths |= {f"method.{role}": getattr(recipe.method, role, None) for role in ("teacher", "critic")}
    prompts = {f"validation.prompts.{index}": prompt for index, prompt in enumerate(recipe.validation.prompts)}
    for place, settings in {"validation": recipe.validation, **prompts}.items():
        paths |= {f"{place}.{name}": getattr(settings, name, None) for name in ("image", "last_image", "extend")}
        for name in ("keyframes", "inputs", "extras"):
            paths |= {f"{place}.{name}.{key}": path for key, path in (getattr(settings, name, None) or {}).items()}
    local = {dotted: local_path(path, dotted) for dotted, path in paths.items() if isinstance(path, str)}
    return {dotted: str(path.absolute()) for dotted, path in local.items() if path.exists()}


def _check_sound(recipe: Recipe, family: Family) -> None:
    if family.audio and AUDIO in recipe.data.inputs:
        raise UserError(
            f"`data.inputs.{AUDIO}` would be mistaken for this {family.name} model's sound, which comes from each "
            "clip's own track. Remove the input, or give it another name."
        )
    for name in ("chunks", "causal"):
        if family.trains_audio and getattr(recipe.objective, name):
            raise UserError(
                f"`objective.{name}` splits the picture in time, and cannot split its sound. Remove it, or train the "
                "picture alone with `data.audio: false`."
            )


def _check_objective(recipe: Recipe, family: Family) -> None:
    objective = recipe.objective
    for name, possible, what in (
        ("frames_per_timestep", family.takes_frame_levels, "a noise level per frame"),
        ("chunks", family.takes_frame_levels, "a noise level per frame"),
        ("first_frame", family.takes_first_frame, "a clean first frame"),
        ("last_frame", family.takes_frames_anywhere or family.takes_last_image, "a last frame"),
        ("keyframes", family.takes_frames_anywhere, "keyframes"),
        ("leading_frames", family.takes_frames_anywhere, "clean leading frames"),
    ):
        if getattr(objective, name) and not possible:
            raise UserError(f"This {family.name} model cannot take {what}. Remove `objective.{name}`.")
    for denoiser in family.denoisers:
        low, high = objective.levels_within(denoiser.levels)
        if low >= high:
            raise UserError(
                "`objective.level_range` leaves nothing to the {} expert, which serves the levels from {:g} to {:g}. "
                "Widen it, or train only the other with `model.experts`.".format(denoiser.label, *denoiser.levels)
            )
    if recipe.parallel.frame_sync == "truncate" and objective.chunks is None:
        log.warning("`parallel.frame_sync: truncate` cuts nothing here: only `objective.chunks` needs frames in step.")
