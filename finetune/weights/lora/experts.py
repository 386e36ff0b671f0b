"""Telling the two experts' LoRA files apart by their names, since their shapes are the same."""

import re
from collections import defaultdict
from collections.abc import Sequence

_LABELS = {"h": "high_noise", "l": "low_noise"}
# As people write it: fox_high_noise, Fox-HIGH, foxHighNoise, fox_HN, fox_H.
_MARK = re.compile(r"high|low|(?<![a-z])[hl]n?(?![a-z])")
_SPELT_OUT = re.compile(r"(high|low)[ _.-]?noise")


def expert_pairs(names: Sequence[str], *, loosely: bool = False) -> list[dict[str, str]]:
    """The files whose names differ only in `high` and `low`, each pair by the experts' labels.

    A word is no proof by itself: high_heels and low_poly are no pair. `loosely` also takes two files that are alone
    and differ in their numbers too, as when each expert was stopped at its own epoch.
    """
    pairs = _pairs({name: name.lower() for name in names})
    if not pairs and loosely and len(names) == 2:
        pairs = _pairs({name: re.sub(r"\d+", "0", name.lower()) for name in names})
    return pairs


def expert_of(name: str) -> str | None:
    """The label that the name of a file spells out."""
    found = {_LABELS[word[0]] for word in _SPELT_OUT.findall(name.lower())}
    return found.pop() if len(found) == 1 else None


def _pairs(texts: dict[str, str]) -> list[dict[str, str]]:
    by_rest: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name, text in texts.items():
        for mark in _MARK.finditer(text):
            by_rest[text[: mark.start()], text[mark.end() :]][_LABELS[mark[0][0]]] = name
    return [pair for pair in by_rest.values() if len(pair) == 2]
