"""Bringing the table up to date with the files. A row that is there is the user's, and so is its absence."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from finetune.config.data import MASK, DataSettings, SourceSettings
from finetune.core.files import write_text
from finetune.data.probing import Finding
from finetune.data.selection import span_of
from finetune.data.sources.loading import read_source
from finetune.data.sources.record import Record, Unusable
from finetune.errors import UserError, writing_to
from finetune.footage.rows import Footage, new_entries
from finetune.footage.shots import find_shots
from finetune.footage.table import Table
from finetune.footage.workspace import Workspace, warn_about

_LISTED = "listed.json"  # the digest that each file had when it got its rows

Records = dict[str, list[Record]]  # by file; a manifest may list one several times


def list_files(paths: Sequence[Path], work: Workspace) -> Records:
    """As training would list them, with the captions that they have."""
    records: Records = {}
    for path in paths:
        settings, data = SourceSettings(path=str(path)), DataSettings(default_caption="")
        try:
            contents = read_source(settings, data, None, work.state, work.folder)
        except UserError as error:
            raise UserError(str(error).removeprefix("`data.sources`: ")) from None
        warn_about(_pairs(contents.notices))
        found: Records = {}
        for record in contents.records:
            if record.problem or record.location is None:
                work.unused[record.path] = str(record.problem)
            elif record.location.size is not None or work.state.absolute() in Path(record.location.file).parents:
                work.unused[record.path] = "it is packed in another file, so a row cannot name it; unpack it"
            else:
                found.setdefault(record.location.file, []).append(record)
        records |= found
    return records


def update_table(records: Records, work: Workspace) -> None:
    """Give the new files their rows, follow those that moved, and take over captions that were written since."""
    table = Table(work.folder)
    footage = _footage([*records, *(entry.clip.file for entry in table.entries)], work)
    warn_about(_pairs(table.notices))
    digests = {file: one.media.digest for file, one in footage.items()}

    table = Table(work.folder)  # with what the user has changed meanwhile
    earlier = _read_listed(work) if table.path.exists() else {}
    table.follow(_moves(table, earlier, digests))
    listed = {file: digests[file] for file in (entry.clip.file for entry in table.entries) if file in digests}
    changed = [file for file, digest in listed.items() if earlier.get(file, digest) != digest]
    warn_about((file, "changed since its rows were written; delete them to find its shots again") for file in changed)

    new = []
    for file in (file for file in records if file not in listed):
        for record in records[file]:
            try:
                _check_new(record, work.files[file], table, earlier)
                new.append(record)
            except Unusable as reason:
                work.unused[record.path] = str(reason)
    added = list(new_entries(new, footage, list(listed)))
    for record, entry in added:
        mask = dict(record.attachments).get(MASK)
        table.add(entry, mask.file if mask else None)
    for record in set(new).difference(record for record, _ in added):
        work.unused[record.path] = "no shot of it lies between its `start` and `end`"

    captions = {file: found[0].captions for file, found in records.items() if len(found) == 1 and _is_whole(found[0])}
    table.fill_captions({entry.clip: captions.get(entry.clip.file, ()) for entry in table.entries})
    table.save()
    _write_listed(listed | earlier | {entry.clip.file: digests[entry.clip.file] for _, entry in added}, table, work)


def _footage(files: Sequence[str], work: Workspace) -> dict[str, Footage]:
    work.probe(files)
    readable = {file: found for file, found in work.files.items() if not isinstance(found, str)}
    scanned = find_shots({found.media: None for found in readable.values()}, work.state, work.workers)
    footage = {}
    for file, found in readable.items():
        if isinstance(shots := scanned[found.media], str):
            work.files[file] = shots
        else:
            footage[file] = Footage(found.media, found.timeline, shots)
    return footage


def _check_new(record: Record, found: Finding | str, table: Table, earlier: Mapping[str, str]) -> None:
    """Raises Unusable, unless this record, whose file has no rows, is to get some."""
    if isinstance(found, str):
        raise Unusable(found)
    file = found.media.location.file
    if not table.can_name(file):
        raise Unusable("its name cannot be written in a table; rename it")
    if earlier.get(file) == found.media.digest:
        raise Unusable("its rows were deleted; add one to bring it back")
    span_of(record, found.media.probe, found.timeline)


def _moves(table: Table, earlier: Mapping[str, str], digests: Mapping[str, str]) -> dict[str, str]:
    """For each file of the table that is gone, the new file that has its content."""
    listed = {entry.clip.file for entry in table.entries}
    new = {digest: file for file, digest in digests.items() if file not in listed and table.can_name(file)}
    gone = (file for file in sorted(listed) if not os.path.exists(file))
    return {file: new.pop(earlier[file]) for file in gone if earlier.get(file) in new}


def _pairs(notices: Mapping[str, Sequence[str]]) -> list[tuple[str, str]]:
    return [(file, what) for what, files in notices.items() for file in files]


def _is_whole(record: Record) -> bool:
    return record.start is None and record.end is None and record.frames is None


def _read_listed(work: Workspace) -> dict[str, str]:
    with suppress(OSError, ValueError, KeyError):
        stored = json.loads((work.state / _LISTED).read_bytes())["files"]
        return {os.path.abspath(work.folder / file): digest for file, digest in stored.items()}
    return {}


def _write_listed(digests: Mapping[str, str], table: Table, work: Workspace) -> None:
    files = {table.file_cell(file): digest for file, digest in digests.items()}
    with writing_to(work.folder, "name another --output"):
        write_text(work.state / _LISTED, json.dumps({"version": 1, "files": files}))
