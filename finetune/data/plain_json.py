"""Dataclasses and named tuples as JSON lists, and back by their type hints.

Cache keys are hashes of these values, so they must return exactly: a 0 that became 0.0 would name another entry.
"""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")
_Builder = Callable[[Any], Any]


@cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


_ENCODER = json.JSONEncoder(
    separators=(",", ":"),
    check_circular=False,
    default=lambda value: [getattr(value, name) for name in _field_names(type(value))],  # type: ignore[arg-type]
)


def to_json(value: object) -> str:
    """In ASCII, so that a file name that is not valid text survives."""
    return _ENCODER.encode(value)


def from_json(kind: type[T], text: str | bytes) -> T:
    return _builder(kind)(json.loads(text))  # type: ignore[arg-type]


def _same(value: Any) -> Any:
    return value


@cache
def _builder(kind: Any) -> _Builder:
    """The function that makes a `kind` of what JSON has made of one."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (str, int, float, bool, NoneType) or origin is Literal:
        return _same
    if origin in (Union, UnionType):
        builders = [_builder(argument) for argument in arguments if argument is not NoneType]
        if set(builders) == {_same}:
            return _same
        if len(builders) == 1:
            return lambda value: None if value is None else builders[0](value)
    elif origin is tuple and arguments[-1] is ...:
        build = _builder(arguments[0])
        return lambda values: tuple(map(build, values))
    elif origin is tuple:
        build_parts = _parts_builder(arguments)
        return lambda values: tuple(build_parts(values))
    elif is_dataclass(kind):
        names, hints = _field_names(kind), get_type_hints(kind)  # type: ignore[arg-type]
        build_parts = _parts_builder(tuple(hints[name] for name in names))
        return lambda values: kind(**dict(zip(names, build_parts(values), strict=True)))  # type: ignore[operator]
    elif hasattr(kind, "_fields"):
        build_parts = _parts_builder(tuple(get_type_hints(kind).values()))
        return lambda values: kind._make(build_parts(values))
    raise TypeError(f"A {kind} cannot be restored from JSON.")


def _parts_builder(kinds: tuple[Any, ...]) -> _Builder:
    nested = [(index, build) for index, build in enumerate(map(_builder, kinds)) if build is not _same]

    def build_parts(values: list[Any]) -> list[Any]:
        for index, build in nested:
            values[index] = build(values[index])
        return values

    return build_parts
