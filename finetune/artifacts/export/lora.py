"""A run's LoRA as files: a snapshot, or an export for diffusers or ComfyUI."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from finetune.artifacts.checkpoint import TrainedTensors
from finetune.artifacts.export.check import ExportMismatch, load_stock, lora_difference
from finetune.artifacts.export.destination import place_snapshot, staging
from finetune.artifacts.export.shards import save_tensors
from finetune.core.files import utf8_alias
from finetune.errors import UserError
from finetune.families.base import Denoiser, Family
from finetune.models.skeleton import skeleton
from finetune.weights.lora import Adapters, read_adapters
from finetune.weights.lora.arithmetic import adapter_tensors, adapters_of, renamed, without_adapters
from finetune.weights.lora.locate import ADDED_FILE, LORA_FILE
from finetune.weights.original_names import original_names
from finetune.weights.tensors import linear_shapes, read_header

log = logging.getLogger(__name__)


def lora_folder(denoiser: Denoiser, folder: Path) -> Path:
    """Where the denoiser's files lie in a snapshot or an export. Each expert has a folder of its own."""
    return folder / (denoiser.label or "")


def save_lora(adapters: Adapters, added: Mapping[str, Tensor], folder: Path, prefix: str = "transformer") -> None:
    """Every denoiser's prefix is `transformer`, because that is all that diffusers' loaders look for."""
    save_tensors({f"{prefix}.{name}": tensor for name, tensor in adapter_tensors(adapters).items()}, folder / LORA_FILE)
    if added:
        save_tensors(added, folder / ADDED_FILE)


def write_snapshot(folder: Path, denoisers: Iterable[Denoiser], trained: TrainedTensors, scale: float) -> None:
    """The LoRA files alone. It touches no global state, so a thread may call it while training goes on."""
    with staging(folder) as new:
        for denoiser in denoisers:
            tensors = trained[denoiser.name]
            save_lora(adapters_of(tensors, scale), without_adapters(tensors), lora_folder(denoiser, new))
        place_snapshot(new, folder)


def read_snapshot(folder: Path, denoisers: Iterable[Denoiser]) -> TrainedTensors:
    """A snapshot's tensors as `write_export` takes them, except that B is already scaled."""
    trained = {}
    for denoiser in denoisers:
        tensors: dict[str, Tensor] = {}
        with utf8_alias(lora_folder(denoiser, folder)) as place:
            for path in (place / LORA_FILE, *place.glob(ADDED_FILE)):
                read_header(path)  # names the file if it is missing or damaged
                tensors |= {name.removeprefix("transformer."): tensor for name, tensor in load_file(path).items()}
        trained[denoiser.name] = tensors
    return trained


def write_for_diffusers(folder: Path, family: Family, trained: TrainedTensors, scale: float) -> None:
    for denoiser in family.denoisers:
        tensors, place = trained[denoiser.name], lora_folder(denoiser, folder)
        adapters = adapters_of(tensors, scale)
        save_lora(adapters, without_adapters(tensors), place)
        if difference := lora_difference(load_stock(place, family, denoiser.name), adapters):
            raise ExportMismatch(difference)


def write_for_comfyui(folder: Path, family: Family, trained: TrainedTensors, scale: float) -> bool:
    """Returns whether diffusers loads these files too. Its converters know only some layers, at the released sizes."""
    in_diffusers = True
    for denoiser in family.denoisers:
        tensors, place = trained[denoiser.name], lora_folder(denoiser, folder)
        if added := without_adapters(tensors):
            raise UserError(f"ComfyUI cannot run the modules that this family adds ({min(added)}). Use another format.")
        model, adapters = skeleton(family, denoiser.name), adapters_of(tensors, scale)
        naming = original_names(model).comfyui_lora
        assert naming is not None
        save_lora(renamed(adapters, naming, linear_shapes(model)), {}, place, prefix="diffusion_model")
        if difference := lora_difference(read_adapters(place / LORA_FILE, model), adapters):
            raise ExportMismatch(difference)
        try:
            in_diffusers &= lora_difference(load_stock(place, family, denoiser.name), adapters) is None
        except (ValueError, KeyError, RuntimeError):
            in_diffusers = False
    if not in_diffusers:
        log.warning("This export is for ComfyUI alone: diffusers misreads some of its layers. Its own format has all.")
    return in_diffusers
