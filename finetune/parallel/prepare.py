"""From a stock model on the meta device to one that is split, sharded and loaded for this rank."""

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from finetune.errors import TrainingError
from finetune.families.base import Family
from finetune.parallel import workarounds
from finetune.parallel.checks import wrapped_classes
from finetune.parallel.loading import load_weights
from finetune.parallel.runtime import Runtime
from finetune.parallel.stages import cut_stage
from finetune.parallel.tensor import split_tensors
from finetune.weights.tensors import Weights


def prepare_model(
    model: nn.Module, weights: Weights, family: Family, runtime: Runtime, *, dtype: torch.dtype
) -> nn.Module:
    """The module to call. Parameter names stay as they are.

    The order matters. From the inside out: split layers, recomputation and compilation, split tokens, sharding.
    """
    layout, mesh = runtime.layout, runtime.mesh
    tensor, context = family.tensor_split(model), family.context_split(model)
    pipeline, classes = family.pipeline_split(model), wrapped_classes(runtime.settings.wrap, family, model)
    if layout.pipeline > 1 and pipeline:
        cut_stage(model, pipeline, layout.stage(runtime.rank), layout.pipeline)
    if layout.tensor > 1 and tensor and mesh:
        split_tensors(model, tensor, mesh["tp"])
    if context and runtime.context_mesh:
        workarounds.enable_ulysses(model, context.plan, runtime.context_mesh, runtime.device)
    if dtype != torch.float32:
        model.forward = torch.autocast(runtime.device.type, dtype)(model.forward)
    if not layout.fsdp:
        # DDP begins with a broadcast, which would not wait for a rank that reads slowly.
        runtime.comm.each(lambda: load_weights(model, weights, runtime.device))
        return runtime.accelerator.prepare(model)
    model = _shard(model, runtime, classes, dtype)
    load_weights(model, weights, runtime.device, offload=bool(runtime.settings.cpu_offload))
    return model


def _shard(model: nn.Module, runtime: Runtime, classes: list[str], dtype: torch.dtype) -> nn.Module:
    plugin = runtime.accelerator.state.fsdp_plugin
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
