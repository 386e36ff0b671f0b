"""Sharded and plain tensors, treated alike."""

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """The part that this rank holds, sharing its memory."""
    with torch.no_grad():
        return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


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
