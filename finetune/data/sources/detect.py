"""From an entry of `data.sources` to its records."""

import difflib
import os
from typing import Any, NamedTuple

from finetune.config.data import SourceSettings
from finetune.config.recipe import Recipe
from finetune.data.sources.arrow import read_dataset
from finetune.data.sources.context import Context
from finetune.data.sources.disk import Disk
from finetune.data.sources.folders import FolderReader
from finetune.data.sources.hub import fetch, is_hub_id
from finetune.data.sources.record import Record
from finetune.errors import UserError


class Listed(NamedTuple):
    records: list[Record]
    notices: dict[str, list[str]]  # something to know, and the files that it is true of


def read_source(source: SourceSettings, recipe: Recipe, dataset: Any = None) -> Listed:
    """The records of a source, or of `dataset` in its place."""
    place = _locate(source) if dataset is None else dataset
    if isinstance(place, str) and dataset is None:
        context = Context(source, recipe, place)
        records = FolderReader(context).read(place)
        if source.subset or (source.split and not context.has_splits):
            name = "subset" if source.subset else "split"
            raise UserError(f"`data.sources`: {source.path} has no {name} `{getattr(source, name)}`. Remove `{name}`.")
    else:
        context = Context(source.model_copy(update={"path": "."}), recipe, os.getcwd())
        records = read_dataset(place, source.path, os.getcwd(), context)
    uncaptioned = not any(record.captions for record in records) and recipe.data.default_caption is None
    for path, error in context.passed_over.items():
        if uncaptioned or not records:
            raise error
        context.notice("passed over as no manifest; name it in `data.sources` to see why", path)
    if not records:
        raise UserError(
            f"`data.sources`: {source.path} holds no clips or stills. Name a folder of files such as a.mp4 with a.txt, "
            "or a manifest."
        )
    return Listed(records, context.notices)


def _locate(source: SourceSettings) -> Any:
    """An absolute path, or a dataset from the Hub."""
    disk = Disk()
    path = os.path.abspath(os.path.expanduser(source.path.replace("\\", "/")))
    for spelling in (os.path.abspath(source.path), path):
        if os.path.exists(spelling):
            return spelling
    if is_hub_id(source.path):
        return fetch(source)
    beside = disk.listing(os.path.dirname(path))
    near = difflib.get_close_matches(os.path.basename(path), (beside.folders + beside.files)[:10_000], n=1)
    hint = f"Did you mean {near[0]}?" if near else f"Relative paths start at {os.getcwd()}."
    raise UserError(f"`data.sources`: {source.path} does not exist. {hint}")
