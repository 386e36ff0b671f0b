"""What every part of the schema is made of."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

# `checked`: the key says where the base weights are, and may change if the weights there are the same.
OnResume = Literal["refused", "checked", "noticed", "free"]

MAX_COUNT = 65_536  # of samples, micro-batches or processes
MAX_NUMBER = 10**18  # where a huge value does no harm, and people write one for "never" or "all"

_MAX_NAME, _MAX_PATH = 255, 4095
_ESCAPED = re.compile("[\x00-\x1f\x85\xa0\u2028\u2029]")  # what YAML's backslash escapes stand for


class Section(BaseModel):
    """A group of recipe keys. Unknown keys are errors, and so is a bad value assigned later."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)


def key(
    default: Any, description: str, *, unset: str | None = None, on_resume: OnResume = "noticed", **limits: Any
) -> Any:
    """Declare a recipe key. `...` makes it required; `on_resume` says what a change does to a run that exists.

    `unset` is the default as the reference shows it, where `default` does not tell: the value or rule that fills a
    `None` later, or what `None` means, such as "off".
    """
    return Field(default, description=description, json_schema_extra={"on_resume": on_resume, "unset": unset}, **limits)


def check_path(value: Any) -> Any:
    """The path as text. One that no disk can hold, or that YAML has garbled, is refused."""
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    if len(text) > _MAX_PATH or any(len(name) > _MAX_NAME for name in re.split(r"[/\\]", text)):
        raise ValueError(f"a path takes at most {_MAX_PATH:,} characters, and each name in it {_MAX_NAME}")
    if (escaped := _ESCAPED.search(text)) and not os.path.exists(os.path.expanduser(text)):
        raise ValueError(
            f"{text!r} holds the character {escaped[0]!r}. In double quotes, YAML reads a backslash as an escape; "
            "put the path in single quotes, or write it with forward slashes"
        )
    return text


PathText = Annotated[str, BeforeValidator(check_path)]  # a path, or a Hub id
Folder = Annotated[Path, BeforeValidator(check_path)]
