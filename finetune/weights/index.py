"""The file that lists a pipeline's components: `model_index.json`, or a modular pipeline's own."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from finetune.errors import UserError

INDEX = "model_index.json"
MODULAR_INDEX = "modular_model_index.json"
INDEXES = (INDEX, MODULAR_INDEX)
FETCH_AGAIN = "Download it again; in a git clone, run `git lfs pull`."


@dataclass(frozen=True)
class Origin:
    """Where a modular index says that a component lies."""

    repository: str | None = None  # a Hub id or a folder
    subfolder: str = ""
    variant: str | None = None
    revision: str | None = None


def is_pipeline(folder: Path) -> bool:
    return any((folder / name).is_file() for name in INDEXES)


def is_modular(index: Mapping[str, Any]) -> bool:
    return str(index.get("_class_name")).endswith("ModularPipeline")


def read_index(folder: Path) -> tuple[dict[str, Any], dict[str, Origin]]:
    """The index with each component as [library, class], and the origins that a modular one gives them."""
    import diffusers

    found = [read_json(folder / name) for name in INDEXES if (folder / name).is_file()]
    # A pipeline may come in both kinds. Beside a modular index, the other may also be for its makers' own code.
    is_stock = found[0].get("_class_name") in dir(diffusers) and not is_modular(found[0])
    index, origins = found[0 if is_stock else -1], {}
    for name, entry in index.items():
        if isinstance(entry, list) and len(entry) == 3 and isinstance(spec := entry[2], dict):
            index[name] = spec.get("type_hint") or entry[:2]  # the first two are null if it was saved unloaded
            repository = spec.get("pretrained_model_name_or_path") or spec.get("repo")
            place = repository, spec.get("subfolder") or "", spec.get("variant"), spec.get("revision")
            if not all(isinstance(value, str | None) for value in place):
                raise UserError(f"`model.path`: the index in {folder} gives the {name} no valid place. Correct it.")
            origins[name] = Origin(*place)
            subfolder = PurePosixPath(origins[name].subfolder.replace("\\", "/"))
            if subfolder.is_absolute() or ".." in subfolder.parts:
                raise UserError(
                    f"`model.path`: the index in {folder} puts the {name} in {subfolder}, outside the pipeline. "
                    "Correct its `subfolder`."
                )
    return index, origins


def as_modular(
    index: Mapping[str, Any], repository: str | None = None, variants: Mapping[str, str | None] | None = None
) -> dict[str, Any]:
    """The modular index of a pipeline that holds each component in the folder of its name.

    diffusers takes what a local folder holds, whatever the index says. So with no `repository` the pipeline can be
    moved, and a component that it has lost is never fetched from another model.
    """
    stored = dict(index)
    for name, entry in index.items():
        if isinstance(entry, list) and len(entry) == 2:
            place = {"pretrained_model_name_or_path": repository, "subfolder": name, "revision": None}
            place["variant"] = (variants or {}).get(name)
            stored[name] = [*entry, {"type_hint": entry, **place}]
            if not all(entry):
                del stored[name]
    return stored


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"`model.path`: cannot read {path} ({error}). {FETCH_AGAIN}") from None
    if not isinstance(values, dict):
        raise UserError(f"`model.path`: {path} is not a JSON object. Download it again.")
    return values
