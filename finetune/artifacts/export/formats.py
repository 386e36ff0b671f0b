"""Which formats a run can be exported in."""

from typing import get_args

import torch

from finetune.artifacts.export.manifest import Format
from finetune.config.export import LoraFormat
from finetune.config.recipe import Recipe, origin_of
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.models.skeleton import skeleton
from finetune.weights.original_names import original_names


def check_format(format: Format, recipe: Recipe, family: Family) -> None:
    if format not in get_args(Format):
        raise UserError(f"There is no export format {format!r}. Choose diffusers, comfyui or merged.")
    if recipe.lora is None and format != "diffusers":
        raise UserError(
            f"The {format} format is for a LoRA, and this run is a full finetune. "
            "Use `--format diffusers`, which gives the whole pipeline."
        )
    if format == "comfyui" and (problem := lora_file_problem(format, recipe, family)):
        raise UserError(f"This run has no comfyui format: {problem}. Use `--format diffusers` or `--format merged`.")


def lora_file_problem(format: LoraFormat, recipe: Recipe, family: Family) -> str | None:
    """Why one LoRA file for each denoiser cannot hold what the run trains. None if it can."""
    if recipe.lora is None:
        return "it is a full finetune, not a LoRA"
    name = family.denoisers[0].name
    with torch.random.fork_rng(devices=[]):  # building a module draws its weights
        added = family.added_modules(name)
    if added:
        reason = "ComfyUI cannot run" if format == "comfyui" else "a LoRA file has no place for"
        return f"{reason} the modules that this family adds ({min(added)})"
    if format == "comfyui" and original_names(skeleton(family, name)).comfyui_lora is None:
        return f"ComfyUI is not known to run this {family.name} model"
    return None


def settle_formats(recipe: Recipe, family: Family) -> Recipe:
    """Refuse `export.formats` that the run could not write.

    Those of a bundled recipe are meant for its own LoRA, and do not bind a recipe that trains something else. They are
    dropped here, so that the stored recipe, in which every key counts as the user's own, can be resumed.
    """
    for format in recipe.export.formats:
        if problem := lora_file_problem(format, recipe, family):
            if "export.formats" in origin_of(recipe).values:
                return recipe.with_overrides({"export.formats": []})
            raise UserError(f"This run cannot write {format} files: {problem}. Set `export.formats: []`.")
    return recipe
