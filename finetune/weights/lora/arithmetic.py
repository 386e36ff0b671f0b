"""What a LoRA computes, and what its tensors are called.

An adapter is two matrices: A [r,in], which projects down, and B [out,r], which projects up. It adds `scale * B @ A` to
its layer's weight. Outside training the scale is folded into B, so a file is right in any loader, without metadata.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.weights.original_names import Naming, Rows, Shapes

Adapters = dict[str, tuple[Tensor, Tensor]]  # by module name: A and B

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


def adapters_of(tensors: Mapping[str, Tensor], scale: float = 1.0) -> Adapters:
    """The adapters among a denoiser's trained tensors, with `scale` folded into B."""
    modules = [name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)]
    return {module: (tensors[module + _DOWN], tensors[module + _UP] * scale) for module in modules}


def without_adapters(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What else a LoRA run trained: the modules that the family added."""
    return {name: tensors[name] for name in tensors if not name.endswith((_DOWN, _UP))}


def adapter_tensors(adapters: Adapters) -> dict[str, Tensor]:
    """A and B under the names that checkpoints and diffusers give them."""
    tensors = {}
    for module, (down, up) in adapters.items():
        tensors[module + _DOWN] = down
        tensors[module + _UP] = up
    return tensors


def merge_adapter_(weight: Tensor, down: Tensor, up: Tensor, scale: float = 1.0) -> Tensor:
    """Add `scale * up @ down` to the weight of a linear layer or a convolution, in place. Returns the weight."""
    weight.view(len(weight), -1).addmm_(up.flatten(1), down.flatten(1), alpha=scale)
    return weight


def adapter_output(inputs: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """What the adapter adds to its layer's output for `inputs` [...,in], in the adapter's dtype."""
    return F.linear(F.linear(inputs.to(down.dtype), down), up)


def renamed(adapters: Adapters, naming: Naming, shapes: Shapes) -> Adapters:
    """The same change to the model, as adapters of the layers that `naming` stores."""
    by_weight = {f"{module}.weight": pair for module, pair in adapters.items()}
    return {
        name.removesuffix(".weight"): _fuse(by_weight, pieces)
        for name, pieces in naming.tensor_map(shapes).items()
        if any(piece.name in by_weight for piece in pieces)
    }


def split(down: Tensor, up: Tensor, pieces: list[Rows]) -> Adapters:
    """The adapter of a stored layer, as adapters of the diffusers layers that it is made of. It undoes `renamed`."""
    rows: dict[str, list[int]] = {}
    offsets = [sum(piece.size for piece in pieces[:index]) for index in range(len(pieces))]
    for piece, offset in sorted(zip(pieces, offsets, strict=True)):
        rows.setdefault(piece.name.removesuffix(".weight"), []).extend(range(offset, offset + piece.size))
    if len(rows) == 1:
        return {name: (down, up[own]) for name, own in rows.items()}
    # Adapters that were fused have a block-diagonal B. Each gets back its own rank, not the sum of them all.
    used = {name: up[own].any(dim=0) for name, own in rows.items()}
    return {name: (down[used[name]], up[own][:, used[name]]) for name, own in rows.items() if used[name].any()}


def _fuse(adapters: Adapters, pieces: list[Rows]) -> tuple[Tensor, Tensor]:
    """Stacked A and block-diagonal B, which is exact. Layers without an adapter get rows of zeros."""
    members = list(dict.fromkeys(piece.name for piece in pieces if piece.name in adapters))

    def block(piece: Rows, member: str) -> Tensor:
        up = adapters[member][1]
        return up[piece.start : piece.stop] if piece.name == member else up.new_zeros(piece.size, up.shape[1])

    down = torch.cat([adapters[member][0] for member in members])
    return down, torch.cat([torch.cat([block(piece, member) for member in members], dim=1) for piece in pieces])
