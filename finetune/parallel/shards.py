"""Sharded and plain tensors, treated alike."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, zeros

from finetune.parallel.workarounds import local_part


def local(tensor: Tensor) -> Tensor:
    """The part that this rank holds, sharing its memory."""
    with torch.no_grad():
        return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def is_split(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def joiner(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """The inverse of `local`, for tensors that are split as this one is. It holds none of this one's memory."""
    if not isinstance(tensor, DTensor):
        return lambda part: part
    layout: dict[str, Any] = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
    return partial(DTensor.from_local, **layout, shape=tensor.shape, stride=tensor.stride())


def replicated_like(tensor: Tensor, other: Tensor) -> Tensor:
    """A tensor that all ranks hold whole, in a form that computes with `other`, which may be split."""
    if not isinstance(other, DTensor):
        return tensor
    return DTensor.from_local(tensor, other.device_mesh, [Replicate()] * other.device_mesh.ndim)


def pieces(tensor: Tensor) -> list[int]:
    """Into how many pieces each dimension is cut."""
    counts = [1] * tensor.ndim
    if isinstance(tensor, DTensor):
        for placement, size in zip(tensor.placements, tensor.device_mesh.shape, strict=True):
            if (dim := getattr(placement, "dim", None)) is not None:
                counts[dim] *= size
    return counts


def own_part(tensor: Tensor) -> tuple[slice, ...]:
    """Where `local(tensor)` lies in the whole."""
    return local_part(tensor) if isinstance(tensor, DTensor) else ()


def gather(tensor: Tensor) -> Tensor:
    """The whole, beside this rank's part, which may be offloaded. All ranks that share it must call."""
    if not isinstance(tensor, DTensor):
        return tensor
    on_mesh: Any = tensor.to(tensor.device_mesh.device_type)
    return on_mesh.full_tensor().to(tensor.device)


def zeros_split_like(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros of another shape, cut along the same dimensions and on the same device."""
    if not isinstance(tensor, DTensor):
        return torch.zeros(shape, dtype=dtype, device=tensor.device)
    return zeros(shape, dtype=dtype, device_mesh=tensor.device_mesh, placements=tensor.placements).to(tensor.device)


def with_summed_gradient(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """The tensor, for a use whose gradient is then summed over the context ranks of `mesh`."""
    if not tensor.requires_grad:
        return tensor

    def summed(gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=mesh.get_group("ulysses"))
        return total

    view = tensor.view_as(tensor)
    view.register_hook(summed)
    return view


def group_by_mesh(parameters: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Lists that one fused kernel can take. Tensor parallelism puts some parameters on a mesh of their own."""
    groups: dict[object, list[nn.Parameter]] = {}
    for parameter in parameters:
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(groups.values())


def reshard(model: nn.Module) -> None:
    """A forward with no backward leaves FSDP2's gathered weights in place, and they would go stale."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
