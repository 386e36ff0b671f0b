"""Tensor parallelism, applied to an unchanged model from its family's description."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleOutput,
    RowwiseParallel,
    parallelize_module,
)

from finetune.core.splits import TensorSplit


def split_tensors(model: nn.Module, split: TensorSplit, mesh: DeviceMesh) -> None:
    styles: list[tuple[tuple[str, ...], ParallelStyle]] = [
        (split.columns, ColwiseParallel()),
        (split.rows, RowwiseParallel()),
        (split.gathered, ColwiseParallel(output_layouts=Replicate())),
        (split.scattered, PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(2))),
    ]
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    module: Any
    for name, module in list(model.named_modules()):
        for patterns, style in styles:
            if any(fnmatchcase(name, pattern) for pattern in patterns):
                parallelize_module(module, mesh, style, src_data_rank=None)
        if any(fnmatchcase(name, pattern) for pattern in split.attention):
            module.heads //= mesh.size()
    # Splitting makes new parameters, and some torch releases make them all trainable.
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in frozen)
