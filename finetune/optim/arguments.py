"""From a recipe's keys to the arguments of an optimizer's constructor. None is dropped in silence."""

import difflib
import inspect
import logging
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from finetune.config.training import OptimizerSettings
from finetune.errors import UserError

log = logging.getLogger(__name__)

Constructor = Callable[..., Optimizer]

_SHARED = ("betas", "eps", "weight_decay")  # the recipe keys that some optimizers take and others do not
_DEFAULTS = OptimizerSettings()
_REQUIRED = inspect.Parameter.empty


def accepted(constructor: Constructor) -> dict[str, Any]:
    """Its arguments after the parameters, with their defaults. `**kwargs` stands for those of the base class."""
    found: dict[str, Any] = {}
    for level in getattr(constructor, "__mro__", [constructor]):
        if level is Optimizer:
            break
        arguments = list(inspect.signature(level).parameters.values())
        named = [one for one in arguments[1:] if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        found = {one.name: one.default for one in named} | found
        if not any(one.kind is one.VAR_KEYWORD for one in arguments):
            break
    return found


def arguments_for(constructor: Constructor, settings: OptimizerSettings) -> dict[str, Any]:
    shared = {name: getattr(settings, name) for name in _shared_keys(constructor)}
    own = {name: tuple(value) if isinstance(value, list) else value for name, value in settings.args.items()}
    return {"lr": settings.lr or 0.0, **shared, **own}


def check_arguments(constructor: Constructor, settings: OptimizerSettings) -> None:
    defaults, shared = accepted(constructor), _shared_keys(constructor)
    if "lr" not in defaults:
        raise UserError(f"{settings.name} takes no `lr`, so no schedule could steer it. Give it that argument.")
    own = {name: default for name, default in defaults.items() if name not in ("lr", *shared)}
    for name, value in settings.args.items():
        if name in ("lr", *shared):
            raise UserError(f"`optimizer.args.{name}` has a recipe key of its own. Set `optimizer.{name}` instead.")
        if name not in own:
            near = difflib.get_close_matches(name, own, n=1) or own
            remedy = f"Did you mean {' or '.join(f'`{one}`' for one in near)}?" if own else "It has none; remove it."
            raise UserError(f"`optimizer.args.{name}` is not an argument of {settings.name}. {remedy}")
        _check_type(name, value, own[name])
    for name in _SHARED:
        if name not in shared:
            _refuse_ignored(name, settings, has_own=name in own)
    if "weight_decay" not in shared and any(group.weight_decay for group in settings.groups):
        raise UserError(f"{settings.name} has no weight decay. Remove `weight_decay` from `optimizer.groups`.")


def notice_defaults(constructor: Constructor, settings: OptimizerSettings) -> None:
    """The recipe's defaults are AdamW's, which whoever names another class may not expect."""
    defaults = accepted(constructor)
    for name in _shared_keys(constructor):
        value = getattr(settings, name)
        if name not in settings.model_fields_set and defaults[name] not in (value, _REQUIRED):
            log.warning(
                "%s gets the recipe's default `optimizer.%s` of %s, not its own of %s. Set that key to choose.",
                *(settings.name, name, value, defaults[name]),
            )


def _shared_keys(constructor: Constructor) -> list[str]:
    """An argument of the same name but another form, such as Adafactor's pair of `eps`, is the optimizer's own."""
    defaults = accepted(constructor)
    return [name for name in _SHARED if name in defaults and _same_form(defaults[name], getattr(_DEFAULTS, name))]


def _same_form(default: Any, value: Any) -> bool:
    if default is _REQUIRED or default is None:
        return True
    if isinstance(value, tuple):
        return isinstance(default, tuple | list) and len(default) == len(value)
    return isinstance(default, int | float)


def _check_type(name: str, value: Any, default: Any) -> None:
    """To Python, the text `no` is true."""
    if isinstance(default, bool) and not isinstance(value, int | None):
        raise UserError(f"`optimizer.args.{name}` is {value!r}. Write true or false.")
    if isinstance(default, int | float) and isinstance(value, str):
        raise UserError(f"`optimizer.args.{name}` is {value!r}. Write a number, such as its default of {default}.")


def _refuse_ignored(name: str, settings: OptimizerSettings, *, has_own: bool) -> None:
    """A run's stored recipe spells out every default, so only another value counts as a request."""
    value = getattr(settings, name)
    if value not in (getattr(_DEFAULTS, name), 0):
        remedy = f"Its own `{name}` has another form; set `optimizer.args.{name}`" if has_own else "Remove that key"
        raise UserError(f"{settings.name} would ignore `optimizer.{name}`. {remedy}.")
