"""A transformers model whose repeated layers take their weights from its files one at a time."""

import re
from collections import Counter
from math import prod

import torch
from torch import nn

from finetune.weights.source import ModelSource
from finetune.weights.tensors import Weights

_IN_LIST = re.compile(r"(.+?)\.\d+\.")


class LayerStack:
    """All but the `layers` is on the device. Those start empty, and once filled hold what `ModelSource.load` gives."""

    def __init__(
        self, source: ModelSource, name: str, dtype: torch.dtype, device: torch.device, read: int | None = None
    ) -> None:
        """With `read`, only the states after so many layers are wanted. See `drop_unread`."""
        self._weights, self._device = source.weights(name), device
        self._prefix = largest_list(self._weights)
        keys = self._weights.keys()
        hollow = {key for key in keys if key.startswith(f"{self._prefix}.") or (read and "lm_head." in key)}
        self.model = source.load_hollow(name, dtype, hollow)
        self.layers = drop_unread(self.model, read)
        self.layer_bytes = [weight_bytes(layer) for layer in self.layers]
        for index in range(len(self.layers)):
            self.empty(index)
        self.model.to(device)

    def fill(self, index: int) -> None:
        for name, tensor in self.layers[index].state_dict(keep_vars=True).items():
            tensor.data = self._weights.read(f"{self._prefix}.{index}.{name}").to(tensor.dtype).to(self._device)

    def empty(self, index: int) -> None:
        for tensor in self.layers[index].state_dict(keep_vars=True).values():
            tensor.data = tensor.new_empty(0)


def largest_list(weights: Weights) -> str | None:
    """The stored name of the list of layers that has the most numbers."""
    sizes: Counter[str] = Counter()
    for key in weights.keys():  # noqa: SIM118
        if match := _IN_LIST.match(key):
            sizes[match[1]] += prod(weights.shape(key))
    return max(sizes, key=sizes.__getitem__, default=None)


def drop_unread(model: nn.Module, read: int | None) -> nn.ModuleList:
    """The model's largest list of layers. With `read`, one layer more than that stays, and no head.

    That one is needed because transformers reports the last layer's output only after the final norm.
    """
    layers = max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=weight_bytes)
    if read:
        del layers[read + 1 :]
        model.lm_head = nn.Identity()
    return layers


def weight_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())
