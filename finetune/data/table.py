"""The sample table: all that a scan found, in one Arrow file that every rank maps into its memory.

A row is a sample. What start-up needs of all samples is in columns of numbers, and a `Sample` is made only on demand.
"""

import io
import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, overload

import numpy as np
import xxhash

from finetune.core.files import atomic_file
from finetune.data.cutting import Item
from finetune.data.plain_json import from_json, to_json
from finetune.data.sample import PROMPT, Bucket, Sample, Skipped, SourceOptions

if TYPE_CHECKING:
    import pyarrow

log = logging.getLogger(__name__)

H = TypeVar("H", bound=Hashable)
Stored = Path | bytes  # a table's file, or its content where the cache cannot be written

TABLE_VERSION = 1
_SMALL = 1 << 22  # bytes. A smaller table is read, since Windows cannot delete a folder that holds a mapped file.
_ROWS_AT_ONCE = 1 << 14


class _Facts(NamedTuple):
    """What is true of the whole table."""

    version: int
    buckets: tuple[Bucket, ...]
    options: tuple[SourceOptions, ...]
    files: int  # usable records
    skipped: int
    notices: tuple[str, ...]  # from reading the sources
    frame_notices: tuple[str, ...]


def table_bytes(
    items: Sequence[Item], skipped: Sequence[Skipped] = (), notices: Iterable[str] = (), frames: Iterable[str] = ()
) -> bytes:
    """The content of the table's file, with the rows in the order of `items`. `frames` are notices about frames."""
    import pyarrow as pa

    samples = [sample for item in items for sample in item.samples]
    buckets, bucket_numbers = _numbered(sample.bucket for sample in samples)
    options, option_numbers = _numbered(sample.options for sample in samples)
    first_rows: dict[str, int] = {}
    numbers = {
        "bucket": bucket_numbers,
        "options": option_numbers,
        "repeats": [item.repeats for item in items for _ in item.samples],
        "file": [first_rows.setdefault(sample.media.digest, row) for row, sample in enumerate(samples)],
        "order": sorted(range(len(samples)), key=lambda row: samples[row].sort_key),
    }
    heads = ("" if at else to_json(replace(item, samples=())) for item in items for at in range(len(item.samples)))
    columns = {name: _fixed_width(np.array(values, np.int32)) for name, values in numbers.items()} | {
        "digest": _fixed_width(np.array([sample.media.digest for sample in samples], "S")),
        "fingerprint": _fixed_width(np.array([sample.fingerprint for sample in samples], "S")),
        "sample": _texts(map(to_json, samples)),
        "item": _texts(heads),  # the rest of a record's item, in its first row
    }
    facts = _Facts(TABLE_VERSION, buckets, options, len(items), len(skipped), tuple(notices), tuple(frames))
    batch = pa.RecordBatch.from_arrays(
        list(columns.values()), list(columns), metadata={"facts": to_json(facts), "skipped": to_json(skipped)}
    )
    with pa.ipc.new_file(content := io.BytesIO(), batch.schema) as writer:
        writer.write_batch(batch)
    return content.getvalue()


def store_table(content: bytes, cache_dir: Path) -> Stored:
    """A table is named by its content and never replaced, since another run may have it mapped."""
    file = table_file(cache_dir, xxhash.xxh3_128_hexdigest(content))
    try:
        if not is_whole(file):
            with atomic_file(file) as partial:
                partial.write_bytes(content)
    except OSError as error:
        log.warning(
            "The cache %s cannot be written (%s), so each process keeps its own list of the samples, and every start "
            "scans the sources again.",
            *(cache_dir, error.strerror),
        )
        return content
    return file


def table_file(cache_dir: Path, name: str) -> Path:
    return cache_dir.absolute() / "index" / "tables" / f"{name}.arrow"


def is_whole(file: Path) -> bool:
    digest = xxhash.xxh3_128()
    try:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    except OSError:
        return False
    return digest.hexdigest() == file.stem


