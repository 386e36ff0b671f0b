"""Rows with named columns, from any kind of table, as records."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from PIL import Image

from finetune.config.data import plain
from finetune.data.media.facts import Location
from finetune.data.sources.cells import (
    is_embedded,
    is_empty,
    is_skipped,
    read_captions,
    read_extra,
    read_seconds,
    read_selection,
)
from finetune.data.sources.disk import outer_starts
from finetune.data.sources.record import Record, Unusable, unreadable
from finetune.data.sources.sidecars import Sidecars
from finetune.data.sources.source import Source
from finetune.data.sources.unread import UnreadColumns
from finetune.errors import UserError

_URL = re.compile(r"[A-Za-z][\w+.-]+://")


class NotATable(UserError):
    """The file names no media, so it may be something else that lies in the folder."""


class NoMediaColumn(NotATable):
    """It does name media, but in a column whose name is not known."""


class Row(NamedTuple):
    place: str  # such as "line 7"
    cells: Any  # a mapping from column names, if the row is well formed
    problem: str | None = None


def wanted_columns(available: Iterable[str], source: Source) -> list[str]:
    """The columns worth reading from a wide table; all, if it has no media, for the message that says so."""
    roles, names = source.columns, list(available)
    has_media = any(plain(name) in roles["media"] for name in names)
    return [name for name in names if plain(name) in source.known_columns or not has_media]


class RowReader:
    """`origin` names the table in messages. Its paths start at the folder `base`.

    With `search`, a file that is not where its path says is looked for by name, anywhere under `base`.
    """

    def __init__(self, origin: str, base: str, source: Source, *, search: bool = False) -> None:
        self._origin, self._base, self._source, self._search = origin, base, source, search
        self._roles, self._sidecars = source.columns, Sidecars(source)
        self._unread = UnreadColumns(source)

    def read(self, rows: Iterable[Row], first_rows: Iterable[Mapping[str, Any]] = ()) -> list[Record]:
        """Where `rows` hold only the `wanted_columns`, `first_rows` are a few with all of them."""
        found: list[tuple[Record, str | None]] = []
        prompts: list[Record] = []
        columns = {}
        for cells in first_rows:
            self._unread.see(cells)
        for row in rows:
            if not isinstance(row.cells, Mapping):
                found.append((Record(f"{self._origin}, {row.place}", problem="it is not a row of named columns"), None))
                continue
            columns.update(dict.fromkeys(row.cells))
            if not all(map(is_empty, row.cells.values())):
                self._unread.see(row.cells)
                cells = {plain(name): value for name, value in row.cells.items()}
                record, start = self._record(row, cells)
                left_out = is_skipped(_first(cells, self._source.selectors["skip"]))
                found.append((record._replace(left_out=True) if left_out else record, start))
                if self._source.takes_prompts and record.location is None:
                    prompts.append(self._prompt(row, cells)._replace(left_out=left_out))
        if any(record.captions for record in prompts) and not self._names_media(columns):
            return prompts
        self._source.captioned.update(r.location.file for r, _ in found if r.location and r.captions)
        used = {start for _, start in found}
        shared = next((start for start in self._source.disk.starts(self._base) if start in used), None)
        records = [self._settle(record, start, shared) for record, start in found]
        self._check_columns(list(map(str, columns)), records)
        self._unread.report(self._origin, records)
        return records

    def _names_media(self, columns: Iterable[Any]) -> bool:
        named = self._source.settings.columns.media
        return bool(named or self._unread.media or any(plain(name) in self._roles["media"] for name in columns))

    def _prompt(self, row: Row, cells: Mapping[str, Any]) -> Record:
        path = f"{self._origin}, {row.place}"
        try:
            captions = read_captions(_first(cells, self._roles["caption"]))
        except Unusable as reason:
            return Record(path, problem=str(reason))
        return Record(path, captions=captions, problem=row.problem or (None if captions else "it has no prompt"))

    def _settle(self, record: Record, start: str | None, shared: str | None) -> Record:
        """What depends on the other rows: their paths share one start, and a file that they caption is a sample."""
        if record.location is None:
            return record
        try:
            if start and shared and start != shared:
                raise Unusable(
                    f"the paths of {self._origin} start at {self._source.shown(shared)}, where it is missing; if "
                    "this namesake is the one meant, give its full path"
                )
            self._source.notice_if_outside(record.location.file, start, self._base)
            listed, file = dict(record.attachments), record.location.file
            found = {
                name: listed.get(name) or self._sidecars.attachment(file, name) for name in self._source.attachments
            }
            return record._replace(attachments=tuple((name, place) for name, place in found.items() if place))
        except Unusable as reason:
            return Record(record.path, problem=str(reason), left_out=record.left_out)

    def _record(self, row: Row, cells: Mapping[str, Any]) -> tuple[Record, str | None]:
        """With the folder at which its path starts."""

        def cell(role: str) -> Any:
            return _first(cells, self._roles[role])

        path, selectors = f"{self._origin}, {row.place}", self._source.selectors
        try:
            if (media := cell("media")) is None:
                raise Unusable("it names no file")
            path, location, start = self._locate(media, path)
            if not os.path.exists(location.file):
                # Hub datasets keep a file's old name in one column and its bytes in another.
                inside = next((cells[name] for name in self._roles["media"] if is_embedded(cells.get(name))), None)
                if inside:
                    path, location, start = self._locate(inside, f"{self._origin}, {row.place}")
            if row.problem:
                raise Unusable(row.problem)
            has_captions = any(name in cells for name in self._roles["caption"])
            record = Record(
                path,
                location,
                read_captions(cell("caption")) if has_captions else self._sidecars.captions(location.file),
                read_seconds(cell("start"), "start"),
                read_seconds(cell("end"), "end"),
                tuple(
                    (name, self._attachment(name, cell(name), start))
                    for name in self._source.attachments
                    if cell(name) is not None
                ),
                tuple(
                    read_extra(name, cells[plain(name)], self._base, self._source)
                    if plain(name) in cells
                    else self._sidecars.extra(location.file, name)
                    for name in self._source.data.extras
                ),
            )
            if any(name in cells for names in selectors.values() for name in names):
                frames, crop = read_selection(lambda role: _first(cells, selectors[role]), location.file, self._source)
                record = record._replace(frames=frames, crop=crop)
            return record, start
        except Unusable as reason:
            return Record(path, problem=str(reason)), None

    def _attachment(self, name: str, value: Any, media_start: str | None) -> Location:
        try:
            shown, location, start = self._locate(value, self._origin)
        except Unusable as reason:
            raise Unusable(unreadable(name, str(reason))) from None
        if media_start and start != media_start and start in outer_starts(self._base):
            raise Unusable(f"its {name} is missing; if the namesake {shown} is the one meant, give its full path")
        self._source.notice_if_outside(location.file, start, self._base)
        return location

    def _locate(self, value: Any, place: str) -> tuple[str, Location, str | None]:
        """What to call the media in a cell, where it is, and the folder at which its path starts."""
        name = value.get("path") if isinstance(value, Mapping) else None
        if is_embedded(value):
            if isinstance(value, Mapping):
                value = value["bytes"]
            data = _png(value) if isinstance(value, Image.Image) else value
            return f"{place} ({name})" if name else place, self._source.unpack(data), None
        value = name or value
        if not isinstance(value, str | os.PathLike):
            raise Unusable(f"it holds a {type(value).__name__} where a path or a file's bytes belong")
        typed = str(value).strip().strip('"')
        if _URL.match(typed):
            raise Unusable(f"{typed[:200]} is a URL, and only local files are read; download it")
        if len(typed) > 4096 or "\0" in typed:
            raise Unusable(f"{typed[:60]!r} is not a path")
        file, start = self._source.disk.resolve(typed, self._base)
        if self._search and not os.path.exists(file) and (found := self._source.disk.search(typed, self._base)):
            self._source.notice(f"not where {self._origin} says, so found by name; check that these are meant", found)
            file = found
        return self._source.shown(file), Location(file), start

    def _check_columns(self, columns: list[str], records: list[Record]) -> None:
        have, listed = set(map(plain, columns)), ", ".join(name[:40] for name in columns[:20]) or "none"
        settings = self._source.settings.columns
        selectors = {role: getattr(settings, role) for role in self._source.selectors}
        for role, name in [*settings.chosen().items(), *selectors.items()]:
            if name and plain(name) not in have:
                key = f"inputs.{role}" if role in self._source.data.inputs else role
                raise (NotATable if role == "media" else UserError)(
                    f"{self._origin} has no column `{name}`, which `columns.{key}` names. Its columns: {listed}."
                )
        if not records:
            raise NotATable(f"{self._origin} has no rows. Add one for each file.")
        if not have.intersection(self._roles["media"]):
            raise (NoMediaColumn if self._unread.media else NotATable)(no_media_column(self._origin, listed))
        if not have.intersection(self._roles["caption"]) and not any(record.captions for record in records):
            if self._source.default_caption is None and self._roles["caption"]:
                raise UserError(
                    f"{self._origin} has no caption column, such as `caption` or `prompt`. Its columns: {listed}. Name "
                    "it in the source, as {path: ..., columns: {caption: NAME}}, or set `data.default_caption`."
                )
            self._source.notice("no caption column was found, so `data.default_caption` is used", self._origin)


def no_media_column(origin: str, columns: str) -> str:
    return (
        f"{origin} has no column of files, such as `file_name` or `video`. Its columns: {columns}. Add a header, or "
        "name the column in the source, as {path: ..., columns: {media: NAME}}."
    )


def _first(cells: Mapping[str, Any], names: Iterable[str]) -> Any:
    return next((cells[name] for name in names if not is_empty(cells.get(name))), None)


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    (image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image).save(buffer, "PNG", exif=image.getexif())
    return buffer.getvalue()
