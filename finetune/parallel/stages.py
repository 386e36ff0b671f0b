"""Cutting a model down to one pipeline stage."""

from typing import Any

from torch import Tensor, nn

from finetune.core.splits import PipelineSplit


def cut_stage(model: nn.Module, split: PipelineSplit, stage: int, stages: int) -> None:
    """Remove the other stages' parts, keeping every name, and give the model a stage's `forward`.

    That takes the tensors of the stage before, if any, and the usual keyword arguments. With `entry_only`, the first
    stage stops before its blocks, which shows the shapes that will travel.
    """
    first, last = stage == 0, stage == stages - 1
    blocks = list(getattr(model, split.blocks))
    own = range(len(blocks) * stage // stages, len(blocks) * (stage + 1) // stages)
    setattr(model, split.blocks, nn.ModuleDict({str(index): blocks[index] for index in own}))
    for name in (() if first else split.first) + (() if last else split.last):
        setattr(model, name, None)

    def forward(*carried: Tensor, entry_only: bool = False, **arguments: Any) -> Any:
        if first:
            carried = split.enter(model, arguments)
        if not entry_only:
            carried = split.run(model, list(getattr(model, split.blocks).values()), carried, arguments)
        return split.leave(model, carried, arguments) if last else tuple(tensor.contiguous() for tensor in carried)

    model.forward = forward
