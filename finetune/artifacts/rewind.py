"""Bringing a run's folder back to the step that it resumes from."""

import logging
import shutil
from math import inf
from pathlib import Path

from finetune.artifacts.checkpoint import Checkpoints, read_manifest
from finetune.artifacts.export import Manifest
from finetune.artifacts.export.destination import free_path
from finetune.artifacts.export.named import saved_steps
from finetune.artifacts.run_folder import RunFolder, step_name, steps_in
from finetune.core.files import rename

log = logging.getLogger(__name__)


def rewind(folder: RunFolder, step: int, save_interval: int | None) -> None:
    """Later steps are about to run again, perhaps to another result. What they left is set aside, not mixed in."""
    status = folder.status() or {}
    # A kill leaves the log lines of up to one interval past the last checkpoint. Those are not worth keeping.
    usual_loss = (save_interval or inf) if status.get("state") == "running" else 0
    later = _files_after(folder, step)
    if later or status.get("step", 0) - step > usual_loss:
        _set_aside(folder, step, later)
    folder.metrics.cut_after(step)
    if step == 0:  # no checkpoint: the validation before the first step runs again too
        folder.validation.cut_after(-1)
        return
    folder.validation.cut_after(step)
    manifest = read_manifest(Checkpoints(folder.checkpoints).path(step))
    for name, journal in folder.journals.items():
        if lines := manifest.get(name):  # which a full disk had refused
            journal.cut_after(lines[0]["step"] - 1)
            journal.unwritten += lines
            journal.flush()


def _files_after(folder: RunFolder, step: int) -> list[Path]:
    kinds = (folder.snapshots, folder.samples, folder.profiles)
    found = [kind / step_name(later) for kind in kinds for later in steps_in(kind) if later > step]
    found += [path for path, saved in saved_steps(folder).items() if saved > step]
    found += _recipes_after(folder, step)
    export = Manifest.read(folder.export)
    if export and export.step > step:
        found.append(folder.export)
    return found


def _recipes_after(folder: RunFolder, step: int) -> list[Path]:
    return [path for until, path in folder.earlier_recipes().items() if until > step]


def _set_aside(folder: RunFolder, step: int, later: list[Path]) -> None:
    aside = free_path(folder.abandoned / f"after-{step_name(step)}")
    aside.mkdir(parents=True)
    for path in (folder.metrics.path, folder.validation.path, folder.recipe_file):
        if path.exists():
            shutil.copyfile(path, aside / path.name)
    if recipes := _recipes_after(folder, step):
        shutil.copyfile(recipes[0], folder.recipe_file)  # the one that trained up to `step`
    for path in later:
        target = aside / path.relative_to(folder.path)
        target.parent.mkdir(exist_ok=True)
        rename(path, target)
    log.warning("The run goes back to step %d. What it had made after that is now in %s.", step, aside)
    if folder.wandb_file.exists():
        log.warning(
            "Weights & Biases keeps the later steps and skips the new ones. For a new page, delete %s.",
            folder.wandb_file.name,
        )
