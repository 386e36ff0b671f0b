"""An export, from the trained tensors to its final folder."""

from pathlib import Path

from finetune.artifacts.checkpoint import TrainedTensors
from finetune.artifacts.export.destination import explaining_failure, new_export
from finetune.artifacts.export.lora import write_for_comfyui, write_for_diffusers
from finetune.artifacts.export.manifest import Format, Manifest
from finetune.artifacts.export.pipeline import write_pipeline
from finetune.artifacts.model_card import write_card
from finetune.config.model import LoraSettings
from finetune.config.recipe import Recipe
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.models.skeleton import skeleton
from finetune.weights.original_names import original_names


def write_export(
    folder: Path,
    recipe: Recipe,
    family: Family,
    trained: TrainedTensors,
    *,
    step: int,
    format: Format = "diffusers",
    ema: bool = False,
) -> Path:
    """Write the export, read it back as its user will, and only then give it its name. One process calls this.

    Args:
        trained: for each denoiser, its trained tensors. A LoRA's are `<module>.lora_A.weight` and
            `<module>.lora_B.weight`, unscaled; all others have their `state_dict` names.
        ema: whether those are the moving average. It is recorded, and changes nothing else.
    """
    _check_format(format, recipe.lora, family)
    lora = recipe.lora if format != "merged" else None
    manifest = Manifest(kind="lora" if lora else "pipeline", format=format, step=step, ema=ema)
    remedy = "The run is whole, and `finetune export RUN_DIR --output DIR` writes it to another place."
    with explaining_failure(folder, remedy), new_export(folder, manifest) as new:
        in_diffusers = True
        if lora is None:
            write_pipeline(new, family, trained, recipe.lora)
        elif format == "comfyui":
            in_diffusers = write_for_comfyui(new, family, trained, lora.scale)
        else:
            write_for_diffusers(new, family, trained, lora.scale)
        write_card(new, recipe, family, step=step, format=format, ema=ema, in_diffusers=in_diffusers)
    return Path(folder)


def _check_format(format: Format, lora: LoraSettings | None, family: Family) -> None:
    if format not in ("diffusers", "comfyui", "merged"):
        raise UserError(f"There is no export format {format!r}. Choose diffusers, comfyui or merged.")
    if lora is None and format != "diffusers":
        raise UserError(
            f"The {format} format is for a LoRA, and this run is a full finetune. "
            "Use `--format diffusers`, which gives the whole pipeline."
        )
    if format == "comfyui" and original_names(skeleton(family, family.denoisers[0].name)).comfyui_lora is None:
        raise UserError(
            f"The comfyui format covers Wan, LTX-Video and HunyuanVideo 1.0, and this run trained {family.name}. "
            "Use `--format diffusers` or `--format merged`."
        )
