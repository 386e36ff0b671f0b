"""A recipe as layers of plain mappings: what it extends, the file itself, and overrides on top."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from finetune.config.bundled import bundled_recipes
from finetune.config.data import BUCKET_FORMS
from finetune.config.section import check_path
from finetune.config.text import read_text
from finetune.config.training import BATCH_FORMS
from finetune.config.yaml_text import parse_yaml
from finetune.errors import UserError

Layer = dict[str, Any]
Overrides = Mapping[str, Any] | Iterable[str]

MAX_BYTES = 1 << 20
FORMS = {"data": BUCKET_FORMS, "train": BATCH_FORMS}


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
    own = dict(layer)
    parent = own.pop("extends", None)
    if parent is None:
        return own, Origin()
    if not isinstance(parent, str | Path):
        raise UserError(f"`extends` takes one bundled name or one path, not {parent!r}.")
    base, origin = read_layers(parent, beside, chain)
    return merge(base, own), origin.without(dict(leaves(own)))


def merge(base: Layer, top: Layer) -> Layer:
    """`top` over `base`. Mappings merge; lists and other values replace."""
    base = _without_other_forms(base, top)
    try:
        return _from_config(OmegaConf.merge(_to_config(base), _to_config(top)))
    except (OmegaConfBaseException, TypeError) as error:
        where = getattr(error, "full_key", None)
        raise UserError(
            f"{f'`{where}`' if where else 'A key'} is a list in one recipe and a mapping in another. "
            "Write list items with a leading `- `, and keys without one."
        ) from None


def override(layer: Layer, origin: Origin, overrides: Overrides) -> tuple[Layer, Origin]:
    """Apply `{"train.steps": 10}` or `["train.steps=10"]`. A number in a key picks an item of a list."""
    pairs = list(overrides.items()) if isinstance(overrides, Mapping) else [_split(text) for text in overrides]
    for dotted, value in pairs:
        if dotted == "extends":
            raise UserError("`extends` cannot be overridden. Name that recipe with --recipe instead.")
        section, _, rest = dotted.partition(".")
        layer = _without_other_forms(layer, {section: {rest.partition(".")[0]: value} if rest else value})
        config = _to_config(layer)
        try:
            OmegaConf.update(config, dotted, _shield(value))
        except (OmegaConfBaseException, IndexError, TypeError, ValueError) as error:
            raise UserError(f"Cannot set `{dotted}`: {str(error).splitlines()[0]}. Set the whole list.") from None
        layer = _from_config(config)
    return layer, origin.without(dict(leaves(dict(pairs))))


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


def _without_other_forms(base: Layer, top: Layer) -> Layer:
    base = dict(base)
    for section, forms in FORMS.items():
        old, new = base.get(section), top.get(section)
        if isinstance(old, dict) and isinstance(new, dict):
            unused = [form for form in forms if all(new.get(name) is None for name in form)]
            if len(unused) < len(forms):
                base[section] = {name: value for name, value in old.items() if not any(name in f for f in unused)}
    return base


class _Opaque:
    """Hides a value from OmegaConf, which would parse `${...}` and `???` in a prompt."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _shield(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _shield(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shield(item) for item in value]
    return None if value is None else _Opaque(value)


def _unshield(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unshield(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_unshield(item) for item in value]
    return None if value is None else value.value


def _to_config(layer: Layer) -> Any:
    return OmegaConf.create(_shield(layer), flags={"allow_objects": True})


def _from_config(config: Any) -> Layer:
    return _unshield(OmegaConf.to_container(config))
