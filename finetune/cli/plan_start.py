"""What a start of the recipe would settle and refuse, for `finetune plan`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch

from finetune.artifacts.base_model import check_helpers
from finetune.artifacts.identity import Fingerprint
from finetune.artifacts.run_folder import RunFolder, steps_in
from finetune.cli.plan_memory import choose_layout
from finetune.config.recipe import Recipe
from finetune.data.holdout import HeldSoFar
from finetune.engine.resolve import resolve, resolve_hardware
from finetune.engine.resume import StoredRun
from finetune.engine.roles import build_meta_roles
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.methods.registry import build_method, configure_method
from finetune.models.helpers import Helpers
from finetune.optim.kinds import check_optimizer
from finetune.parallel.layout import Layout
from finetune.weights.lora import Adapters


@dataclass(frozen=True)
class PlannedStart:
    recipe: Recipe  # resolved, with `train.batches_per_step` settled
    family: Family
    layout: Layout  # with `parallel.context: auto` as 1
    batch_note: str | None  # where that number came from, if the recipe does not give it
    holdout: HeldSoFar  # of the run that the start would resume
    warnings: list[str]


def plan_start(asked: Recipe, processes: int | None, *, ddp: bool) -> PlannedStart:
    layout = Layout()
    with suppress(UserError):  # the memory estimate says why
        layout = choose_layout(asked, processes, ddp=ddp)
    try:
        if stored := StoredRun.read(RunFolder(asked.output_dir)):
            return _resuming(asked, stored, layout)
        warnings = []
    except UserError as refusal:
        warnings = [f"Training would not start. {refusal}"]
    recipe, family = resolve(asked)
    _check_models(recipe, family, layout, {})
    settled = resolve_hardware(recipe, None, precision="auto", data_ranks=layout.data_ranks)
    note = f"on {layout}: `train.batches_per_step` is auto, so it grows with the GPUs of the first start"
    is_auto = asked.train.batches_per_step == "auto"
    return PlannedStart(settled, family, layout, note if is_auto else None, None, warnings)


def _resuming(asked: Recipe, stored: StoredRun, layout: Layout) -> PlannedStart:
    recipe, family = stored.resolve(asked)
    recipe = resolve_hardware(recipe, stored.recipe, precision="auto", data_ranks=layout.data_ranks)
    warnings = [f"Changed since the last start: {change}" for change in stored.check(recipe)]
    resumes = bool(steps_in(RunFolder(recipe.output_dir).checkpoints))
    _check_models(recipe, family, layout, stored.identity.base if stored.identity else {}, resumes=resumes)
    if recipe.lora and resumes:
        recipe = recipe.with_overrides({"lora.init_from": None})  # a resume does not read it
    note = f"as the run in {recipe.output_dir} has it" if asked.train.batches_per_step == "auto" else None
    return PlannedStart(recipe, family, layout, note, stored.holdout, warnings)


def _check_models(
    recipe: Recipe, family: Family, layout: Layout, base: Mapping[str, Fingerprint], *, resumes: bool = False
) -> None:
    """This builds the method, reads `lora.init_from` and the helpers, and matches every pattern of layers."""
    check_helpers(Helpers.read(family, torch.bfloat16).training, base)
    method = build_method(recipe.method)
    configure_method(method, recipe, family)
    resumed: dict[str, Adapters] = {one.name: {} for one in family.denoisers if resumes}
    for one in build_meta_roles(method.roles, family, recipe, resumed):
        if one.role.trains:
            check_optimizer(one.optimizer(recipe.optimizer), layout, list(one.parameters()))
