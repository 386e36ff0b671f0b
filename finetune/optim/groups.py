"""`optimizer.groups`: which group a parameter belongs to, and an optimizer whose groups follow one schedule."""

from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim import Optimizer

from finetune.config.training import OptimizerSettings, ParameterGroup
from finetune.core.patterns import lineage, matches, nearest_names
from finetune.errors import UserError
from finetune.parallel.shards import group_by_mesh

Builder = Callable[[list[dict[str, Any]]], Optimizer]  # takes torch's `param_groups`


class GroupedOptimizer:
    """A torch optimizer over parameters named `<denoiser>/<parameter>`, divided as the recipe says."""

    def __init__(self, build: Builder, parameters: Mapping[str, nn.Parameter], settings: OptimizerSettings) -> None:
        self.parameters = parameters
        members: dict[int | None, list[nn.Parameter]] = {}
        for name, parameter in parameters.items():
            members.setdefault(_group_of(name, settings.groups), []).append(parameter)
        groups = []
        for index, held in members.items():
            own = {} if index is None else settings.groups[index].model_dump(exclude={"match"}, exclude_none=True)
            groups += [{"params": alike, **own} for alike in group_by_mesh(held)]
        groups = groups or [{"params": []}]  # a pipeline stage may train nothing
        self._shares = [group["lr"] / settings.lr if "lr" in group and settings.lr else 1.0 for group in groups]
        self.optimizer = build(groups)

    def step(self, lr: float) -> None:
        """`lr` is what the schedule makes of `optimizer.lr`. Each group's own rate is scaled alike."""
        for group, share in zip(self.optimizer.param_groups, self._shares, strict=True):
            group["lr"] = lr * share
        self.optimizer.step()


def check_groups(groups: list[ParameterGroup], names: Collection[str]) -> None:
    """Every pattern must match some trained parameter, and every group must be left with one."""
    for pattern in (pattern for group in groups for pattern in group.patterns):
        if not any(_selects(pattern, name) for name in names):
            several = len({name.partition("/")[0] for name in names}) > 1
            shown = names if several or "/" in pattern else [name.partition("/")[2] for name in names]
            raise UserError(
                f"`optimizer.groups`: {pattern!r} matches no parameter that this run trains. "
                f"The nearest names are: {nearest_names(pattern, shown)}."
            )
    used = {_group_of(name, groups) for name in names}
    for index, group in enumerate(groups):
        if index not in used:
            raise UserError(
                f"`optimizer.groups`: earlier groups take all that {group.match!r} matches, and a parameter belongs "
                "to the first group that matches it. Move this group up, or remove it."
            )


def _group_of(name: str, groups: list[ParameterGroup]) -> int | None:
    for index, group in enumerate(groups):
        if any(_selects(pattern, name) for pattern in group.patterns):
            return index
    return None


def _selects(pattern: str, name: str) -> bool:
    """As in `model.trainable`, a module stands for all inside it. `<denoiser>/` before a pattern picks an expert."""
    denoiser, _, parameter = name.partition("/")
    expert, _, pattern = pattern.rpartition("/")
    return fnmatchcase(denoiser, expert or "*") and any(matches(part, pattern) for part in lineage(parameter))
