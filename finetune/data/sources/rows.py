"""Rows with named columns, from any kind of table, as records."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from PIL import Image

from finetune.data.media.facts import Location
from finetune.data.sources.cells import is_empty, read_captions, read_extra, read_seconds
from finetune.data.sources.context import Context
from finetune.data.sources.record import Record, Unusable
from finetune.data.sources.sidecars import Sidecars
from finetune.errors import UserError

# In order of preference: where a row has a clip and an image, the image is its first frame or its thumbnail.
_USUAL_NAMES = {
    "media": "video_path file_name filename media_path video path file mp4 webm image_path image jpg png",
    "caption": "caption prompt text cap captions prompts txt",
    "start": "start start_time",
    "end": "end end_time",
    "mask": "mask mask_path",
}
_URL = re.compile(r"[A-Za-z][\w+.-]+://")


class NotATable(UserError):
    """The file names no media, so it may be something else that lies in the folder."""


class Row(NamedTuple):
    place: str  # such as "line 7"
    cells: Any  # a mapping from column names, if the row is well formed
    problem: str | None = None


@lru_cache(maxsize=4096)
def plain(name: Any) -> str:
    """A column's name without the differences that a spreadsheet user does not see as such."""
    return re.sub(r"[\s_-]+", "", str(name).casefold())


def column_names(context: Context) -> dict[str, list[str]]:
    """For each role, the plain names that its column may have."""
    chosen = context.source.columns.model_dump()
    return {
        role: [plain(name) for name in (usual.split() if chosen[role] is None else [chosen[role]]) if name]
        for role, usual in _USUAL_NAMES.items()
    }


def wanted_columns(available: Iterable[str], context: Context) -> list[str]:
    """The columns worth reading from a wide table; all, if it has no media, for the message that says so."""
    roles, names = column_names(context), list(available)
    wanted = {name for group in roles.values() for name in group} | set(map(plain, context.data.extras))
    has_media = any(plain(name) in roles["media"] for name in names)
    return [name for name in names if plain(name) in wanted or not has_media]


class RowReader:
    """`origin` names the table in messages. Its paths start at the folder `base`."""

    def __init__(self, origin: str, base: str, context: Context) -> None:
        self._origin, self._base, self._context = origin, base, context
        self._roles, self._sidecars = column_names(context), Sidecars(context)

    def read(self, rows: Iterable[Row]) -> list[Record]:
        records, columns = [], {}
        for row in rows:
            if not isinstance(row.cells, Mapping):
                records.append(Record(f"{self._origin}, {row.place}", problem="it is not a row of named columns"))
                continue
            columns.update(dict.fromkeys(row.cells))
            if not all(map(is_empty, row.cells.values())):
                records.append(self._record(row, {plain(name): value for name, value in row.cells.items()}))
        self._check_columns(list(map(str, columns)), records)
        return records

    def _record(self, row: Row, cells: Mapping[str, Any]) -> Record:
        def cell(role: str) -> Any:
            return next((cells[name] for name in self._roles[role] if not is_empty(cells.get(name))), None)

        path = f"{self._origin}, {row.place}"
        try:
            if (media := cell("media")) is None:
                raise Unusable("it names no file")
            path, location = self._locate(media, path)
            if not os.path.exists(location.file):
                # Hub datasets keep a file's old name in one column and its bytes in another.
                inside = next((cells[name] for name in self._roles["media"] if _embedded(cells.get(name))), None)
                path, location = self._locate(inside, f"{self._origin}, {row.place}") if inside else (path, location)
            if row.problem:
                raise Unusable(row.problem)
            has_captions = any(name in cells for name in self._roles["caption"])
            return Record(
                path,
                location,
                read_captions(cell("caption")) if has_captions else self._sidecars.captions(location.file),
                read_seconds(cell("start"), "start"),
                read_seconds(cell("end"), "end"),
                self._sidecars.mask(location.file) if cell("mask") is None else self._locate(cell("mask"), path)[1],
                tuple(
                    read_extra(name, cells[plain(name)], self._base, self._context)
                    if plain(name) in cells
                    else self._sidecars.extra(location.file, name)
                    for name in self._context.data.extras
                ),
            )
        except Unusable as reason:
            return Record(path, problem=str(reason))

    def _locate(self, value: Any, place: str) -> tuple[str, Location]:
        """What to call the media in a cell, and where it is."""
        name = value.get("path") if isinstance(value, Mapping) else None
        if _embedded(value):
            data = (
                _png(value)
                if isinstance(value, Image.Image)
                else value["bytes"]
                if isinstance(value, Mapping)
                else value
            )
            return f"{place} ({name})" if name else place, self._context.unpack(data)
        value = name or value
        if not isinstance(value, str | os.PathLike):
            raise Unusable(f"it holds a {type(value).__name__} where a path or a file's bytes belong")
        typed = str(value).strip().strip('"')
        if _URL.match(typed):
            raise Unusable(f"{typed[:200]} is a URL, and only local files are read; download it")
        if len(typed) > 4096 or "\0" in typed:
            raise Unusable(f"{typed[:60]!r} is not a path")
        file = self._context.disk.resolve(typed, self._base)
        return self._context.shown(file), Location(file)

    def _check_columns(self, columns: list[str], records: list[Record]) -> None:
        have, listed = set(map(plain, columns)), ", ".join(name[:40] for name in columns[:20]) or "none"
        for role, name in self._context.source.columns.model_dump().items():
            if name and plain(name) not in have:
                raise (NotATable if role == "media" else UserError)(
                    f"{self._origin} has no column `{name}`, which `columns.{role}` names. Its columns: {listed}."
                )
        if not records:
            raise NotATable(f"{self._origin} has no rows. Add one for each file.")
        if not have.intersection(self._roles["media"]):
            raise NotATable(no_media_column(self._origin, listed))
        if not have.intersection(self._roles["caption"]) and not any(record.captions for record in records):
            if self._context.data.default_caption is None and self._roles["caption"]:
                raise UserError(
                    f"{self._origin} has no caption column, such as `caption` or `prompt`. Its columns: {listed}. Name "
                    "it in the source, as {path: ..., columns: {caption: NAME}}, or set `data.default_caption`."
                )
            self._context.notice("no caption column was found, so `data.default_caption` is used", self._origin)


def no_media_column(origin: str, columns: str) -> str:
    return (
        f"{origin} has no column of files, such as `file_name` or `video`. Its columns: {columns}. Add a header, or "
        "name the column in the source, as {path: ..., columns: {media: NAME}}."
    )


def _embedded(value: Any) -> bool:
    return isinstance(value.get("bytes") if isinstance(value, Mapping) else value, bytes | Image.Image)


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    (image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image).save(buffer, "PNG", exif=image.getexif())
    return buffer.getvalue()
