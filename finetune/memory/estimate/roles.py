"""What a bundled method's further roles, such as a critic and a teacher, add to the first role's memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import sqrt

from torch import nn

from finetune.config.model import LoraSettings
from finetune.config.recipe import Recipe
from finetune.families.base import Family
from finetune.memory.estimate.resident import Resident, resident_bytes
from finetune.methods.registry import build_method, configure_method
from finetune.methods.roles import Role
from finetune.methods.starts import Start, shares_base, starts_of
from finetune.parallel.layout import Layout


@dataclass(frozen=True)
class FurtherRoles:
    """Bytes on one rank. An update trains one role, so they add no activations to keep."""

    weights: int = 0  # on the device
    state: int = 0
    trained: int = 0  # the part of `weights` that trains
    streamed: int = 0  # on the host
    visiting: int = 0  # the most that any of them has on the device only during its pass
    widest: float = 1.0  # the width of the widest model, over that of the first role's
    widest_trained: float = 1.0


def further_starts(recipe: Recipe, family: Family) -> list[tuple[Role, Start]]:
    method = build_method(recipe.method)
    if recipe.method.name != "finetune":
        configure_method(method, recipe, family)
    return list(zip(method.roles, starts_of(method.roles, recipe, family), strict=True))[1:]


def further_roles(
    recipe: Recipe,
    family: Family,
    layout: Layout,
    first: nn.Module,
    build: Callable[[Family, LoraSettings | None, bool], nn.Module],
) -> FurtherRoles:
    """`build(family, lora, trains)` gives a model as `resident_bytes` takes it, and `first` is the first role's."""
    total, plain = FurtherRoles(), recipe.with_overrides({"train.ema": None})
    for role, start in further_starts(recipe, family):
        adapted = role.trains or start.lora is not None
        shared = shares_base(start, recipe, family)
        model = first if shared else build(start.family, recipe.lora if adapted else None, role.trains)
        held = resident_bytes(model, start.family, plain, layout)
        if shared:
            held = Resident(trained=held.trained * adapted, frozen=0, state=held.state, streamed=(), visiting=0)
        width = sqrt(_block_size(model, start.family) / _block_size(first, family))
        total = replace(
            total,
            weights=total.weights + held.trained + held.frozen - sum(held.streamed) + held.fetched(0),
            state=total.state + held.state * role.trains,
            trained=total.trained + held.trained * role.trains,
            streamed=total.streamed + sum(held.streamed),
            visiting=max(total.visiting, held.visiting),
            widest=max(total.widest, width),
            widest_trained=max(total.widest_trained, width * role.trains),
        )
    return total


def _block_size(model: nn.Module, family: Family) -> int:
    """Without adapters."""
    return sum(one.numel() for name, one in family.blocks(model)[0].named_parameters() if "lora_" not in name)
