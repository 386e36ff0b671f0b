"""From an entry of `data.sources`, on disk or on the Hugging Face Hub, to its records."""

import difflib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from finetune.config.data import DataSettings, SourceSettings
from finetune.core.hub_errors import explaining_hub
from finetune.data.sources.arrow import read_dataset
from finetune.data.sources.disk import MEDIA_SUFFIXES, Listing, split_suffix
from finetune.data.sources.folders import FolderReader
from finetune.data.sources.record import Record
from finetune.data.sources.source import Source
from finetune.errors import UserError, counted


class Contents(NamedTuple):
    records: list[Record]
    notices: dict[str, list[str]]  # something to know, and the files that it is true of
    folders: dict[str, str]  # the stamp of each folder that was looked at


def read_source(
    settings: SourceSettings, data: DataSettings, dataset: Any, cache_dir: Path, output_dir: Path, prompts: bool = False
) -> Contents:
    """The records of a source, or of `dataset` in its place unless that is None. The run's two folders hold no data.

    With `prompts`, a file or a dataset may list captions alone. In a folder, those are taken to be the clips' captions.
    """
    place = _locate(settings) if dataset is None else dataset
    if isinstance(place, str) and dataset is None:
        source = Source(settings, data, place, cache_dir, output_dir)
        source.takes_prompts = prompts and os.path.isfile(place)
        records = FolderReader(source).read(place)
        if settings.subset or (settings.split and not source.has_splits):
            name = "subset" if settings.subset else "split"
            raise UserError(
                f"`data.sources`: {settings.path} has no {name} `{getattr(settings, name)}`. Remove `{name}`."
            )
    else:
        source = Source(settings.model_copy(update={"path": "."}), data, os.getcwd(), cache_dir, output_dir)
        source.takes_prompts = prompts
        records = read_dataset(place, settings.path, os.getcwd(), source)
    uncaptioned = not any(record.captions for record in records) and data.default_caption_of(settings) is None
    for path, error in source.passed_over.items():
        if uncaptioned or not records:
            raise error
        source.notice("passed over as no manifest; name it in `data.sources` to see why", path)
    if not records:
        raise UserError(
            f"`data.sources`: {settings.path} holds no clips or stills. Name a folder of files such as a.mp4 with "
            "a.txt, or a manifest."
        )
    return Contents(_kept(records, source, settings.path), source.notices, source.disk.seen)


def _kept(records: list[Record], source: Source, name: str) -> list[Record]:
    """Without the rows that the user has left out. They are not skipped files, of which there may be too many."""
    if not (left_out := [record.path for record in records if record.left_out]):
        return records
    remedy = 'empty the cell to train a row, or ignore the column with the source\'s `columns: {skip: ""}`'
    if len(left_out) == len(records):
        raise UserError(f"`data.sources`: the `skip` column leaves out every row of {name}; {remedy}.")
    source.notices[f"{counted(len(left_out), 'row')} left out by the `skip` column; {remedy}"] = left_out
    return [record for record in records if not record.left_out]


def _locate(settings: SourceSettings) -> Any:
    """An absolute path, or a dataset from the Hub."""
    path = os.path.abspath(os.path.expanduser(settings.path.replace("\\", "/")))
    for spelling in (os.path.abspath(settings.path), path):
        if os.path.exists(spelling):
            return spelling
    if _is_hub_id(settings.path):
        return _fetch(settings)
    beside = Listing(os.path.dirname(path))
    near = difflib.get_close_matches(os.path.basename(path), (beside.folders + beside.files)[:10_000], n=1)
    hint = f"Did you mean {near[0]}?" if near else f"Relative paths start at {os.getcwd()}."
    raise UserError(f"`data.sources`: {settings.path} does not exist. {hint}")


def _is_hub_id(path: str) -> bool:
    """`owner/name`, unless `owner` is a folder here: then it is a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII)) and not os.path.isdir(path.partition("/")[0])


def _fetch(settings: SourceSettings) -> Any:
    """A `Dataset` for a repository of parquet tables; otherwise the folder of its files.

    Repositories of plain files never go through `datasets`, whose folder loaders take a clip named `steam train.mp4`
    for a split, pass over WebM and ignore sidecars.
    """
    from huggingface_hub import list_repo_files, snapshot_download

    files, folder = None, None
    with suppress(Exception):  # however the Hub is out of reach, what was downloaded before is still of use
        files = list_repo_files(settings.path, repo_type="dataset")
    try:
        if files is None:
            with suppress(OSError):
                folder = snapshot_download(settings.path, repo_type="dataset", local_files_only=True)
            files = [name for _, _, names in os.walk(folder) for name in names] if folder else None
        suffixes = {split_suffix(name)[1] for name in files or ()}
        if files is None or (".parquet" in suffixes and (settings.subset or not suffixes & MEDIA_SUFFIXES)):
            return _load(settings)
        with explaining_hub("data.sources", settings.path, dataset=True):
            return folder or snapshot_download(settings.path, repo_type="dataset")
    except UserError:
        raise
    except Exception as error:  # these libraries, and the HTTP client under them, share no base class
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise UserError(
            f"`data.sources`: {settings.path} does not exist here, and could not be fetched from the Hub ({cause}). "
            "Check the path; for a private dataset, run `hf auth login`."
        ) from None


def _load(settings: SourceSettings) -> Any:
    import datasets

    return datasets.load_dataset(settings.path, settings.subset, split=settings.split)
