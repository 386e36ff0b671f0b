"""`metadata.csv`, which users edit between runs. It is read as training reads it, and keeps their rows and columns."""

import csv
import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from finetune.config.data import DataSettings, SourceSettings, plain
from finetune.core.files import atomic_file, is_utf8
from finetune.data.media.facts import Crop
from finetune.data.sources.cells import guard, is_skipped, read_captions, read_crop, read_seconds, unguard
from finetune.data.sources.record import Unusable
from finetune.data.sources.source import Source
from finetune.data.sources.tables import find_header, split_rows
from finetune.errors import UserError, writing_to

NAME = "metadata.csv"
_COLUMNS = ("file_name", "start", "end", "crop", "caption", "skip", "flags")
_BAD_CROP = "its `crop` is not used, since it is not x:y:width:height"


class Clip(NamedTuple):
    """What a row points at."""

    file: str  # absolute
    start: float | None = None
    end: float | None = None
    crop: Crop | None = None


class Entry(NamedTuple):
    clip: Clip
    captions: tuple[str, ...] = ()
    is_skipped: bool = False
    flags: tuple[str, ...] = ()
    problem: str | None = None  # why training cannot read the row


class Table:
    """The file as it is now, or an empty table if there is none. Only `save` writes."""

    def __init__(self, folder: Path) -> None:
        self.path, self._base = folder / NAME, os.path.abspath(folder)
        self._source = Source(SourceSettings(path=str(folder)), DataSettings(), self._base, folder, folder)
        self._title, self._separator, self._header = "", ",", list(_COLUMNS)
        self._rows: list[list[str]] = []
        self._resolved = cache(self._resolve)
        self._has_changed = not self.path.exists()
        if self.path.exists():
            self._read()

    @property
    def entries(self) -> list[Entry]:
        return [self._entry(row) for row in self._rows if self._get(row, "file_name")]

    @property
    def notices(self) -> Mapping[str, list[str]]:
        return self._source.notices

    def file_cell(self, file: str) -> str:
        """Relative where that is safe, so that the footage and the table can move together."""
        with suppress(ValueError):  # on another drive
            relative = os.path.relpath(file, self._base)
            if os.path.realpath(os.path.join(self._base, relative)) == os.path.realpath(file):
                # A spreadsheet would take `=a.mp4` for a formula.
                return ("" if relative[0].isalnum() or relative[0] == "." else "./") + relative.replace(os.sep, "/")
        return file

    def can_name(self, file: str) -> bool:
        return is_utf8(Path(file)) and self._resolved(self.file_cell(file)) == file

    def add(self, entry: Entry, mask: str | None = None) -> None:
        file, start, end, crop = entry.clip
        cells = {
            "file_name": self.file_cell(file),
            "start": "" if start is None else _seconds_cell(start),
            "end": "" if end is None else _seconds_cell(end),
            "crop": str(crop or ""),
            "caption": _caption_cell(entry.captions),
            "skip": "yes" if entry.is_skipped else "",
            "flags": "; ".join(entry.flags),
            "mask": self.file_cell(mask) if mask else "",
        }
        self._rows.append([""] * len(self._header))
        for column, text in cells.items():
            if text:
                self._set(self._rows[-1], column, text)

    def fill_captions(self, captions: Mapping[Clip, Sequence[str]]) -> None:
        """In the rows that have none."""
        for row in self._rows:
            if self._get(row, "file_name") and not self._get(row, "caption"):
                entry = self._entry(row)
                if not entry.problem and captions.get(entry.clip):
                    self._set(row, "caption", _caption_cell(captions[entry.clip]))

    def follow(self, moved: Mapping[str, str]) -> None:
        """Point the rows of files that were moved at their new places."""
        for row in self._rows if moved else ():
            if file := moved.get(self._resolved(self._get(row, "file_name"))):
                self._set(row, "file_name", self.file_cell(file))

    def save(self) -> None:
        if not self._has_changed:
            return
        written = io.StringIO()
        for row, index in product(self._rows, self._places("caption")):
            row[index] = guard(unguard(row[index]))  # also where the user typed it
        csv.writer(written, delimiter=self._separator, lineterminator="\n").writerows([self._header, *self._rows])
        text = self._title + written.getvalue()
        with writing_to(self.path, "close it if a spreadsheet has it open"), atomic_file(self.path) as partial:
            # Excel reads UTF-8 only after a byte order mark.
            partial.write_text(text, encoding="utf-8" if text.isascii() else "utf-8-sig", newline="\n")
        self._has_changed = False

    def _read(self) -> None:
        text, origin = self._source.text(os.path.abspath(self.path)), str(self.path)
        if not text.strip():
            return
        self._separator, skipped, header = find_header(text, origin, self._source)
        *title, body = text.split("\n", skipped)
        self._title, self._header = "".join(f"{line}\n" for line in title), header
        width = max(index for index, name in enumerate(header, start=1) if name)
        for number, cells in split_rows(body, self._separator, origin, first_line=skipped + 1)[1:]:
            if any(cells[width:]):
                raise UserError(
                    f"{origin}, line {number}, has more cells than the header. Put text that holds "
                    f"`{self._separator}` in double quotes."
                )
            if cells[:width] != header[:width]:
                self._rows.append((cells + [""] * len(header))[: len(header)])

    def _entry(self, row: list[str]) -> Entry:
        file = self._resolved(self._get(row, "file_name"))
        flags = tuple(filter(None, self._get(row, "flags").split("; ")))
        crop = None
        try:
            crop = read_crop(self._get(row, "crop"))
        except ValueError:  # such a row still trains
            flags += (_BAD_CROP,)
            self._source.notice(_BAD_CROP, file)
        entry = Entry(Clip(file), (), is_skipped(self._get(row, "skip")), flags)
        try:
            entry = entry._replace(captions=read_captions(unguard(self._get(row, "caption"))))
            start, end = (read_seconds(self._get(row, column), column) for column in ("start", "end"))
            return entry._replace(clip=Clip(file, start, end, crop))
        except Unusable as reason:
            return entry._replace(problem=str(reason))

    def _places(self, column: str) -> list[int]:
        """A column may have been given another of the names that training knows."""
        names = self._source.columns.get("media" if column == "file_name" else column, [column])
        return [index for name in names for index, heading in enumerate(self._header) if plain(heading) == name]

    def _get(self, row: list[str], column: str) -> str:
        return next((row[index] for index in self._places(column) if row[index]), "")

    def _set(self, row: list[str], column: str, text: str) -> None:
        if not self._places(column):
            self._header.append(column)
            for other in self._rows:
                other.append("")
        row[self._places(column)[0]] = text
        self._has_changed = True

    def _resolve(self, cell: str) -> str:
        return self._source.disk.resolve(cell.strip().strip('"'), self._base)[0]


def _seconds_cell(seconds: float) -> str:
    return f"{seconds:.4f}"


def _caption_cell(captions: Sequence[str]) -> str:
    """One caption stands by itself, unless it would be read as a list."""
    if len(captions) <= 1 and read_captions("".join(captions)) == tuple(captions):
        return guard("".join(captions))
    return json.dumps(list(captions), ensure_ascii=False)
