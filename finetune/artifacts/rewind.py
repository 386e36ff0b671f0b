"""Bringing a run's folder back to the step that it resumes from."""

import logging
import re
import shutil
from itertools import count
from math import inf
from pathlib import Path

from finetune.artifacts.checkpoint import Checkpoints, read_manifest
from finetune.artifacts.export import Manifest
from finetune.artifacts.run_folder import RunFolder, step_name, steps_in
from finetune.core.files import rename

log = logging.getLogger(__name__)


def rewind(folder: RunFolder, step: int, save_interval: int | None) -> None:
    """Later steps are about to run again, perhaps to another result. What they left is set aside, not mixed in."""
    status = folder.status() or {}
    # A kill leaves the log lines of up to one interval past the last checkpoint. Those are not worth keeping.
    usual_loss = (save_interval or inf) if status.get("state") == "running" else 0
    if (later := _files_after(folder.path, step)) or status.get("step", 0) - step > usual_loss:
        _set_aside(folder, step, later)
    folder.metrics.cut_after(step)
    folder.validation.cut_after(step if step else -1)
    manifest = read_manifest(Checkpoints(folder.path / "checkpoints").path(step)) if step else {}
    for name, journal in folder.journals.items():
        if lines := manifest.get(name):  # which a full disk had refused
            journal.cut_after(lines[0]["step"] - 1)
            journal.unwritten += lines
            journal.flush()


def _files_after(run: Path, step: int) -> list[Path]:
    kinds = (run / "snapshots", run / "samples", run / "profiles")
    found = [kind / step_name(later) for kind in kinds for later in steps_in(kind) if later > step]
    found += _recipes_after(run, step)
    if (export := Manifest.read(run / "export")) and export.step > step:
        found.append(run / "export")
    return found


def _recipes_after(run: Path, step: int) -> list[Path]:
    names = (re.fullmatch(r"recipe\.until-step-(\d+)\.yaml", path.name) for path in run.glob("recipe.until-*"))
    return [run / name[0] for name in sorted(filter(None, names), key=lambda name: int(name[1])) if int(name[1]) > step]


def _set_aside(folder: RunFolder, step: int, later: list[Path]) -> None:
    names = (f"after-{step_name(step)}{f'-{number}' if number > 1 else ''}" for number in count(1))
    aside = next(path for name in names if not (path := folder.path / "abandoned" / name).exists())
    aside.mkdir(parents=True)
    for path in (folder.metrics.path, folder.validation.path, folder.path / "recipe.yaml"):
        if path.exists():
            shutil.copyfile(path, aside / path.name)
    if recipes := _recipes_after(folder.path, step):
        shutil.copyfile(recipes[0], folder.path / "recipe.yaml")  # the one that trained up to `step`
    for path in later:
        target = aside / path.relative_to(folder.path)
        target.parent.mkdir(exist_ok=True)
        rename(path, target)
    log.warning("The run goes back to step %d. What it had made after that is now in %s.", step, aside)
    if (folder.path / "wandb.json").exists():
        log.warning("Weights & Biases keeps the later steps and skips the new ones. For a new page, delete wandb.json.")
