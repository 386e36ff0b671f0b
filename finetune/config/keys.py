"""Questions about the schema as a whole: which keys exist, and what to say about a wrong one."""

import difflib
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo


def schema_keys(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key under `section` by its dotted name, each before the keys inside it."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in _sections_in(field.annotation):
            yield from schema_keys(inner, f"{prefix}{name}.")


def explain(error: ValidationError, schema: type[BaseModel]) -> str:
    """One line for each wrong key."""
    keys = dict(schema_keys(schema))
    problems: dict[str, list[Any]] = {}
    for problem in error.errors():
        problems.setdefault(_place(problem, keys), []).append(problem)
    return "\n".join(_describe(place, found, keys) for place, found in problems.items())


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)


def _without_indices(place: str) -> str:
    return ".".join(part for part in place.split(".") if not part.isdigit())


def _place(problem: Any, keys: dict[str, FieldInfo]) -> str:
    """The dotted key of a problem, without the labels that pydantic adds for the members of a union."""
    parts: list[str] = []
    for depth, part in enumerate(map(str, problem["loc"]), start=1):
        unknown = problem["type"] == "extra_forbidden" and depth == len(problem["loc"])
        parent = keys.get(_without_indices(".".join(parts)))
        is_entry = parent is not None and get_origin(parent.annotation) is dict and not part.startswith("[")
        if unknown or is_entry or part.isdigit() or _without_indices(".".join([*parts, part])) in keys:
            parts.append(part)
    return ".".join(parts)


def _describe(place: str, problems: list[Any], keys: dict[str, FieldInfo]) -> str:
    first = problems[0]
    dotted = _without_indices(place)
    field = keys.get(dotted) or keys.get(dotted.rpartition(".")[0])  # an entry of a mapping is described by that
    about = f" {field.description}" if field and field.description else ""
    if first["type"] == "extra_forbidden":
        return f"`{place}` is not a recipe key. {_suggest(dotted, keys)}"
    if first["type"] == "missing":
        return f"`{place}` is required.{about}"
    if first["type"] == "value_error":
        message = first["msg"].removeprefix("Value error, ").rstrip(".")
        return f"`{place}`: {message}." if place else f"{message}."
    if first["input"] is None:
        return f"`{place}` is empty. Give it a value, or leave the key out.{about}"
    wanted = dict.fromkeys(
        "a group of keys" if problem["type"] == "model_type" else problem["msg"].removeprefix("Input should be ")
        for problem in problems
    )
    expected = ", or ".join(text.split(", unable to")[0] for text in wanted)
    return f"`{place}` is {str(first['input'])[:80]!r}; expected: {expected}.{about}"


def _suggest(place: str, keys: dict[str, FieldInfo]) -> str:
    parent, _, name = place.rpartition(".")
    name = name.lower().replace("-", "_")
    siblings = {key.rpartition(".")[2]: key for key in keys if key.rpartition(".")[0] == parent}
    if place in keys:
        return "Write it as nested keys, one name per line."
    found = (
        [key for key in keys if key.rpartition(".")[2] == name]
        or [siblings[near] for near in difflib.get_close_matches(name, siblings, n=1)]
        or [key for key in keys if difflib.get_close_matches(name, [key.rpartition(".")[2]], cutoff=0.8)]
    )
    if found:
        return "Did you mean " + " or ".join(f"`{key}`" for key in found[:3]) + "?"
    return f"The keys here are: {', '.join(siblings)}."
