"""Exporting any saved step of a run, from its folder alone."""

import re
from pathlib import Path

from finetune.artifacts.checkpoint import Checkpoints, damage, trained_weights
from finetune.artifacts.export.lora import read_snapshot
from finetune.artifacts.export.manifest import Format
from finetune.artifacts.export.write import write_export
from finetune.artifacts.run_folder import RunFolder, step_name
from finetune.config.recipe import Recipe
from finetune.core.family import Family
from finetune.errors import UserError
from finetune.families import load_family
from finetune.families.base import configure_family


def export_run(
    run: Path, output: Path | None = None, *, step: int | None = None, format: Format = "diffusers", ema: bool = False
) -> Path:
    """Export `step`, or the latest, to `output` or the run's `export` folder. The run may still be training."""
    recipe, family = open_run(run)
    checkpoints = Checkpoints(run / "checkpoints")
    step = choose_step(run, step, checkpoints.steps(), ema)
    snapshot = run / "snapshots" / step_name(step)
    if step in checkpoints.steps():
        if problem := damage(checkpoints.path(step)):
            whole = f", or move the checkpoint away to export from {snapshot}" if snapshot.is_dir() and not ema else ""
            raise UserError(f"{checkpoints.path(step)} is damaged: {problem}. Choose another step with --step{whole}.")
        trained = dict(trained_weights(checkpoints.path(step), ema))
    else:
        assert recipe.lora is not None
        trained = dict(read_snapshot(snapshot, family))
        recipe = recipe.with_overrides({"lora.alpha": recipe.lora.rank})  # a snapshot has its scale folded in
    return write_export(output or run / "export", recipe, family, trained, step=step, format=format, ema=ema)


def open_run(run: Path) -> tuple[Recipe, Family]:
    if RunFolder(run).status() is None or not (run / "recipe.yaml").is_file():
        raise UserError(f"{run} is not a run: it lacks status.json or recipe.yaml. Name a recipe's `output_dir`.")
    # The folder may have been moved since it was trained.
    recipe = Recipe.load(run / "recipe.yaml", {"output_dir": run})
    family = load_family(recipe.model)
    configure_family(family, recipe)
    return recipe, family


def choose_step(run: Path, wanted: int | None, checkpoints: list[int], ema: bool) -> int:
    """`wanted`, or the latest, if the run still has it in a checkpoint or a snapshot."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in run.glob("snapshots/step-*"))
    snapshots = {int(name[1]) for name in names if name}
    steps = sorted({*checkpoints, *(() if ema else snapshots)})
    if wanted in steps or (steps and wanted is None):
        return steps[-1] if wanted is None else wanted
    listed = "... " * (len(steps) > 20) + ", ".join(map(str, steps[-20:]))
    if ema and (wanted in snapshots or (snapshots and not steps)):
        kept = f", or choose among steps {listed}" if steps else ""
        raise UserError(f"{run} has only a snapshot of that step, which holds no moving average. Drop --ema{kept}.")
    if not steps:
        raise UserError(f"{run} has saved no step yet. Train until its first checkpoint.")
    raise UserError(f"{run} did not save step {wanted}, or no longer has it. Choose among steps {listed}.")
