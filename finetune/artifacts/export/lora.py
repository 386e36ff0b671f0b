"""A run's LoRA as files: a snapshot, or an export for diffusers or ComfyUI."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from finetune.artifacts.checkpoint import TrainedTensors
from finetune.artifacts.export.check import ExportMismatch, load_stock, lora_difference
from finetune.artifacts.export.destination import place_snapshot, staging
from finetune.artifacts.export.shards import save_tensors
from finetune.config.export import LoraDtype, LoraFormat
from finetune.core.files import utf8_alias
from finetune.errors import UserError
from finetune.families.base import Denoiser, Family
from finetune.models.meta import DTYPES
from finetune.models.skeleton import skeleton
from finetune.weights.lora import Adapters, read_adapters
from finetune.weights.lora.arithmetic import adapter_tensors, adapters_of, renamed, without_adapters
from finetune.weights.lora.locate import ADDED_FILE, LORA_FILE
from finetune.weights.lora.reading import lora_prefix
from finetune.weights.original_names import original_names
from finetune.weights.tensors import linear_shapes, read_header

log = logging.getLogger(__name__)

_NOTABLE_ROUNDING = 0.01  # relative; bf16 moves a matrix by about 0.002, and fp16 by 0.0002


@dataclass(frozen=True)
class LoraSpec:
    """Which weights a LoRA's files hold, and in what form."""

    step: int
    format: LoraFormat
    dtype: LoraDtype = "fp32"
    ema: bool = False


def lora_folder(denoiser: Denoiser, folder: Path) -> Path:
    """Where the denoiser's files lie in a snapshot or an export. Each expert has a folder of its own."""
    return folder / (denoiser.label or "")


def save_lora(
    adapters: Adapters,
    added: Mapping[str, Tensor],
    folder: Path,
    prefix: str = "transformer",
    metadata: Mapping[str, str] | None = None,
) -> None:
    tensors = {f"{prefix}.{name}": tensor for name, tensor in adapter_tensors(adapters).items()}
    save_tensors(tensors, folder / LORA_FILE, metadata)
    if added:
        save_tensors(added, folder / ADDED_FILE)


def write_snapshot(folder: Path, denoisers: Iterable[Denoiser], trained: TrainedTensors, scale: float) -> None:
    """The LoRA files alone. It touches no global state, so a thread may call it while training goes on."""
    with staging(folder) as new:
        for denoiser in denoisers:
            tensors, prefix = trained[denoiser.name], lora_prefix(denoiser.name)
            save_lora(adapters_of(tensors, scale), without_adapters(tensors), lora_folder(denoiser, new), prefix)
        place_snapshot(new, folder)


def read_snapshot(folder: Path, denoisers: Iterable[Denoiser]) -> TrainedTensors:
    """A snapshot's tensors as `write_export` takes them, except that B is already scaled."""
    trained = {}
    for denoiser in denoisers:
        tensors: dict[str, Tensor] = {}
        prefix = f"{lora_prefix(denoiser.name)}."
        with utf8_alias(lora_folder(denoiser, folder)) as place:
            for path in (place / LORA_FILE, *place.glob(ADDED_FILE)):
                read_header(path)  # names the file if it is missing or damaged
                tensors |= {name.removeprefix(prefix): tensor for name, tensor in load_file(path).items()}
        trained[denoiser.name] = tensors
    return trained


class LoraWriter:
    """Writes a run's LoRA in the layout of an export, and reads it back."""

    def __init__(self, family: Family, scale: float) -> None:
        self._family, self._scale = family, scale
        self._models = {denoiser: skeleton(family, denoiser.name) for denoiser in family.denoisers}

    def write(
        self,
        folder: Path,
        trained: TrainedTensors,
        spec: LoraSpec,
        *,
        metadata: Mapping[Denoiser, Mapping[str, str]] | None = None,
        ask_diffusers: bool = True,
    ) -> bool:
        """Returns whether diffusers was seen to load the files. Its converters know only some of ComfyUI's names.

        Its loader draws from torch's global generator. So a thread that runs beside training must not `ask_diffusers`,
        and relies on our own reader.
        """
        in_diffusers = ask_diffusers
        for denoiser, model in self._models.items():
            tensors, place = trained[denoiser.name], lora_folder(denoiser, folder)
            adapters = _rounded(adapters_of(tensors, self._scale), spec.dtype)
            added = without_adapters(tensors)
            if added and spec.format == "comfyui":
                raise UserError(
                    f"ComfyUI cannot run the modules that this family adds ({min(added)}). Use another format."
                )
            stored, prefix = adapters, lora_prefix(denoiser.name)
            if spec.format == "comfyui":
                stored, prefix = _for_comfyui(adapters, model)
            facts = {**(metadata[denoiser] if metadata else {}), **self._family.lora_metadata()}
            save_lora(stored, added, place, prefix, facts)
            if spec.format == "diffusers" and ask_diffusers:
                loaded = load_stock(place, self._family, denoiser.name)
            else:
                loaded = read_adapters(place / LORA_FILE, model, denoiser=denoiser.name)
            if difference := lora_difference(loaded, adapters):
                raise ExportMismatch(difference)
            if spec.format == "comfyui" and in_diffusers:
                in_diffusers = self._loads_in_diffusers(denoiser, adapters, place)
        if ask_diffusers and not in_diffusers:
            log.warning(
                "This export is for ComfyUI alone: diffusers misreads some of its layers. Its own format has all."
            )
        return in_diffusers

    def _loads_in_diffusers(self, denoiser: Denoiser, adapters: Adapters, place: Path) -> bool:
        try:
            return lora_difference(load_stock(place, self._family, denoiser.name), adapters) is None
        except (ValueError, KeyError, RuntimeError):
            return False


def _for_comfyui(adapters: Adapters, model: nn.Module) -> tuple[Adapters, str]:
    """The adapters under the names that ComfyUI looks for, and the prefix of those."""
    names = original_names(model)
    assert names.comfyui_lora is not None
    return renamed(adapters, names.comfyui_lora, linear_shapes(model)), names.comfyui_prefix


def _rounded(adapters: Adapters, dtype: LoraDtype) -> Adapters:
    """fp16 has a narrow range: it overflows above 65,504, and loses digits below 0.00006."""
    if dtype == "fp32":
        return adapters
    rounded = {module: (down.to(DTYPES[dtype]), up.to(DTYPES[dtype])) for module, (down, up) in adapters.items()}
    if not all(matrix.isfinite().all() for pair in rounded.values() for matrix in pair):
        raise UserError(f"This LoRA has values that {dtype} cannot hold. Export it in bf16 or fp32.")
    size = torch.stack([up.norm() for _, up in adapters.values()]).norm()
    lost = torch.stack([(rounded[module][1] - up).norm() for module, (_, up) in adapters.items()]).norm()
    if lost > _NOTABLE_ROUNDING * size:
        log.warning(
            "This LoRA's values are so small that %s changes them by %.0f%%. Use bf16.", dtype, 100 * lost / size
        )
    return rounded
