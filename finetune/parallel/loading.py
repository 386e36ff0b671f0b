"""Filling a model that was built on the meta device. Each rank reads only the part that it holds."""

import torch
from torch import nn

from finetune.parallel.shards import local, own_part
from finetune.weights.tensors import Weights


@torch.no_grad()
def load_weights(model: nn.Module, weights: Weights, device: torch.device, *, offload: bool = False) -> None:
    """`weights` has every entry of the model's `state_dict`. With `offload`, parameters stay in host memory."""
    # Buffers such as RoPE tables were computed at construction and are in no file; `to_empty` would wipe them.
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device="cpu" if offload else device)
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        placed = torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
        setattr(model.get_submodule(owner), attribute, placed)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (shard := local(tensor)).numel():
            shard.copy_(weights.read(name, own_part(tensor)))
