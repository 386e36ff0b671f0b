"""LoRA files. The scale is folded into B, so a file is right in any loader and without its metadata."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from finetune.core.files import utf8_alias
from finetune.families.base import Denoiser, Family
from finetune.weights.header import read_header
from finetune.weights.lora import Adapters
from finetune.weights.lora.locate import ADDED_FILE, LORA_FILE
from finetune.weights.original_names import Naming, Rows, Shapes

Trained = Mapping[str, Mapping[str, Tensor]]  # denoiser -> tensor name -> an fp32 CPU tensor, read on access

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


def home_of(denoiser: Denoiser, folder: Path) -> Path:
    return folder / (denoiser.label or "")


def adapters_of(tensors: Mapping[str, Tensor], scale: float) -> Adapters:
    modules = [name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)]
    return {module: (tensors[module + _DOWN], tensors[module + _UP] * scale) for module in modules}


def beside_adapters(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What a LoRA run trained besides its adapters: the modules that the family added."""
    return {name: tensors[name] for name in tensors if not name.endswith((_DOWN, _UP))}


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    # safetensors leaves a file readable by its owner alone, which would hide it from a ComfyUI under another user.
    with suppress(OSError):  # not every disk has permissions
        path.chmod(path.parent.stat().st_mode & 0o666)


def save_lora(adapters: Adapters, added: Mapping[str, Tensor], home: Path, prefix: str = "transformer") -> None:
    """Every denoiser's prefix is `transformer`, because that is all that diffusers' loaders look for."""
    named = {
        f"{prefix}.{module}{part}": tensor
        for module, pair in adapters.items()
        for part, tensor in zip((_DOWN, _UP), pair, strict=True)
    }
    save_tensors(named, home / LORA_FILE)
    if added:
        save_tensors(added, home / ADDED_FILE)


def read_snapshot(folder: Path, family: Family) -> Trained:
    """A snapshot's tensors as `write_export` takes them, except that B is already scaled."""
    trained = {}
    for denoiser in family.denoisers:
        tensors: dict[str, Tensor] = {}
        with utf8_alias(home_of(denoiser, folder)) as home:
            for path in (home / LORA_FILE, *home.glob(ADDED_FILE)):
                read_header(path)  # names the file if it is missing or damaged
                tensors |= {name.removeprefix("transformer."): tensor for name, tensor in load_file(path).items()}
        trained[denoiser.name] = tensors
    return trained


def renamed(adapters: Adapters, naming: Naming, shapes: Shapes) -> Adapters:
    """The same change to the model, as adapters of the layers that `naming` stores."""
    by_weight = {f"{module}.weight": pair for module, pair in adapters.items()}
    return {
        name.removesuffix(".weight"): _fuse(by_weight, pieces)
        for name, pieces in naming.layout(shapes).items()
        if any(piece.name in by_weight for piece in pieces)
    }


def _fuse(adapters: Adapters, pieces: list[Rows]) -> tuple[Tensor, Tensor]:
    """Stacked A and block-diagonal B, which is exact. Layers without an adapter get rows of zeros."""
    members = list(dict.fromkeys(piece.name for piece in pieces if piece.name in adapters))

    def block(piece: Rows, member: str) -> Tensor:
        up = adapters[member][1]
        return (
            up[piece.start : piece.stop]
            if piece.name == member
            else up.new_zeros(piece.stop - piece.start, up.shape[1])
        )

    down = torch.cat([adapters[member][0] for member in members])
    return down, torch.cat([torch.cat([block(piece, member) for member in members], dim=1) for piece in pieces])
