"""Values as they are written in a card's code."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping


def quoted(text: str) -> str:
    """A Python string on one line, which cannot end the block of code around it."""
    quoted = json.dumps(text, ensure_ascii=False).replace("`", "\\x60")
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in quoted)


def call(head: str, arguments: Iterable[str], tail: str = "") -> list[str]:
    """The lines of a call with one argument on each."""
    return [f"{head}(", *(f"    {argument}," for argument in arguments), f"){tail}"]


def by_component(values: Mapping[str, str | None]) -> str:
    """An argument of `load_components`: one value for all, or the commonest as the default beside the others."""
    spelled = {name: "None" if value is None else quoted(value) for name, value in values.items()}
    usual = Counter(spelled.values()).most_common(1)[0][0]
    others = [f"{quoted(name)}: {value}" for name, value in spelled.items() if value != usual]
    return "{" + ", ".join([f'"default": {usual}', *others]) + "}" if others else usual
