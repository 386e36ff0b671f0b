"""Users' own code, named in a recipe as `package.module:name`."""

import inspect
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from finetune.errors import UserError


def import_named(reference: str, key: str) -> Any:
    """The object that `reference` names. `key` is the recipe key that it came from."""
    module_name, colon, name = reference.partition(":")
    if not (colon and name.isidentifier() and all(part.isidentifier() for part in module_name.split("."))):
        raise UserError(f"`{key}` is {reference!r}. Write it as package.module:name.")
    # Launchers and console scripts leave the working directory off the path. Last, so that it shadows nothing.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(f"`{key}`: {error}. Install it, or start from the folder that holds it.") from None
    if not hasattr(module, name):
        raise UserError(f"`{key}`: {module_name} has no `{name}`. Check the spelling.")
    return getattr(module, name)


def check_takes(function: Any, arguments: tuple[str, ...], subject: str) -> None:
    """Refuse at once a function that would fail only when it is first called."""
    if not callable(function):
        raise UserError(f"{subject} must be a function of ({', '.join(arguments)}), not {function!r}.")
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise UserError(f"{subject} must take ({', '.join(arguments)}), but cannot: {error}.") from None
    except ValueError:
        pass  # A built-in function may not tell its signature.
