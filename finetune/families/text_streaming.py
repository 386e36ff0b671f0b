"""Text encoders that are too large for the device: their layers pass through it one at a time.

Reading 60 GB for each caption would be far too slow, so many captions share one sweep of the layers. Each runs the
family's own code in a greenlet, which pauses before a layer until that layer's turn. A caption is thus computed by the
same operations, in the same shapes, as with the whole encoder, and its result is bit-equal whatever its neighbours.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from math import inf
from typing import TYPE_CHECKING, Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from finetune.core.memory import device_budget
from finetune.weights.layers import LayerStack, largest_list, weight_bytes

if TYPE_CHECKING:
    from finetune.families.base import Family

log = logging.getLogger(__name__)

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

_WITH_ACTIVATIONS = 1.15  # of the weights
_MOST_PASSES = 256  # An interruption loses one sweep.


def fits_whole(weights: int, budget: int) -> bool:
    return _WITH_ACTIVATIONS * weights <= budget


def room_for_passes(resident: int, budget: int) -> int:
    """For the hidden states of the captions in one sweep. As much again is left for the one that is running."""
    return max(0, budget - resident) // 2


def states_bytes(args: tuple[Any, ...], kwargs: dict[str, Any], layers: int) -> int:
    """What a call holds if it keeps the state after every layer, from the arguments of one."""
    return (layers + 1) * next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)).nbytes


def keep_no_cache(encoder: Any) -> None:
    """Or each paused call would also hold every layer's keys and values, which for Gemma doubles its size."""
    encoder.config.get_text_config().use_cache = False


def calls_in_sweep(room: int, states: int) -> int:
    return min(max(1, room // states), _MOST_PASSES)


def may_stream(family: "Family") -> bool:
    """An outside family may change an encoder as it loads it."""
    return all(load.__module__.startswith("finetune.families.") for load in (family.load_component, family.load_parts))


def load_text_parts(family: "Family", device: torch.device) -> tuple[dict[str, Any], Map]:
    """The family's `text_components`, and the `map` with which to run many calls of them."""
    source, names = family.source, family.text_components
    if not may_stream(family):
        return family.load_parts(names, device), map
    sizes = {
        name: sum(source.weights(name).elements().values()) * family.component_dtype(name).itemsize
        for name in names
        if source.has_weights(name)
    }
    budget = round(min(device_budget(device), family.device_bytes or inf))
    layered = [name for name in sizes if source.library(name) == "transformers" and largest_list(source.weights(name))]
    if not layered or (family.text_layers is None and fits_whole(sum(sizes.values()), budget)):
        return family.load_parts(names, device), map

    name = max(layered, key=sizes.__getitem__)
    stack = LayerStack(source, name, family.component_dtype(name), device, family.text_layers)
    parts = family.load_parts([other for other in names if other != name], device) | {name: stack.model}
    resident = sum(weight_bytes(part) for part in parts.values() if isinstance(part, nn.Module))
    if fits_whole(resident + sum(stack.layer_bytes), budget):
        for index in range(len(stack.layers)):
            stack.fill(index)
        return parts, map
    log.info("The %s does not fit %s whole, so its %d layers are read one at a time.", name, device, len(stack.layers))
    return parts, Sweeper(stack, room_for_passes(resident + max(stack.layer_bytes), budget), device).map


class _Pass(greenlet):
    """One call that uses the encoder."""

    layer = 0  # that it waits for
    size = 0  # its `states_bytes`
    result: Any = None

    def advance(self) -> None:
        self.result = self.switch()


class Sweeper:
    """Makes the stack's model work with one layer filled. A call outside `map` reads all layers for itself."""

    def __init__(self, stack: LayerStack, room: int, device: torch.device) -> None:
        self._stack, self._room, self._device = stack, room, device
        self._filled: int | None = None
        keep_no_cache(stack.model)
        for index, layer in enumerate(stack.layers):
            layer.register_forward_pre_hook(partial(self._before, index), with_kwargs=True)

    def map(self, work: Callable[[Any], Any], values: Iterable[Any]) -> Iterator[Any]:
        """As the builtin, with as many calls in each sweep as there is room for."""
        left = iter(values)
        for first in left:
            yield from self._sweep(work, chain([first], islice(left, _MOST_PASSES - 1)))

    def _sweep(self, work: Callable[[Any], Any], values: Iterator[Any]) -> list[Any]:
        passes: list[_Pass] = []
        # Greenlets share the thread's modes. Each restores those that it found, so all must find the same.
        with encoding(self._device):
            try:
                for value in values:
                    passes.append(_Pass(partial(work, value)))
                    passes[-1].advance()
                    if sum(one.size for one in passes) + passes[-1].size > self._room:
                        break
                while waiting := [one for one in passes if not one.dead]:
                    self._fill(min(one.layer for one in waiting))
                    for one in waiting:
                        if one.layer == self._filled:
                            one.advance()
            finally:
                for one in passes:
                    one.throw()
                self._fill(None)
        return [one.result for one in passes]

    def _before(self, index: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        current = getcurrent()
        if not isinstance(current, _Pass):
            self._fill(index)
        elif index != self._filled or not current.size:
            current.layer, current.size = index, states_bytes(args, kwargs, len(self._stack.layers))
            assert current.parent is not None
            current.parent.switch()

    def _fill(self, index: int | None) -> None:
        if self._filled is not None:
            self._stack.empty(self._filled)
        self._filled = index
        if index is not None:
            self._stack.fill(index)


@contextmanager
def encoding(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
