"""What to call each of several runs that are shown together."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from finetune.errors import UserError


def named_runs(paths: Sequence[Path]) -> dict[str, Path]:
    """Each run under the shortest end of its path that tells it from the others."""
    whole = [path.resolve() for path in paths]
    named = {}
    for path, own in zip(paths, whole, strict=True):
        if whole.count(own) > 1:
            raise UserError(f"{path} is named twice. Name each run once.")
        others = [other.parts for other in whole if other != own]
        length = next(n for n in count(1) if all(parts[-n:] != own.parts[-n:] for parts in others))
        named[Path(*own.parts[-length:]).as_posix()] = path
    return named
