"""The global gradient norm, on any mix of plain tensors, DTensors, meshes and pipeline stages.

Torch's own norm fails on gradients that span meshes or mix DTensors with plain tensors, and knows nothing of
stages. Here the norm is always built from local shards and their placements, so every rank takes the same path
whatever it holds, and there is no failure to catch.
"""

import logging
from collections.abc import Callable, Iterable
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from finetune.parallel import workarounds
from finetune.parallel.shards import local

log = logging.getLogger(__name__)

Parameters = Tensor | Iterable[Tensor]
_Split = tuple[DeviceMesh | None, tuple[int, ...]]  # a mesh, and the dimensions of it along which shards differ


@torch.no_grad()
def grad_norm(
    parameters: Parameters,
    norm_type: float = 2.0,
    pp_mesh: DeviceMesh | None = None,
    *,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all gradients as one vector: a plain fp32 scalar, equal on all ranks. No gradient changes.

    Args:
        parameters: one tensor or any iterable. Plain tensors are taken to be replicas, as under DDP.
        norm_type: p above 0, or `inf`.
        pp_mesh: the mesh of pipeline stages. Every stage must call, even one with no gradients.
        error_if_nonfinite: raise RuntimeError, on all ranks, for a NaN or infinite norm. This waits for the device.
        foreach: False takes the tensors one by one instead of with one kernel.
    """
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be above 0 or infinite, not {norm_type}.")

    def norms(shards: list[Tensor]) -> Iterable[Tensor]:
        if shards[0].is_cpu:
            return [_norm_in_fp64(shard, order) for shard in shards]
        if foreach is False or any(shard.dtype == torch.float64 for shard in shards):
            return [torch.linalg.vector_norm(shard.float(), order) for shard in shards]
        return workarounds.norms_in_fp32(shards, order)

    total = _measure(_gradients(parameters), norms, lambda parts: torch.linalg.vector_norm(parts, order), pp_mesh)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The gradient norm of order {order:g} is non-finite ({total.item()}).")
    return total


@torch.no_grad()
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    pp_mesh: DeviceMesh | None = None,
    *,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their `grad_norm` is at most `max_norm`, and return the norm from before.

    A norm that is not finite leaves the gradients as they are, for the caller to inspect or discard.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, not {max_norm}. Use grad_norm to measure without clipping.")
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    total = grad_norm(parameters, norm_type, pp_mesh, error_if_nonfinite=error_if_nonfinite, foreach=foreach)
    factor = torch.where(total.isfinite(), (max_norm / (total + 1e-6)).clamp(max=1.0), 1.0)
    scale_gradients_(parameters, factor, foreach=foreach)
    return total


def scale_gradients_(parameters: Parameters, factor: Tensor | float, *, foreach: bool | None = None) -> None:
    for shards in _by_device(map(local, _gradients(parameters))):
        scale = factor.to(shards[0].device) if isinstance(factor, Tensor) else factor
        if foreach is False:
            for shard in shards:
                shard.mul_(scale)
        else:
            workarounds.multiply_(shards, scale)


@torch.no_grad()
def zero_nonfinite_(parameters: Parameters, pp_mesh: DeviceMesh | None = None) -> int:
    """Set NaN and infinite gradient values to zero, and count them over all ranks."""
    gradients = _gradients(parameters)
    count = _measure(gradients, lambda shards: [(~s.isfinite()).sum() for s in shards], torch.sum, pp_mesh, torch.int64)
    for gradient in gradients:
        local(gradient).nan_to_num_(nan=0.0, posinf=0.0, neginf=0.0)
    return int(count)


def _norm_in_fp64(shard: Tensor, order: float) -> Tensor:
    """On a CPU torch adds up in one long fp32 sum, which is 0.7% short on a layer of a 14B model.

    It copies the input to fp64 first, so it is given pieces whose copies stay in the cache.
    """
    pieces = [torch.linalg.vector_norm(piece, order, dtype=torch.float64) for piece in shard.flatten().split(2**18)]
    return torch.linalg.vector_norm(torch.stack(pieces), order).float()


def _gradients(parameters: Parameters) -> list[Tensor]:
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    # A tied parameter may be listed twice, but is one part of the vector.
    return [parameter.grad for parameter in dict.fromkeys(parameters) if parameter.grad is not None]


def _measure(
    gradients: list[Tensor],
    of_shards: Callable[[list[Tensor]], Iterable[Tensor]],
    combine: Callable[[Tensor], Tensor],
    pp_mesh: DeviceMesh | None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Reduce over every element once: `of_shards` gives a scalar per shard, and `combine` joins such scalars."""
    splits = _by_split(gradients)
    if len({mesh for mesh, _ in splits}) > 1:
        _say_once()
    meshes = [mesh for mesh in (pp_mesh, *(mesh for mesh, _ in splits)) if mesh is not None]
    # Offloaded gradients are on the CPU, but their mesh's collectives take device tensors only.
    device = meshes[0].device_type if meshes else gradients[0].device if gradients else "cpu"
    nothing = torch.zeros(1, dtype=dtype, device=device)
    totals = [nothing]
    for (mesh, dimensions), shards in splits.items():
        parts = [torch.stack(list(of_shards(alike))).to(device) for alike in _by_device(shards)]
        total = combine(torch.cat([nothing, *parts]))
        for dimension in dimensions:
            assert mesh is not None
            total = combine(_gather(total, mesh.get_group(dimension)))
        totals.append(total[None])
    total = combine(torch.cat(totals))
    return total if pp_mesh is None else combine(_gather(total, pp_mesh.get_group()))


def _by_split(gradients: list[Tensor]) -> dict[_Split, list[Tensor]]:
    splits: dict[_Split, list[Tensor]] = {}
    for gradient in gradients:
        split: _Split = (None, ())
        if isinstance(gradient, DTensor):
            mesh = gradient.device_mesh
            # Partial values have no norm until they are summed. The sum is a copy.
            placements = [Replicate() if place.is_partial() else place for place in gradient.placements]
            if placements != list(gradient.placements):
                gradient = gradient.redistribute(placements=placements)
            differing = [dim for dim, place in enumerate(placements) if not place.is_replicate() and mesh.size(dim) > 1]
            split = (mesh, tuple(differing))
        splits.setdefault(split, []).append(local(gradient))
    return splits


def _by_device(shards: Iterable[Tensor]) -> list[list[Tensor]]:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for shard in shards:
        if shard.numel():
            groups.setdefault((shard.device, shard.dtype), []).append(shard)
    return list(groups.values())


def _gather(value: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's scalar. An all-reduce would do, but its maximum can drop a NaN."""
    values = value.new_empty(group.size())
    dist.all_gather(list(values.split(1)), value[None], group=group)
    return values


@cache
def _say_once() -> None:
    if dist.get_rank() == 0:
        log.warning(
            "Gradients span several meshes, or mix DTensors with plain tensors, which torch's norm cannot take. "
            "Their norm is computed from shards and placements instead; clipping stays on."
        )
