"""How a family describes a faster way through its denoiser. `models/fast_path.py` applies it from outside."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

Arguments = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Redundancy:
    """What is redundant in one pass's arguments. It is known on the host, so using it never waits for the device."""

    text: int | None  # a fixed length that holds every caption, and two tokens of padding; None: keep all
    span: int  # this many tokens in a row always share a timestep


@dataclass(frozen=True, kw_only=True)
class FastPath:
    """Stand-ins take their module first. They give the stock result, up to rounding."""

    shorten: Callable[[Arguments, Redundancy], Arguments]  # the packed arguments without what is redundant
    forward: Callable[..., Any] | None = None  # stands in for the denoiser, where the stock one cannot take those
    parts: Mapping[nn.Module, Callable[..., Any]] = field(default_factory=dict)  # these take stock arguments too
    embedders: tuple[nn.Module, ...] = ()  # a hook on one of these expects the arguments at full length


Tuning, Slack = FastPath, Redundancy  # their first names, which outside families import
