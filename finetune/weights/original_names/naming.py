"""How a model's tensors are named and fused outside diffusers."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

Shapes = Mapping[str, tuple[int, ...]]
Rule = tuple[str, str | Callable[[re.Match[str]], str]]  # a regular expression and its replacement


class Rows(NamedTuple):
    """Some rows of the diffusers tensor `name`."""

    name: str
    start: int
    stop: int


# Each stored tensor, and the rows that it is made of from top to bottom.
Layout = dict[str, list[Rows]]


@dataclass(frozen=True)
class Naming:
    """Turns the names of a diffusers `state_dict` into a file's. With no rules, it is diffusers' own naming."""

    rules: tuple[Rule, ...] = ()  # applied in order
    stacked: tuple[str, ...] = ()  # layers that get one name are stacked in this order of their last parts
    swapped: tuple[str, ...] = ()  # layers whose two halves are stored in the other order

    def rename(self, name: str) -> str:
        for pattern, replacement in self.rules:
            name = re.sub(pattern, replacement, name)
        return name

    def then(self, *rules: Rule) -> "Naming":
        """A dialect of this naming."""
        return Naming((*self.rules, *rules), self.stacked, self.swapped)

    def after(self, *rules: Rule) -> "Naming":
        """This naming for a related model, whose names these rules adapt first."""
        return Naming((*rules, *self.rules), self.stacked, self.swapped)

    def layout(self, shapes: Shapes) -> Layout:
        layout: Layout = {}
        for name, shape in shapes.items():
            rows = shape[0] if shape else 1
            halves = [Rows(name, rows // 2, rows), Rows(name, 0, rows // 2)]
            pieces = halves if name.rpartition(".")[0] in self.swapped else [Rows(name, 0, rows)]
            layout.setdefault(self.rename(name), []).extend(pieces)
        for pieces in layout.values():
            if pieces[0].name != pieces[-1].name:
                pieces.sort(key=lambda piece: self.stacked.index(piece.name.split(".")[-2]))
        return layout


@dataclass(frozen=True)
class DenoiserNames:
    files: tuple[Naming, ...]  # every naming that its weights and LoRAs are met in, besides diffusers'
    comfyui_lora: Naming | None  # the one to write a LoRA for ComfyUI in; None if ComfyUI has no such model
