"""The globs by which a recipe names a model's modules and parameters."""

import difflib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, pattern: str) -> bool:
    """Whether `pattern` matches a dotted name, whole or in its last parts."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def lineage(name: str) -> list[str]:
    """The modules that a name lies inside, and the name itself: `a`, `a.b` and `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def nearest_names(pattern: str, names: Iterable[str]) -> str:
    """For the message about a pattern that matches nothing. All blocks count as one."""
    kinds = sorted({re.sub(r"^([\w/]+)\.\d+\.", r"\1.*.", name) for name in names})
    return ", ".join(difflib.get_close_matches(pattern, kinds, n=8, cutoff=0.0))
