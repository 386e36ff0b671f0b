"""Datasets on the Hugging Face Hub."""

import os
import re
from contextlib import suppress
from typing import Any

from finetune.config.data import SourceSettings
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
    import huggingface_hub

    files = None
    try:
        with suppress(OSError):  # offline, whatever was downloaded before is still of use
            files = huggingface_hub.list_repo_files(source.path, repo_type="dataset")
        suffixes = {split_suffix(name)[1] for name in files or ()}
        if ".parquet" in suffixes and not suffixes & MEDIA_SUFFIXES:
            return _load(source)
        try:
            return huggingface_hub.snapshot_download(source.path, repo_type="dataset", local_files_only=files is None)
        except OSError:
            if files is not None:
                raise
            return _load(source)
    except Exception as error:  # these libraries, and the HTTP client under them, share no base class
        raise UserError(
            f"`data.sources`: {source.path} does not exist here, and could not be fetched from the Hub "
            f"({str(error).strip().partition(os.linesep)[0]}). Check the path; for a private dataset, `hf auth login`."
        ) from None


def _load(source: SourceSettings) -> Any:
    import datasets

    return datasets.load_dataset(source.path, source.subset, split=source.split)
