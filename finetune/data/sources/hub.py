"""Datasets on the Hugging Face Hub."""

import os
import re
from contextlib import suppress
from typing import Any

from finetune.config.data import SourceSettings
from finetune.core.hub_errors import explaining_hub
from finetune.data.sources.disk import MEDIA_SUFFIXES, split_suffix
from finetune.errors import UserError


def is_hub_id(path: str) -> bool:
    """`owner/name`, unless `owner` is a folder here: then it is a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII)) and not os.path.isdir(path.partition("/")[0])


def fetch(source: SourceSettings) -> Any:
    """A `Dataset` for a repository of parquet tables; otherwise the folder of its files.

    Repositories of plain files never go through `datasets`, whose folder loaders take a clip named `steam train.mp4`
    for a split, pass over WebM and ignore sidecars.
    """
    from huggingface_hub import list_repo_files, snapshot_download

    files, folder = None, None
    with suppress(Exception):  # however the Hub is out of reach, what was downloaded before is still of use
        files = list_repo_files(source.path, repo_type="dataset")
    try:
        if files is None:
            with suppress(OSError):
                folder = snapshot_download(source.path, repo_type="dataset", local_files_only=True)
            files = [name for _, _, names in os.walk(folder) for name in names] if folder else None
        suffixes = {split_suffix(name)[1] for name in files or ()}
        if files is None or (".parquet" in suffixes and (source.subset or not suffixes & MEDIA_SUFFIXES)):
            return _load(source)
        with explaining_hub("data.sources", source.path, dataset=True):
            return folder or snapshot_download(source.path, repo_type="dataset")
    except UserError:
        raise
    except Exception as error:  # these libraries, and the HTTP client under them, share no base class
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise UserError(
            f"`data.sources`: {source.path} does not exist here, and could not be fetched from the Hub ({cause}). "
            "Check the path; for a private dataset, run `hf auth login`."
        ) from None


def _load(source: SourceSettings) -> Any:
    import datasets

    return datasets.load_dataset(source.path, source.subset, split=source.split)
