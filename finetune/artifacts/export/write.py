"""An export, from the trained tensors to its final folder or files."""

import logging
from pathlib import Path
from typing import get_args

from finetune.artifacts.checkpoint import TrainedTensors
from finetune.artifacts.export.destination import explaining_failure, new_export
from finetune.artifacts.export.formats import check_format, lora_file_problem
from finetune.artifacts.export.lora import LoraSpec, LoraWriter
from finetune.artifacts.export.manifest import Format, Manifest
from finetune.artifacts.export.named import NamedFiles, takes_named_files
from finetune.artifacts.export.pipeline import write_pipeline, write_student_scheduler
from finetune.artifacts.model_card import write_card
from finetune.artifacts.run_folder import RunFolder
from finetune.config.export import LoraDtype
from finetune.config.recipe import Recipe
from finetune.errors import UserError
from finetune.families.base import Family

log = logging.getLogger(__name__)

_ELSEWHERE = "The run is whole, and `finetune export RUN_DIR --output DIR` writes it to another place."


def export_to(
    output: Path,
    recipe: Recipe,
    family: Family,
    trained: TrainedTensors,
    *,
    step: int,
    format: Format | None = None,
    dtype: LoraDtype | None = None,
    ema: bool = False,
) -> list[Path]:
    """Write named LoRA files if `output` takes those, and otherwise a folder. Returns the files, or the folder.

    Where `format` or `dtype` is None, named files follow the recipe's `export`, and a folder is for diffusers, in fp32.
    """
    if dtype not in (None, *get_args(LoraDtype)):
        raise UserError(f"There is no export dtype {dtype!r}. Choose fp32, bf16 or fp16.")
    place = output.expanduser()
    if not takes_named_files(place, RunFolder(recipe.output_dir)):
        format, dtype = format or "diffusers", dtype or "fp32"
        return [write_export(output, recipe, family, trained, step=step, format=format, dtype=dtype, ema=ema)]

    chosen = format or ("comfyui" if "comfyui" in recipe.export.formats else "diffusers")
    if recipe.lora is None or chosen == "merged":
        raise UserError(f"{output} is a place for a LoRA file, and this export is a whole pipeline. Name a new folder.")
    check_format(chosen, recipe, family)
    if problem := lora_file_problem(chosen, recipe, family):
        raise UserError(f"{output} cannot be written: {problem}. Name a new folder.")
    with explaining_failure(output, _ELSEWHERE):
        spec = LoraSpec(step, chosen, dtype or recipe.export.dtype, ema)
        paths = NamedFiles(recipe, family).write(place, trained, spec)
    if format is None and chosen == "diffusers" and lora_file_problem("comfyui", recipe, family) is None:
        log.info("This export has diffusers' tensor names. For ComfyUI, add `--format comfyui`.")
    return paths


def write_export(
    folder: Path,
    recipe: Recipe,
    family: Family,
    trained: TrainedTensors,
    *,
    step: int,
    format: Format = "diffusers",
    dtype: LoraDtype = "fp32",
    ema: bool = False,
) -> Path:
    """Write the export, read it back as its user will, and only then give it its name. One process calls this.

    Args:
        trained: for each denoiser, its trained tensors. A LoRA's are `<module>.lora_A.weight` and
            `<module>.lora_B.weight`, unscaled; all others have their `state_dict` names.
        ema: whether those are the moving average. It is recorded, and changes nothing else.
    """
    check_format(format, recipe, family)
    spec = None if recipe.lora is None or format == "merged" else LoraSpec(step, format, dtype, ema)
    if spec is None and dtype != "fp32":
        raise UserError(
            "`--dtype` is for LoRA files. A whole pipeline keeps what was trained in fp32, because "
            f"{dtype} would round small updates away. Drop `--dtype`, and choose the dtype when you load it."
        )
    half = None if dtype == "fp32" else dtype
    manifest = Manifest(kind="lora" if spec else "pipeline", format=format, step=step, ema=ema, dtype=half)
    with explaining_failure(folder, _ELSEWHERE), new_export(folder, manifest) as new:
        in_diffusers = True
        if spec and recipe.lora:
            in_diffusers = LoraWriter(family, recipe.lora.scale).write(new, trained, spec)
            write_student_scheduler(new, family.student)
        else:
            write_pipeline(new, family, trained, recipe.lora)
        write_card(new, recipe, family, step=step, format=format, ema=ema, in_diffusers=in_diffusers)
    return Path(folder)
