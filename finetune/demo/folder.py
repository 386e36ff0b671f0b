"""The demo's folder: an ordinary run's, with the clips, a recipe to start from and two videos beside it."""

import json
from pathlib import Path

from finetune.artifacts.run_folder import RunFolder
from finetune.config.recipe import Recipe
from finetune.config.yaml_text import parse_yaml
from finetune.core.files import write_text
from finetune.demo import lesson
from finetune.errors import UserError

# Raise it when the model, the clips or the recipe change: an older folder can then not be continued.
DEMO_VERSION = 1
_MARK = json.dumps({"version": DEMO_VERSION}) + "\n"
_REMEDY = "Name a new folder with --output, or move this one away."


def prepare(folder: Path) -> Recipe:
    """Fill `folder`, an absolute path, with what training needs and lacks, and return the demo's recipe.

    The recipe never comes from `starter.yaml` in the folder, which is the user's to edit.
    """
    text = lesson.recipe_text(folder / "clips")
    recipe = Recipe.model_validate(parse_yaml(text, "starter.yaml") | {"output_dir": folder})
    try:
        _claim(folder, recipe)
        if not (folder / "starter.yaml").exists():
            write_text(folder / "starter.yaml", text)
        lesson.write_clips(folder / "clips")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Name another folder with --output.") from None
    return recipe


def is_trained(folder: Path) -> bool:
    run = RunFolder(folder)
    return (run.status() or {}).get("state") == "done" and run.export.is_dir()


def _claim(folder: Path, recipe: Recipe) -> None:
    mark = folder / "demo.json"
    if not mark.is_file():
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} is not empty, and is not an earlier demo's. {_REMEDY}")
        write_text(mark, _MARK)
    elif mark.read_bytes() != _MARK.encode():
        raise UserError(f"{folder} holds the demo of another release. {_REMEDY}")
    stored = RunFolder(folder).stored_recipe()
    if stored is not None and stored.with_overrides(recipe.model_dump(exclude_unset=True)) != stored:
        raise UserError(f"The run in {folder} has been moved, or trained on with other settings. {_REMEDY}")
