"""A recipe as layers of plain mappings: what it extends, the file itself, and overrides on top."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from finetune.config.bundled import bundled_recipes
from finetune.config.data import BUCKET_FORMS, RESOLUTION_FORMS
from finetune.config.section import check_path
from finetune.config.text import read_text
from finetune.config.training import BATCH_FORMS
from finetune.config.yaml_text import parse_yaml
from finetune.errors import UserError

Layer = dict[str, Any]
Overrides = Mapping[str, Any] | Iterable[str]

MAX_BYTES = 1 << 20
# For each thing that can be said in several forms: its section, and the keys of each form.
FORMS = (
    ("data", BUCKET_FORMS),
    ("data", RESOLUTION_FORMS),
    ("train", BATCH_FORMS),
    ("train", (("steps",), ("epochs",))),
)
_SHORT_FORMS = {
    **dict.fromkeys(("data.sources", "model.helpers.training", "model.helpers.samples"), "path"),
    "validation.prompts": "prompt",
}
ABSENT = object()  # as the value of an override, it takes the key out


@dataclass(frozen=True)
class Origin:
    """What a recipe takes from a bundled one. It has no part in whether two recipes are equal."""

    bundled: str | None = field(default=None, compare=False)  # its name
    values: Mapping[str, Any] = field(default_factory=dict, compare=False)  # by dotted key

    def without(self, keys: Iterable[str]) -> "Origin":
        """Once the user has set these keys."""
        own = [f"{key}." for key in keys]
        left = {key: value for key, value in self.values.items() if not f"{key}.".startswith(tuple(own))}
        return Origin(self.bundled, left)


def leaves(layer: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that is not a mapping, by its dotted key."""
    for name, value in layer.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def read_layers(reference: str | Path, beside: Path = Path(), chain: tuple[Path, ...] = ()) -> tuple[Layer, Origin]:
    """The file or bundled recipe that `reference` names, merged over all that it extends."""
    path = _find(reference, beside, chain)
    if path.stat().st_size > MAX_BYTES and not _written_by_a_run(path):
        raise UserError(f"{path} is larger than 1 MB, so it is not a recipe. Name a YAML file.")
    layer = parse_yaml(read_text(path), str(path))
    if not isinstance(layer, dict):
        raise UserError(f"{path} holds no `key: value` lines. `finetune recipes` lists recipes to start from.")
    if path.name == "recipe.yaml" and path.with_name("status.json").is_file():
        layer["output_dir"] = str(path.parent)  # a run's own recipe means that run, wherever it has been moved
    merged, origin = extend(layer, path.parent, (*chain, path.resolve()))
    if path.resolve() == bundled_recipes().get(path.stem):
        origin = Origin(path.stem, dict(leaves(merged)))
    return merged, origin


def extend(layer: Mapping[str, Any], beside: Path = Path(), chain: tuple[Path, ...] = ()) -> tuple[Layer, Origin]:
    """`layer` merged over the recipe that its `extends` key names."""
    own = _spelt_out(layer)
    parent = own.pop("extends", None)
    if parent is None:
        return own, Origin()
    if not isinstance(parent, str | Path):
        raise UserError(f"`extends` takes one bundled name or one path, not {parent!r}.")
    base, origin = read_layers(parent, beside, chain)
    return merge(base, own), origin.without(dict(leaves(own)))


def merge(base: Layer, top: Layer) -> Layer:
    """`top` over `base`. Mappings merge; lists and other values replace."""
    base, top = _spelt_out(base), _spelt_out(top)
    names = {section: keys.get("name") for section, keys in top.items() if isinstance(keys, dict)}
    _drop_other_forms(base, top)
    _drop_keys_of_renamed(base, names)
    try:
        return _merged(base, top, "")
    except _Mismatch as error:
        raise UserError(
            f"`{error.dotted}` is a list in one recipe and a mapping in another. "
            "Write list items with a leading `- `, and keys without one."
        ) from None


def override(layer: Layer, origin: Origin, overrides: Overrides) -> tuple[Layer, Origin]:
    """Apply `{"train.steps": 10}` or `["train.steps=10"]`. A number in a key picks an item of a list."""
    pairs: list[tuple[str, Any]] = []
    for dotted, value in overrides.items() if isinstance(overrides, Mapping) else map(_split, overrides):
        pairs += _spelt_out({_with_dots(dotted): value}).items()
    values = dict(leaves(dict(pairs)))
    layer = _spelt_out(layer)
    # Before any is applied, so that `method.beta=1 method.name=x` keeps its `beta`.
    _drop_keys_of_renamed(layer, {section: values.get(f"{section}.name") for section in layer})
    for dotted, value in pairs:
        if dotted == "extends":
            raise UserError("`extends` cannot be overridden. Name that recipe with --recipe instead.")
        section, _, rest = dotted.partition(".")
        _drop_other_forms(layer, {section: {rest.partition(".")[0]: value} if rest else value})
        _set(layer, dotted, value)
    return layer, origin.without(values)


def owner_of(dotted: str) -> str | None:
    """For a key that means something only to one method or optimizer, the key that names it."""
    section, _, rest = dotted.partition(".")
    name = rest.partition(".")[0]
    if (section == "method" and name != "name") or (section, name) == ("optimizer", "args"):
        return f"{section}.name"
    return None


