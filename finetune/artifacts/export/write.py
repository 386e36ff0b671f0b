"""An export or a snapshot, from the trained tensors to its final folder."""

import logging
from pathlib import Path

from finetune.artifacts.export.check import ExportMismatch, load_stock, lora_difference
from finetune.artifacts.export.destination import explaining_failure, new_export, place_snapshot, staging
from finetune.artifacts.export.lora import Trained, adapters_of, beside_adapters, home_of, renamed, save_lora
from finetune.artifacts.export.manifest import Format, Manifest
from finetune.artifacts.export.pipeline import write_pipeline
from finetune.artifacts.model_card import write_card
from finetune.config.recipe import Recipe
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.models.skeleton import skeleton
from finetune.weights.lora import read_adapters
from finetune.weights.lora.locate import LORA_FILE
from finetune.weights.original_names import original_names
from finetune.weights.tensors import linear_shapes

log = logging.getLogger(__name__)


def write_export(
    folder: Path,
    recipe: Recipe,
    family: Family,
    trained: Trained,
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
    _check_format(format, recipe, family)
    lora = recipe.lora if format != "merged" else None
    manifest = Manifest(kind="lora" if lora else "pipeline", format=format, step=step, ema=ema)
    remedy = "The run is whole, and `finetune export RUN_DIR --output DIR` writes it to another place."
    with explaining_failure(folder, remedy), new_export(folder, manifest) as new:
        in_diffusers = True
        if lora is None:
            write_pipeline(new, family, trained, recipe.lora)
        elif format == "comfyui":
            in_diffusers = _write_for_comfyui(new, family, trained, lora.scale)
        else:
            _write_for_diffusers(new, family, trained, lora.scale)
        write_card(new, recipe, family, step=step, format=format, ema=ema, in_diffusers=in_diffusers)
    return Path(folder)


def write_snapshot(folder: Path, recipe: Recipe, family: Family, trained: Trained, *, step: int) -> None:
    """The LoRA files of `step` alone. It touches no global state, so a thread may call it while training goes on."""
    if recipe.lora is None:
        raise ValueError(f"Step {step} of a full finetune has no snapshot.")
    with staging(folder) as new:
        for denoiser in family.denoisers:
            tensors = trained[denoiser.name]
            save_lora(adapters_of(tensors, recipe.lora.scale), beside_adapters(tensors), home_of(denoiser, new))
        place_snapshot(new, folder)


def _check_format(format: Format, recipe: Recipe, family: Family) -> None:
    if format not in ("diffusers", "comfyui", "merged"):
        raise UserError(f"There is no export format {format!r}. Choose diffusers, comfyui or merged.")
    if recipe.lora is None and format != "diffusers":
        raise UserError(
            f"The {format} format is for a LoRA, and this run is a full finetune. "
            "Use `--format diffusers`, which gives the whole pipeline."
        )
    if format == "comfyui" and original_names(skeleton(family, family.denoisers[0].name)).comfyui_lora is None:
        raise UserError(
            f"The comfyui format covers Wan, LTX-Video and HunyuanVideo 1.0, and this run trained {family.name}. "
            "Use `--format diffusers` or `--format merged`."
        )


def _write_for_diffusers(folder: Path, family: Family, trained: Trained, scale: float) -> None:
    for denoiser in family.denoisers:
        tensors, home = trained[denoiser.name], home_of(denoiser, folder)
        adapters = adapters_of(tensors, scale)
        save_lora(adapters, beside_adapters(tensors), home)
        if difference := lora_difference(load_stock(home, family, denoiser.name), adapters):
            raise ExportMismatch(difference)


def _write_for_comfyui(folder: Path, family: Family, trained: Trained, scale: float) -> bool:
    """Returns whether diffusers loads these files too. Its converters know only some layers, at the released sizes."""
    in_diffusers = True
    for denoiser in family.denoisers:
        tensors, home = trained[denoiser.name], home_of(denoiser, folder)
        if added := beside_adapters(tensors):
            raise UserError(f"ComfyUI cannot run the modules that this family adds ({min(added)}). Use another format.")
        model, adapters = skeleton(family, denoiser.name), adapters_of(tensors, scale)
        naming = original_names(model).comfyui_lora
        assert naming is not None
        save_lora(renamed(adapters, naming, linear_shapes(model)), {}, home, prefix="diffusion_model")
        if difference := lora_difference(read_adapters(home / LORA_FILE, model), adapters):
            raise ExportMismatch(difference)
        try:
            in_diffusers &= lora_difference(load_stock(home, family, denoiser.name), adapters) is None
        except (ValueError, KeyError, RuntimeError):
            in_diffusers = False
    if not in_diffusers:
        log.warning("This export is for ComfyUI alone: diffusers misreads some of its layers. Its own format has all.")
    return in_diffusers
