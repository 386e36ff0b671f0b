"""Parquet files and `datasets`. Media is taken as stored, so no feature is decoded and torchcodec is not needed."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from finetune.data.sources.record import Record
from finetune.data.sources.rows import Row, RowReader, wanted_columns
from finetune.data.sources.source import Source
from finetune.errors import UserError

_ROWS_AT_ONCE = 16  # each may hold a whole clip


def read_parquet(path: str, source: Source) -> list[Record]:
    import pyarrow
    from pyarrow import parquet

    try:
        with open(path, "rb") as file:
            table = parquet.ParquetFile(file, buffer_size=1 << 20)
            first_rows = list(_rows(islice(table.iter_batches(_ROWS_AT_ONCE), 1)))
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=wanted_columns(table.schema_arrow.names, source))
            return RowReader(source.shown(path), os.path.dirname(path), source).read(
                _numbered(_rows(batches)), first_rows
            )
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{source.shown(path)} cannot be read as parquet: {error}. Copy or export it again.") from None


def read_saved(folder: str, source: Source) -> list[Record]:
    """A folder written by `save_to_disk`."""
    import datasets

    try:
        dataset = datasets.load_from_disk(folder)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{source.shown(folder)} cannot be loaded as a dataset: {error}. Save it again.") from None
    return read_dataset(dataset, source.shown(folder), folder, source)


def read_dataset(dataset: Any, origin: str, base: str, source: Source) -> list[Record]:
    """A `Dataset`, a dict of splits, or any iterable of dicts."""
    if isinstance(dataset, Mapping):
        dataset = dataset[choose_split(list(dataset), origin, source)]
    if isinstance(dataset, str | bytes) or not isinstance(dataset, Iterable):
        raise UserError(f"`dataset` is a {type(dataset).__name__}. Pass a datasets.Dataset or a list of dicts.")
    first_rows: list[dict[str, Any]] = []
    if hasattr(dataset, "with_format"):
        if names := getattr(dataset, "column_names", None):
            first_rows += _rows(islice(dataset.with_format("arrow").iter(_ROWS_AT_ONCE), 1))
        table: Any = dataset.select_columns(wanted_columns(names, source)) if names else dataset  # type: ignore[attr-defined]
        dataset = _rows(table.with_format("arrow").iter(_ROWS_AT_ONCE))
    return RowReader(origin, base, source).read(_numbered(dataset), first_rows)


def choose_split(splits: list[str], origin: str, source: Source) -> str:
    split = source.settings.split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise UserError(f"{origin} has no split `{split}`. Set the source's `split` to one of: {', '.join(splits)}.")
    return split


def _rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    return (row for batch in batches for row in batch.to_pylist())


def _numbered(rows: Iterable[Any]) -> Iterator[Row]:
    return (Row(f"row {number}", cells) for number, cells in enumerate(rows))
