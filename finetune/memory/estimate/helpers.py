"""What `model.helpers` add: those of training lie whole on every device, and those of samples on the host."""

from math import prod
from typing import Any

import torch
from torch import nn

from finetune.families.base import Family
from finetune.memory.estimate.fake_tensors import FakeTensors
from finetune.models.helpers import helper_files, read_helpers
from finetune.weights.lora import Adapters
from finetune.weights.tensors import read_header


class HelperMemory:
    def __init__(self, family: Family, dtype: torch.dtype) -> None:
        self._family, self._dtype = family, dtype
        training = [item for adapters in read_helpers(family, "training", dtype).values() for item in adapters.items()]
        self._ranks = {name: len(down) for name, (down, _) in training}
        self.device = sum(down.nbytes + up.nbytes for _, (down, up) in training)
        # By their headers, since these can be large.
        shapes = (shape for one in helper_files(family, "samples") for shape in read_header(one.path).shapes.values())
        self.host = dtype.itemsize * sum(map(prod, shapes))

    def stand_ins(self, model: nn.Module, fakes: FakeTensors) -> Adapters:
        """The training helpers of the blocks, where the peak lies, at the widths that this rank's layers have."""
        inside = {layer for block in self._family.blocks(model) for layer in block.modules()}
        layers: dict[str, Any] = dict(model.named_modules())
        adapters = {}
        for name, rank in self._ranks.items():
            if layers.get(name) in inside:
                rows, columns = layers[name].weight.shape
                adapters[name] = (
                    fakes.empty(rank, columns, dtype=self._dtype),
                    fakes.empty(rows, rank, dtype=self._dtype),
                )
        return adapters