class _Mismatch(Exception):
    """A list has met a mapping."""

    def __init__(self, dotted: str) -> None:
        self.dotted = dotted


def _merged(old: Any, new: Any, dotted: str) -> Any:
    if {type(old), type(new)} == {dict, list}:
        raise _Mismatch(dotted)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    prefix = f"{dotted}." if dotted else ""
    return old | {name: _merged(old.get(name), value, f"{prefix}{name}") for name, value in new.items()}


def _set(layer: Layer, dotted: str, value: Any) -> None:
    *path, last = dotted.split(".")
    parent: Any = layer
    for depth, name in enumerate(path, start=1):
        slot, child = _look_up(parent, name, dotted)
        if not isinstance(child, dict | list):
            parent[slot] = _long_form(".".join(path[:depth]), child)
        parent = parent[slot]
    slot, old = _look_up(parent, last, dotted)
    try:
        parent[slot] = _merged(old, value, dotted)
    except _Mismatch as error:
        raise UserError(
            f"Cannot set `{error.dotted}`: a list and a mapping cannot be merged. "
            "Write a list as [a, b], and keys as {a: 1}."
        ) from None
    if value is ABSENT:
        del parent[slot]


def _long_form(dotted: str, short: Any) -> Layer | list[Any]:
    """What a key holds once an override reaches into it. A source or a prompt may be written as its text alone."""
    for items, name in _SHORT_FORMS.items():
        if isinstance(short, str | Path) and dotted == items:
            return [short]
        if isinstance(short, str | Path) and dotted.rpartition(".")[0] == items:
            return {name: short}
    return {}


def _look_up(parent: Layer | list[Any], name: str, dotted: str) -> tuple[str | int, Any]:
    """The key or index that `name` stands for, and the value there."""
    if isinstance(parent, dict):
        slot = next((key for key in parent if str(key) == name), name)  # keyframes go by numbers
        return slot, parent.get(slot)
    try:
        return int(name), parent[int(name)]
    except ValueError:
        raise UserError(f"Cannot set `{dotted}`: `{name}` is not the number of an item. Set the whole list.") from None
    except IndexError:
        raise UserError(f"Cannot set `{dotted}`: list index out of range. Set the whole list.") from None


def _with_dots(key: str) -> str:
    """`sources[0].path` is `sources.0.path`."""
    return re.sub(r"\[(.*?)\]", r".\1", key)


def _split(text: str) -> tuple[str, Any]:
    dotted, equals, value = text.partition("=")
    if not equals or not dotted:
        raise UserError(f"`{text}` is not an override. Write key=value, such as train.steps=100.")
    # Only lists, mappings, quoted text and null are YAML, so that a caption may hold `:` or `#`.
    is_yaml = value.startswith(("[", "{", "'", '"')) or value in ("null", "~")
    return dotted, parse_yaml(value, f"The value of `{dotted}`") if is_yaml else value


def _find(reference: str | Path, beside: Path, chain: tuple[Path, ...]) -> Path:
    try:
        check_path(beside / reference)
    except ValueError as error:
        raise UserError(f"The recipe cannot be found: {error}.") from None
    bundled = bundled_recipes()
    path = beside / Path(reference).expanduser()
    name = str(reference).removesuffix(".yaml")
    if not path.is_file() and name in bundled:
        path = bundled[name]
    if not path.is_file():
        nearest = difflib.get_close_matches(name, bundled, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else "`finetune recipes` lists the bundled ones."
        raise UserError(f"The recipe {path} is neither a file nor a bundled name. {hint}")
    if path.resolve() in chain:
        raise UserError(f"{path} extends itself. Remove one `extends`.")
    return path


def _written_by_a_run(path: Path) -> bool:
    """Such a recipe spells out every default of every source, and so may be of any size."""
    with path.open("rb") as file:
        return file.read(9) == b"version: "


def _spelt_out(layer: Mapping[str, Any]) -> Layer:
    """A copy that may be changed, in which `method: NAME` is `method: {name: NAME}`."""
    copy: Layer = _copied(layer)
    if isinstance(copy.get("method"), str):
        copy["method"] = {"name": copy["method"]}
    return copy


def _copied(value: Any) -> Any:
    """Made of plain dicts and lists, none of them shared, as those of a YAML alias are."""
    if isinstance(value, Mapping):
        return {name: _copied(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    return value


def _drop_other_forms(base: Layer, top: Layer) -> None:
    """Where `top` says a thing in one of its `FORMS`, `base` loses the keys of the others."""
    for section, forms in FORMS:
        old, new = base.get(section), top.get(section)
        if isinstance(old, dict) and isinstance(new, dict):
            unused = [form for form in forms if all(new.get(name) is None for name in form)]
            if len(unused) < len(forms):
                dropped = {name for form in unused for name in form}
                base[section] = {name: value for name, value in old.items() if name not in dropped}


def _drop_keys_of_renamed(base: Layer, names: Mapping[str, Any]) -> None:
    """A section to which `names` gives another name loses the keys that belong to its old one."""
    for section, name in names.items():
        old = base.get(section)
        if isinstance(old, dict) and name is not None and old.get("name", name) != name:
            base[section] = {key: value for key, value in old.items() if owner_of(f"{section}.{key}") is None}
