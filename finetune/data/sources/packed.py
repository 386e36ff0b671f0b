"""Remembering what a shard or a table with embedded media lists, since listing it means reading all of it."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from finetune.core.files import write_text
from finetune.data.file_index import key_of, stamp_of
from finetune.data.media.facts import Location
from finetune.data.sources.context import Context
from finetune.data.sources.record import Extra, Record

LISTING_VERSION = 2


def remembered(files: Sequence[str], context: Context, read: Callable[[], list[Record]]) -> list[Record]:
    """What `read` returns, from the last time if none of `files` has changed since."""
    source = context.source.model_dump(include={"path", "columns", "split", "subset"})
    name = key_of(files, source, context.encoding, context.data.extras, context.attachments)
    page = context.cache_dir / "index" / "listings" / f"{name}.json"
    stamps = [stamp_of(file) if os.path.exists(file) else "" for file in files]
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(page.read_bytes())
        records = [_record(*fields) for fields in stored["records"]]
        if stored["version"] == LISTING_VERSION and stored["stamps"] == stamps + _stamps(records, context):
            return records
    notices = sum(map(len, context.notices.values()))
    records = read()
    # Only a listing that depends on no other file, and had nothing to report, is safe to keep.
    inside = (*files, context.store.folder)
    is_whole = all(record.location and record.captions for record in records) and not context.data.extras
    is_inside = all(place.file.startswith(inside) for r in records for place in r.locations)
    if is_whole and is_inside and notices == sum(map(len, context.notices.values())):
        stamps += _stamps(records, context)
        with suppress(OSError):  # a folder that cannot be written is reported by the first write that matters
            write_text(page, json.dumps({"version": LISTING_VERSION, "stamps": stamps, "records": records}))
    return records


def _stamps(records: list[Record], context: Context) -> list[str]:
    """Of the unpacked copies, which may have been deleted or damaged."""
    files = (place.file for record in records for place in record.locations)
    return [stamp_of(file) for file in files if file.startswith(context.store.folder)]


def _record(
    path: str, location: Any, captions: Any, start: Any, end: Any, attachments: Any, extras: Any, problem: Any
) -> Record:
    restored = tuple(Extra(name, tuple(shape), value) for name, shape, value in extras)
    attached = tuple((name, Location(*place)) for name, place in attachments)
    return Record(path, Location(*location), tuple(captions), start, end, attached, restored, problem)
