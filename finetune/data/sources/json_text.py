"""JSON and JSON Lines, whatever the file is called."""

import json
import re
from typing import Any

import numpy as np

from finetune.errors import UserError

MAX_DEPTH = 32
MAX_LINE = 1 << 24  # characters in a row of a manifest

_SPACE = re.compile(r"\s*")
_NOT_A_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)


class _RepeatedKey(Exception):
    pass


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) is not value and found[name] != value:
            raise _RepeatedKey(name)
    return found


# Numbers stay as they were typed: the caption 1.10 is not 1.1.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_without_repeats)


def parse_json(text: str, origin: str) -> list[tuple[int, Any]]:
    """Each value at the top level, with the line on which it starts."""
    brackets = np.frombuffer(_NOT_A_BRACKET.sub("", text).encode(), np.uint8)
    too_deep = brackets.size and np.cumsum(np.where(np.isin(brackets, list(b"[{")), 1, -1)).max() > MAX_DEPTH
    values: list[tuple[int, Any]] = []
    line, start, end = 1, 0, 0
    while (at := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, at), at
        try:
            value, end = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A line that was cut short is only noticed on the next one.
            row = f" (the value starts on line {line})" if error.lineno != line else ""
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            raise UserError(f"{origin}, line {error.lineno}{row}: {problem}. Mend the JSON there.") from None
        except _RepeatedKey as error:
            raise UserError(f"{origin}, from line {line}: the key {error} has two values. Keep one.") from None
        except RecursionError:
            too_deep = True
            break
        # A whole dataset may be one array on one line.
        if values or not _SPACE.fullmatch(text, end):
            check_line(end - at, origin, line)
        values.append((line, value))
    if too_deep:
        raise UserError(f"{origin} nests more than {MAX_DEPTH} levels deep. Flatten it.")
    return values


def check_line(length: int, origin: str, line: int) -> None:
    if length > MAX_LINE:
        raise UserError(f"{origin}, line {line}, is over the limit of {MAX_LINE:,} characters. Shorten it.")
