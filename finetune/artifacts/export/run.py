"""Exporting any saved step of a run, from its folder alone."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from finetune.artifacts.base_model import check_base, used_components
from finetune.artifacts.checkpoint import Checkpoints, TrainedTensors, damage, trained_weights
from finetune.artifacts.export.lora import read_snapshot
from finetune.artifacts.export.manifest import Format
from finetune.artifacts.export.write import export_to
from finetune.artifacts.run_folder import RunFolder, steps_in
from finetune.config.export import LoraDtype
from finetune.config.recipe import Recipe
from finetune.errors import UserError
from finetune.families import load_family
from finetune.families.base import Family
from finetune.families.configuring import configure_family

log = logging.getLogger(__name__)

Step = int | Literal["best"] | None  # None is the latest


def export_run(
    run: Path,
    output: Path | None = None,
    *,
    step: Step = None,
    format: Format | None = None,
    dtype: LoraDtype | None = None,
    ema: bool = False,
) -> list[Path]:
    """As `export_to`, by default to the run's `export` folder. The run may still be training."""
    folder = RunFolder(run)
    recipe, family = open_run(run)
    checkpoints = Checkpoints(folder.checkpoints)
    step = choose_step(run, step, checkpoints.steps(), ema)
    whole_model = recipe.lora is None or format == "merged"
    check_run_base(run, family, used_components(family) if whole_model else _denoisers_at_hand(family))
    snapshot = folder.snapshot(step)
    trained: TrainedTensors
    if step in checkpoints.steps():
        if problem := damage(checkpoints.path(step)):
            whole = f", or move the checkpoint away to export from {snapshot}" if snapshot.is_dir() and not ema else ""
            raise UserError(f"{checkpoints.path(step)} is damaged: {problem}. Choose another step with --step{whole}.")
        trained = trained_weights(checkpoints.path(step), ema)
    else:
        assert recipe.lora is not None
        trained = read_snapshot(snapshot, family.denoisers)
        recipe = recipe.with_overrides({"lora.alpha": recipe.lora.rank})  # a snapshot has its scale folded in
    return export_to(output or folder.export, recipe, family, trained, step=step, format=format, dtype=dtype, ema=ema)


def check_is_run(folder: RunFolder) -> None:
    if folder.status() is None or not folder.recipe_file.is_file():
        lacking = f"{folder.status_file.name} or {folder.recipe_file.name}"
        raise UserError(f"{folder.path} is not a run: it lacks {lacking}. Name a recipe's `output_dir`.")


def open_run(run: Path) -> tuple[Recipe, Family]:
    """The run's stored recipe, and its family. Reads no weights."""
    folder = RunFolder(run)
    check_is_run(folder)
    recipe = Recipe.load(folder.recipe_file)
    if identity := folder.identity():
        folder.check_recipe(identity, recipe)
        Checkpoints(folder.checkpoints).identify(identity)
    places = {"model.path": recipe.model.path} | {f"model.files.{n}": file for n, file in recipe.model.files.items()}
    for key, path in places.items():
        if Path(path).is_absolute() and not Path(path).exists():
            raise UserError(f"{path} is gone. If it has moved, correct `{key}` in {folder.recipe_file}.")
    family = load_family(recipe.model)
    configure_family(family, recipe)
    return recipe, family


def check_run_base(run: Path, family: Family, components: Iterable[str]) -> None:
    """Refuse other base weights than those that the run trained with. One from before `run.json` cannot tell."""
    folder = RunFolder(run)
    if identity := folder.identity():
        remedy = f"Put that model back, or name the place where it is now in {folder.recipe_file}."
        check_base(family, [name for name in components if name in identity.base], identity.base, remedy)


def _denoisers_at_hand(family: Family) -> list[str]:
    """A LoRA is exported from configs alone, so weights that are not on this machine are not asked for."""
    source, replaced = family.source, family.settings.files
    names = (denoiser.name for denoiser in family.denoisers)
    return [name for name in names if name in replaced or any(source.location(name).glob("*.safetensors"))]


def choose_step(run: Path, wanted: Step, checkpoints: list[int], ema: bool) -> int:
    """`wanted`, or the latest, if the run still has it in a checkpoint or a snapshot."""
    snapshots = steps_in(RunFolder(run).snapshots)
    steps = sorted(checkpoints if ema else {*checkpoints, *snapshots})
    if wanted is None and steps:
        return steps[-1]
    if wanted == "best" and steps:
        return _best_step(RunFolder(run), steps)
    if isinstance(wanted, int) and wanted in steps:
        return wanted
    listed = ", ".join(map(str, steps[-20:]))
    if len(steps) > 20:
        listed = f"... {listed}"
    if ema and (wanted in snapshots or (snapshots and not steps)):
        kept = f", or choose among steps {listed}" if steps else ""
        raise UserError(f"{run} has only a snapshot of that step, which holds no moving average. Drop --ema{kept}.")
    if not steps:
        raise UserError(f"{run} has saved no step yet. Train until its first checkpoint.")
    raise UserError(f"{run} did not save step {wanted}, or no longer has it. Choose among steps {listed}.")


def _best_step(folder: RunFolder, steps: list[int]) -> int:
    criterion = folder.criterion()
    step = folder.best_step(steps, criterion)
    if step is None:
        needs = "`data.holdout`" if criterion.is_loss else "rollouts that do not fail"
        raise UserError(
            f"No saved step of {folder.path} has a {criterion.label}, so none is known to be best. That needs "
            f"{needs}, and `validation.every` at steps that are saved. Choose a step by its number."
        )
    log.info("Of the saved steps, %d has the %s.", step, criterion.described)
    return step
