"""The optimizers that a recipe can name. To add one, add an entry to `KINDS`."""

import difflib
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.optim import Optimizer

from finetune.config.training import OptimizerSettings
from finetune.core.plugins import import_named
from finetune.errors import UserError
from finetune.optim.adamw8bit import AdamW8bit
from finetune.optim.arguments import Constructor, accepted, arguments_for, check_arguments, notice_defaults
from finetune.optim.dry_run import check_dry_run, dry_run
from finetune.optim.groups import Builder, check_groups
from finetune.parallel.layout import Layout

log = logging.getLogger(__name__)

_LEAST_FACTOR = 0.1  # where `lr` multiplies an estimated rate, less than this was meant for AdamW


@dataclass(frozen=True, kw_only=True)
class Kind:
    constructor: Constructor | str  # or `package.module:Class`, which is imported only if a recipe names the kind
    package: str | None = None  # an optional one that it needs
    # Lazy state appears at the first step, and is stored by `LazyState`. Otherwise the constructor makes all of it, as
    # tensors of each parameter, which are stored as `<key>/<denoiser>/<parameter>`.
    lazy: bool = True
    state_bytes: float | None = (
        None  # for each trained number; None: as a dry run measures it, with the recipe's `args`
    )
    estimates_rate: bool = False  # then `lr` is a factor on the estimate, and defaults to 1
    unlike_on_shards: str | None = None  # why a sharded layout would change its result, if it would
    check: Callable[[OptimizerSettings], None] = lambda settings: None  # refuses what only this kind cannot take
    figures: Callable[[Optimizer], dict[str, float]] = lambda optimizer: {}  # to show among a step's values

    def load(self) -> Constructor:
        if self.package and find_spec(self.package) is None:
            raise UserError(f"`optimizer.name` needs {self.package}. Run `pip install {self.package}`, or use `adamw`.")
        if isinstance(self.constructor, str):
            return import_named(self.constructor, "optimizer.name")
        return self.constructor

    def builder(self, settings: OptimizerSettings) -> Builder:
        constructor = self.load()
        return partial(constructor, **arguments_for(constructor, settings))


def _adamw(
    groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> Optimizer:
    """torch's, fused, with the state that it would make at its first step."""
    parameters = [parameter for group in groups for parameter in group["params"]]
    fused = all(parameter.device.type in ("cpu", "cuda", "xpu") for parameter in parameters)
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, fused=fused)
    for parameter in parameters:
        optimizer.state[parameter] = {
            "step": torch.zeros((), dtype=torch.float32, device=parameter.device if fused else "cpu"),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer


def _check_prodigy(settings: OptimizerSettings) -> None:
    if settings.lr is not None and settings.lr < _LEAST_FACTOR:
        raise UserError(
            f"`optimizer.lr` is {settings.lr:g}, a rate for AdamW. Prodigy estimates its own rate and multiplies it by "
            "`lr`, so it would learn almost nothing. Set `optimizer.lr: 1`, and tune with `optimizer.args.d_coef`."
        )
    if any(group.lr not in (None, settings.lr) for group in settings.groups):
        raise UserError(
            "Prodigy estimates one rate for all of a denoiser's parameters, so `optimizer.groups` can set only "
            "`weight_decay`. Remove the groups' `lr`, or use `adamw`."
        )
    if settings.args.get("fsdp_in_use"):
        raise UserError("`optimizer.args.fsdp_in_use` is for FSDP1's flat parameters, which no run has. Remove it.")


def _prodigy_figures(optimizer: Optimizer) -> dict[str, float]:
    group = optimizer.param_groups[0]
    return {"prodigy_d": group["d"], "effective_lr": group["d"] * group["lr"]}


KINDS = {
    "adamw": Kind(constructor=_adamw, lazy=False, state_bytes=8),
    "adamw8bit": Kind(constructor=AdamW8bit, package="bitsandbytes", lazy=False, state_bytes=2.04),  # with the scales
    "prodigy": Kind(
        constructor="prodigyopt:Prodigy",
        package="prodigyopt",
        estimates_rate=True,
        unlike_on_shards="it estimates its rate from sums over all parameters, and each rank holds only a part of them",
        check=_check_prodigy,
        figures=_prodigy_figures,
    ),
}

# These change each number by its own gradient and state alone. A subclass may not, so it must say so itself.
ELEMENTWISE = (
    *(torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adamax, torch.optim.NAdam, torch.optim.RAdam),
    *(torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.Adadelta),
)


def kind_of(settings: OptimizerSettings) -> Kind:
    for name, kind in KINDS.items():
        if settings.name in (name, kind.constructor):
            return kind
    return _outside_kind(settings.name)


def default_lr(settings: OptimizerSettings, *, lora: bool) -> float:
    """A rate that is set stands, so that reading a finished run never imports its optimizer."""
    if settings.lr is not None:
        return settings.lr
    if kind_of(settings).estimates_rate:
        return 1.0
    return 1e-4 if lora else 1e-5


def state_bytes(settings: OptimizerSettings) -> float:
    """For each trained number."""
    kind = kind_of(settings)
    if kind.state_bytes is not None:
        return kind.state_bytes
    return dry_run(kind.builder(settings), settings).state_bytes


def check_optimizer(settings: OptimizerSettings, layout: Layout, names: Collection[str]) -> None:
    """Refuse all that can be refused before weights load. `names` are the trained `<denoiser>/<parameter>`."""
    kind = kind_of(settings)
    if layout.fsdp and kind.unlike_on_shards:
        raise UserError(
            f"`optimizer.name: {settings.name}` cannot train on {layout}: {kind.unlike_on_shards}. "
            "Start with accelerate_configs/ddp.yaml or without a launcher, or use `adamw` or `adamw8bit`."
        )
    check_groups(settings.groups, names)
    check_arguments(kind.load(), settings)
    kind.check(settings)
    if kind.lazy:
        check_dry_run(kind.builder(settings), settings, names, sharded=layout.fsdp)


def _outside_kind(reference: str) -> Kind:
    if ":" not in reference:
        in_torch = [f"torch.optim:{name}" for name in torch.optim.__all__ if name[0].isupper()]
        known = {name.rpartition(":")[2].lower(): name for name in (*in_torch, *KINDS)}
        near = difflib.get_close_matches(reference.rpartition(".")[2].lower(), known, n=1)
        hint = f" Did you mean `{known[near[0]]}`?" if near else ""
        raise UserError(f"`optimizer.name` is {reference!r}. Use {', '.join(KINDS)} or package.module:Class.{hint}")
    found = import_named(reference, "optimizer.name")
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise UserError(f"`optimizer.name`: {reference} is not a subclass of torch.optim.Optimizer. Name one that is.")
    unlike = None
    if found not in ELEMENTWISE and not getattr(found, "elementwise", False):
        unlike = (
            "each rank holds only a part of the parameters, and it is not known to treat each number on its own "
            "(a class that does can say so with `elementwise = True`)"
        )
    estimates_rate = accepted(found).get("lr") == 1
    return Kind(
        constructor=found,
        estimates_rate=estimates_rate,
        unlike_on_shards=unlike,
        check=partial(_notice_surprises, found, estimates_rate),
    )


def _notice_surprises(constructor: Constructor, estimates_rate: bool, settings: OptimizerSettings) -> None:
    notice_defaults(constructor, settings)
    if estimates_rate and settings.lr is not None and settings.lr < _LEAST_FACTOR:
        log.warning(
            "`optimizer.lr` is %g, but %s expects a rate near 1, so it may learn almost nothing.",
            *(settings.lr, settings.name),
        )
