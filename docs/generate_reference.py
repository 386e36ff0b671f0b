"""Rewrite the tables of docs/recipe.md from the schema: python docs/generate_reference.py"""

import json
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from finetune.config.changes import on_resume
from finetune.config.keys import schema_keys
from finetune.config.recipe import Recipe
from finetune.config.section import MAX_NUMBER

PAGE = Path(__file__).with_name("recipe.md")
MARK = "<!-- The rest is generated from the schema: python docs/generate_reference.py -->"

_HEAD = "| Key | Type | Default | On resume | Meaning |\n|---|---|---|---|---|"
_NAMES = {str: "text", int: "integer", float: "number", bool: "`true`, `false`", Path: "path", NoneType: "`null`"}
_LIMITS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def render(page: str) -> str:
    """`page` with all that follows its mark made anew."""
    keys = dict(schema_keys(Recipe))
    sections = [name for name in Recipe.model_fields if any(key.startswith(f"{name}.") for key in keys)]
    parts = ["## Top level", _table([name for name in Recipe.model_fields if name not in sections], keys)]
    for section in sections:
        inside = [key for key in keys if key.startswith(f"{section}.")]
        parts += [f"## {section}", str(keys[section].description), _table(inside, keys)]
    return "\n\n".join([page[: page.index(MARK)] + MARK, *parts]) + "\n"


def _table(names: list[str], keys: dict[str, FieldInfo]) -> str:
    rows = [_HEAD]
    for name in names:
        field = keys[name]
        default, meaning = _default(field), str(field.description)
        if common := _common_key(name, keys):
            default, meaning = f"as `{common}`", f"Replaces `{common}` for this item alone."
        cells = (f"`{_shown(name, keys)}`", _type(field), default, _on_resume(name, keys), meaning)
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(rows)


def _common_key(name: str, keys: dict[str, FieldInfo]) -> str | None:
    """The key that sets this one for all items of its list, as `data.frames` does for `data.sources.N.frames`."""
    parts = name.split(".")
    common = f"{parts[0]}.{parts[-1]}"
    if len(parts) == 3 and common in keys and keys[common].description == keys[name].description:
        return common
    return None


def _lists_above(name: str, keys: dict[str, FieldInfo]) -> list[str]:
    """The lists whose items hold this key, outermost first."""
    above = (key for key in keys if name.startswith(f"{key}."))
    return [key for key in above if _kind(keys[key].annotation).startswith("list")]


def _shown(name: str, keys: dict[str, FieldInfo]) -> str:
    for key in reversed(_lists_above(name, keys)):
        name = f"{key}.N{name.removeprefix(key)}"
    return name


def _on_resume(name: str, keys: dict[str, FieldInfo]) -> str:
    """A resume compares a list as a whole, so the list's own rule holds for all inside it."""
    lists = _lists_above(name, keys)
    return on_resume(lists[0] if lists else name)


def _type(field: FieldInfo) -> str:
    """`null` is shown only where it differs from leaving the key out."""
    kind = _kind(field.annotation, field.metadata)
    return kind.removesuffix(", `null`") if field.default is None else kind


def _kind(annotation: Any, limits: Any = ()) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner = [limit for extra in arguments[1:] for limit in getattr(extra, "metadata", [extra])]
        return _kind(arguments[0], [*limits, *inner])
    if origin in (Union, UnionType):
        return ", ".join(_kind(argument, limits) for argument in arguments)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is list:
        return f"list of ({_kind(arguments[0])})"
    if origin is tuple:
        return f"list of {len(arguments)} ({_kind(arguments[0])})"
    if origin is dict:
        return f"map from ({_kind(arguments[0])}) to ({_kind(arguments[1])})"
    if annotation is Any:
        return "any value"
    if issubclass(annotation, BaseModel):
        return "keys"
    if annotation in (int, float):
        return f"{_NAMES[annotation]} {' and '.join(_bounds(limits))}".strip()
    return _NAMES[annotation]


def _bounds(limits: Any) -> Iterator[str]:
    for name, sign in _LIMITS.items():
        for limit in limits:
            bound = getattr(limit, name, None)
            if bound not in (None, MAX_NUMBER):
                yield f"{sign} {bound}"


def _default(field: FieldInfo) -> str:
    facts: Any = field.json_schema_extra
    if facts["unset"]:
        return facts["unset"]
    if field.is_required():
        return "required"
    if isinstance(field.default, BaseModel):
        return ""
    if field.default in ("", [], {}):
        return "none"
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
