"""Remembering the records of a shard or of a table with embedded media, since finding them means reading all of it."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from finetune.core.files import write_text
from finetune.data.file_index import key_of, stamp_of
from finetune.data.media.facts import Crop, Location
from finetune.data.sources.record import Extra, FrameRange, Record
from finetune.data.sources.source import Source

_VERSION = 4


def cached_records(files: Sequence[str], source: Source, read: Callable[[], list[Record]]) -> list[Record]:
    """What `read` returns, with the notices that it gives: from the last time if none of `files` has changed since."""
    settings = source.settings.model_dump(include={"path", "columns", "split", "subset"})
    name = key_of(files, settings, source.encoding, source.data.extras, source.attachments)
    page = source.cache_dir / "index" / "listings" / f"{name}.json"
    stamps = [stamp_of(file) if os.path.exists(file) else "" for file in files]
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(page.read_bytes())
        records = [_restored(Record(*fields)) for fields in stored["records"]]
        if stored["version"] == _VERSION and stored["stamps"] == stamps + _stamps(records, source):
            source.add_notices(stored["notices"])
            return records
    with source.holding_notices() as notices:
        records = read()
    source.add_notices(notices)
    # Only whole records that depend on no other file are safe to keep.
    inside = (*files, source.blobs.folder)
    is_whole = all(record.location and record.captions for record in records) and not source.data.extras
    if is_whole and all(place.file.startswith(inside) for record in records for place in record.locations):
        stamps += _stamps(records, source)
        with suppress(OSError):  # a folder that cannot be written is reported by the first write that matters
            write_text(
                page, json.dumps({"version": _VERSION, "stamps": stamps, "records": records, "notices": notices})
            )
    return records


def _stamps(records: list[Record], source: Source) -> list[str]:
    """Of the unpacked copies, which may have been deleted or damaged."""
    files = (place.file for record in records for place in record.locations)
    return [stamp_of(file) for file in files if file.startswith(source.blobs.folder)]


def _restored(stored: Any) -> Record:
    """A record whose tuples JSON has made into lists."""
    return stored._replace(
        location=Location(*stored.location),
        captions=tuple(stored.captions),
        attachments=tuple((name, Location(*place)) for name, place in stored.attachments),
        extras=tuple(Extra(name, tuple(shape), value) for name, shape, value in stored.extras),
        frames=stored.frames and FrameRange(*stored.frames),
        crop=stored.crop and Crop(*stored.crop),
    )
