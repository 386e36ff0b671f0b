"""Equal clip lengths on all ranks, for loops that have no shared plan."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist


def synchronize_frames(
    batch: Mapping[str, Any], frame_dims: Mapping[str, int], group: "dist.ProcessGroup | None" = None
) -> dict[str, Any]:
    """A new dict in which each tensor named in `frame_dims` is cut to the shortest that any rank holds.

    Each key has its own minimum, so pixel frames and latent frames can be cut in one call. In one process nothing
    is cut. All ranks of `group` (default: the world) must call, with the same keys.

    Args:
        batch: other entries pass through unchanged.
        frame_dims: for each key to cut, the dimension that counts its frames.
    """
    names = sorted(frame_dims)
    # A rank that lacks a key still joins, with -1, so that all ranks raise and none is left waiting.
    lengths = [_length(batch.get(name), frame_dims[name]) for name in names]
    if names and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
        on_cpu = "gloo" in dist.get_backend_config(group)
        shortest = torch.tensor(lengths, device="cpu" if on_cpu else torch.accelerator.current_accelerator())
        dist.all_reduce(shortest, dist.ReduceOp.MIN, group=group)
        lengths = shortest.tolist()
    synchronized = dict(batch)
    for name, length in zip(names, lengths, strict=True):
        if length < 0:
            raise ValueError(f"On some rank, batch[{name!r}] is not a tensor with a dimension {frame_dims[name]}.")
        if length < batch[name].shape[frame_dims[name]]:
            synchronized[name] = batch[name].narrow(frame_dims[name], 0, length)
    return synchronized


def _length(value: Any, dim: int) -> int:
    return value.shape[dim] if isinstance(value, torch.Tensor) and -value.ndim <= dim < value.ndim else -1