class Table:
    """Any thread may read it."""

    def __init__(self, stored: Stored) -> None:
        import pyarrow as pa

        self.file = stored if isinstance(stored, Path) else None
        self.name = stored.stem if isinstance(stored, Path) else xxhash.xxh3_128_hexdigest(stored)
        self._batch = pa.ipc.open_file(pa.py_buffer(_content(stored))).get_batch(0)
        self._texts = self._batch.column("sample")
        self._kept: list[Sample] | None = None
        self.facts = from_json(_Facts, self._batch.schema.metadata[b"facts"])
        self.bucket = self._column("bucket")  # a place in `facts.buckets`
        self.options = self._column("options")  # a place in `facts.options`
        self.repeats = self._column("repeats")
        self.first_row = self._column("file")  # of those whose media has this content
        self.order = self._column("order")  # all rows, sorted by what they hold
        self.digest = self._column("digest")
        self.fingerprint = self._column("fingerprint")

    def __len__(self) -> int:
        return self._batch.num_rows

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self.name == other.name

    def sample(self, row: int) -> Sample:
        return self._kept[row] if self._kept else from_json(Sample, self._texts[row].as_py())

    def keep_samples(self) -> None:
        """Make every sample now and keep it, for a caller that goes through them many times."""
        self._kept = [self.sample(row) for row in range(len(self))]

    def items(self) -> list[Item]:
        heads = self._batch.column("item").to_pylist()
        starts = [row for row, head in enumerate(heads) if head]
        return [
            replace(from_json(Item, heads[start]), samples=tuple(map(self.sample, range(start, stop))))
            for start, stop in zip(starts, [*starts[1:], len(self)], strict=False)
        ]

    def skipped(self) -> list[Skipped]:
        return list(from_json(tuple[Skipped, ...], self._batch.schema.metadata[b"skipped"]))

    def _column(self, name: str) -> np.ndarray:
        """A view of the file, not a copy."""
        column = self._batch.column(name)
        dtype = "int32" if column.type == "int32" else f"S{column.type.byte_width}"
        return np.frombuffer(column.buffers()[1], dtype, len(column))


class Samples(Sequence[Sample]):
    """Some rows of a table. Going through a million takes many seconds, so start-up asks only for their counts."""

    def __init__(self, table: Table, rows: np.ndarray) -> None:
        self.table, self.rows = table, rows.astype(np.int32, copy=False)

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> Self:
        if isinstance(samples, cls):
            return samples
        table = Table(table_bytes([Item((sample,), 1, 0.0) for sample in samples]))
        return cls(table, np.arange(len(table)))

    @cached_property
    def buckets(self) -> Counter[Bucket]:
        """How many of the samples each bucket holds."""
        return _counted(self.table.facts.buckets, self.table.bucket[self.rows])

    @cached_property
    def options(self) -> Counter[SourceOptions]:
        return _counted(self.table.facts.options, self.table.options[self.rows])

    @cached_property
    def prompts(self) -> "Samples":
        """Those that are a caption alone."""
        return Samples(self.table, self.rows[np.char.startswith(self.table.digest, PROMPT.encode())[self.rows]])

    @cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for rows in in_blocks(self.in_content_order().rows):
            digest.update(self.table.fingerprint[rows].tobytes())
        return digest.hexdigest()

    def in_content_order(self) -> "Samples":
        """Sorted by what they hold, so that renaming files or listing them another way leaves a run as it was."""
        order = self.table.order
        return Samples(self.table, order.repeat(np.bincount(self.rows, minlength=len(order))[order]))

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...

    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return list(Samples(self.table, self.rows[index]))
        return self.table.sample(int(self.rows[index]))

    def __iter__(self) -> Iterator[Sample]:
        return (self.table.sample(row) for rows in in_blocks(self.rows) for row in rows.tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Samples | list) and list(self) == list(other)


def in_blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    """So that what is looked up for them takes little memory at any time."""
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))


def _content(stored: Stored) -> Any:
    if isinstance(stored, bytes):
        return stored
    return stored.read_bytes() if stored.stat().st_size < _SMALL else np.memmap(stored, mode="r")


def _numbered(values: Iterable[H]) -> tuple[tuple[H, ...], list[int]]:
    """The distinct values, and the place of each value among them."""
    places: dict[H, int] = {}
    numbers = [places.setdefault(value, len(places)) for value in values]
    return tuple(places), numbers


def _counted(values: Sequence[H], numbers: np.ndarray) -> Counter[H]:
    return Counter({values[place]: count for place, count in enumerate(np.bincount(numbers).tolist()) if count})


# Columns are made from buffers, since `pyarrow.array` imports pandas.


def _fixed_width(values: np.ndarray) -> "pyarrow.Array":
    import pyarrow as pa

    kind = pa.int32() if values.dtype == np.int32 else pa.binary(values.itemsize)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def _texts(texts: Iterable[str]) -> "pyarrow.Array":
    import pyarrow as pa

    content, ends = bytearray(), [0]
    for text in texts:
        content += text.encode()
        ends.append(len(content))
    buffers = [None, pa.py_buffer(np.array(ends, np.int64)), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_string(), len(ends) - 1, buffers)
