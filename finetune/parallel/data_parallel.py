"""FSDP2 and DDP, and filling a model that was built on the meta device. Each rank reads only the part that it holds."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from finetune.errors import TrainingError
from finetune.parallel import workarounds
from finetune.parallel.runtime import Runtime
from finetune.parallel.shards import local, own_part
from finetune.weights.tensors import Weights


def shard(
    model: nn.Module, runtime: Runtime, classes: list[str], dtype: torch.dtype, precise: Iterable[str] = ()
) -> nn.Module:
    """FSDP2, with a unit for each module of these classes. The `precise` modules are gathered in fp32."""
    state = runtime.accelerator.state
    plugin = state.fsdp_plugin
    model.register_forward_hook(workarounds.without_views)
    for module in map(model.get_submodule, precise):  # A unit has one dtype, and Accelerate one policy for all.
        module.register_forward_hook(workarounds.without_views)
        fully_shard(
            module,
            mesh=state.device_mesh[tuple(state.parallelism_config.fsdp_dim_names)],
            reshard_after_forward=plugin.reshard_after_forward,
            offload_policy=plugin.cpu_offload,
        )
    present = {type(module).__name__ for module in model.modules()}  # a stage may lack some
    plugin.transformer_cls_names_to_wrap = [name for name in classes if name in present]
    # Accelerate's own policy would reduce in low precision and cast the inputs, turning timestep 999 into 1000.
    plugin.mixed_precision_policy = MixedPrecisionPolicy(
        param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    model = runtime.accelerator.prepare(model)
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, DTensor) or (parameter.requires_grad and parameter.dtype != torch.float32):
            raise TrainingError(f"Accelerate left {name} unsharded or cast it. Install the version that reeltune pins.")
    return model


def replicate(model: nn.Module, runtime: Runtime, *, some_idle: bool) -> nn.Module:
    """DDP, where there are several processes. `some_idle`: an update gives gradients to only some parameters."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return model
    runtime.accelerator.ddp_handler.find_unused_parameters = some_idle
    return runtime.accelerator.prepare(model)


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
