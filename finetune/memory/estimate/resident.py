"""What a rank holds of a denoiser whatever the bucket: weights, optimizer state, and the copies that they need."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import ceil
from typing import Any

from torch import nn

from finetune.config.recipe import Recipe
from finetune.core.splits import TensorSplit
from finetune.families.base import Family
from finetune.models.meta import DTYPES
from finetune.models.quantize import stored_bytes
from finetune.models.streaming import resident_blocks
from finetune.optim.kinds import state_bytes
from finetune.parallel.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Resident:
    """Bytes, on the rank that holds most."""

    trained: int  # the fp32 weights that train; their gradients take as much
    frozen: int
    state: int  # AdamW's moments and the moving average
    streamed: tuple[int, ...]  # the part of `frozen` that lives on the host, by block
    visiting: int  # on the device only during a pass: blocks that are gathered, and a decoded weight

    def fetched(self, resident: int) -> int:
        """The most of `streamed` that is on the device at once, with this many `resident` blocks."""
        staying = resident_blocks(resident, len(self.streamed))
        others = sorted(size for index, size in enumerate(self.streamed) if index not in staying)
        return sum(self.streamed) - sum(others[:-2])


def resident_bytes(model: nn.Module, family: Family, recipe: Recipe, layout: Layout) -> Resident:
    """`model` is on the meta device, with the run's dtypes and one tensor rank's layers."""
    blocks, memory = family.blocks(model), recipe.memory
    inside = {parameter for block in blocks for parameter in block.parameters()}
    outside = [parameter for parameter in model.parameters() if parameter not in inside]
    stored, counts = stored_bytes(model, family, memory.quantize), [_trained(b.parameters()) for b in blocks]
    frozen_outside = sum(parameter.nbytes for parameter in outside if not parameter.requires_grad)
    stage, shards = stage_share(len(blocks), layout), layout.shards * layout.context
    count = (stage * sum(counts) + _trained(outside)) / shards

    visiting = 0
    if layout.fsdp:
        size = DTYPES[recipe.train.precision].itemsize
        gathered = [frozen + size * trained for frozen, trained in zip(stored, counts, strict=True)]
        # The block that runs, and the next as it arrives and as it is unpacked. One shard has nothing to unpack.
        whole = (3 if shards > 1 else 2) * max(gathered, default=0)
        whole = max(whole, round(stage * sum(gathered)) * (recipe.parallel.reshard_after_forward is False))
        # A unit's gradients exist whole, and once more in fp32, until they are scattered.
        gradients = (size + 4) * max(counts, default=0) + size * _trained(outside)
        visiting += whole + frozen_outside + size * _trained(outside) + gradients
    if memory.quantize:
        visiting += 4 * max((parameter.numel() for parameter in inside), default=0)
    return Resident(
        trained=round(4 * count),
        frozen=round((stage * sum(stored) + frozen_outside) / shards) + sum(one.nbytes for one in model.buffers()),
        state=round(count * (state_bytes(recipe.optimizer) + 4 * bool(recipe.train.ema))),
        streamed=tuple(filter(None, stored)) if memory.stream_blocks else (),
        visiting=visiting,
    )


def stage_share(blocks: int, layout: Layout) -> float:
    """Of the blocks, on the stage that has most."""
    return ceil(blocks / layout.pipeline) / blocks if blocks else 1.0


def narrow_layers(model: nn.Module, split: TensorSplit, ranks: int) -> None:
    """Leave the model as one tensor rank has it, so that both its weights and its activations are that rank's."""
    module: Any
    for name, module in model.named_modules():
        if _matches(name, split.columns + split.gathered):
            for parameter in module.parameters():
                parameter.data = parameter.data[: len(parameter) // ranks]
        if _matches(name, split.rows):
            module.weight.data = module.weight.data[:, : module.in_features // ranks]
        if _matches(name, split.gathered):
            module.register_forward_hook(lambda _, args, output: output.repeat(1, 1, ranks))
        if _matches(name, split.scattered):
            module.register_forward_hook(lambda _, args, output: output.chunk(ranks, 2)[0].clone())
        if _matches(name, split.attention):
            module.heads //= ranks


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _trained(parameters: Any) -> int:
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
