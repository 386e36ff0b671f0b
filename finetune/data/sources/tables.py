"""Manifests in text: CSV and its kin, JSON, JSON Lines, caption maps, and two lists matched by line."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any

from finetune.config.data import plain
from finetune.data.sources.cells import unguard
from finetune.data.sources.disk import MEDIA_SUFFIXES, split_suffix
from finetune.data.sources.json_text import MAX_LINE, check_line, parse_json
from finetune.data.sources.record import Record
from finetune.data.sources.rows import NotATable, Row, RowReader, no_media_column, wanted_columns
from finetune.data.sources.source import Source
from finetune.errors import UserError

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # rows
_MEDIA_NAME = f"(?:{'|'.join(re.escape(suffix) for suffix in sorted(MEDIA_SUFFIXES))})"


def read_table(path: str, source: Source) -> tuple[list[Record], bool]:
    """The records, and whether the file is a caption map: one that captions a folder's files and does not pick them."""
    origin, text = source.shown(path), source.text(path)
    if not text.strip():
        raise NotATable(f"{origin} is empty. Export it again.")
    is_json = re.match(r"\s*(\{|\[\s*[\[\]{\"])", text) or "json" in split_suffix(path)[1]
    listed, is_map = _json_rows(text, path, source) if is_json else ([], False)

    def read(*, search: bool) -> list[Record]:
        rows: Iterable[Row] = listed if is_json else _csv_rows(text, origin, source)
        return RowReader(origin, os.path.dirname(path), source, search=search).read(rows)

    records = read(search=False)
    # Only where no path is right. Among right ones, a wrong one is a missing file, and a namesake another clip.
    if not any(record.location and os.path.exists(record.location.file) for record in records):
        records = read(search=True)
    return records, is_map


def read_lists(media_list: str, caption_list: str, source: Source) -> list[Record]:
    """A missing line would move every later caption to the wrong clip, so nothing here is guessed."""
    media, captions = _lines(media_list, source), _lines(caption_list, source)
    if all(line for _, line in captions):
        media = [(number, line) for number, line in media if line]
    names, roles = (source.shown(media_list), source.shown(caption_list)), source.columns
    rows = []
    for (number, file), (caption_number, caption) in zip_longest(media, captions, fillvalue=(0, "")):
        if not (number and caption_number) or (caption and not file):
            blank = next((f" Line {at} of {names[1]} is blank." for at, line in captions if not line), "")
            lonely = f"{names[0]}, line {number}" if file else f"{names[1]}, line {caption_number}"
            raise UserError(
                f"{lonely}, has no partner: {names[0]} has {len(media)} lines and {names[1]} has {len(captions)}."
                f"{blank} Give each file exactly one line in both."
            )
        rows.append(Row(f"line {number}", {roles["media"][0]: file, **dict.fromkeys(roles["caption"][:1], caption)}))
    return RowReader(names[0], os.path.dirname(media_list), source).read(rows)


def read_prompts(path: str, source: Source) -> list[Record]:
    """A prompt on each line. None at all if the lines name media, since the file is then a manifest."""
    lines = [(number, line) for number, line in _lines(path, source) if line]
    if any(
        re.search(rf'{_MEDIA_NAME}"?\s*(?:[{_SEPARATORS}]|$)', line, re.IGNORECASE)
        for _, line in lines[:_HEADER_WITHIN]
    ):
        return []
    rows = [Row(f"line {number}", dict.fromkeys(source.columns["caption"][:1], line)) for number, line in lines]
    return RowReader(source.shown(path), os.path.dirname(path), source).read(rows)


def _lines(path: str, source: Source) -> list[tuple[int, str]]:
    # Not `splitlines`, which also breaks at characters that a caption may hold.
    text = source.text(path).rstrip()
    lines = list(enumerate(map(str.strip, text.split("\n")), start=1)) if text else []
    for number, line in lines:
        check_line(len(line), source.shown(path), number)
    return lines


def _json_rows(text: str, path: str, source: Source) -> tuple[list[Row], bool]:
    values, roles = parse_json(text, source.shown(path)), source.columns
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict):
        tables = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if any(plain(name) in roles["media"] and isinstance(value, str) for name, value in whole.items()):
            whole = None
        elif isinstance(whole.get("data"), list) or len(tables) == 1:
            whole = whole["data"] if isinstance(whole.get("data"), list) else tables[0]
        else:
            return _map_rows(whole, path, source), True
    if isinstance(whole, list):
        return [Row(f"item {number}", cells) for number, cells in enumerate(whole, start=1)], False
    return [Row(f"line {number}", cells) for number, cells in values], False


def _map_rows(captions: dict[str, Any], path: str, source: Source) -> list[Row]:
    """A key is a path, or the name or stem of a file in any subfolder. A value may be a row of its own."""
    roles, (folder, own_name) = source.columns, os.path.split(path)
    is_named = split_suffix(own_name)[0].lower() in ("captions", "prompts")
    if not is_named and not any(split_suffix(name.strip())[1] in MEDIA_SUFFIXES for name in captions):
        raise NotATable(no_media_column(source.shown(path), ", ".join(name[:40] for name in islice(captions, 20))))
    rows = []
    for name, value in captions.items():
        cells = value if isinstance(value, dict) else dict.fromkeys(roles["caption"][:1], value)
        rows.append(Row(f"key {name[:80]!r}", cells | {roles["media"][0]: source.disk.search(name, folder) or name}))
    return rows


def _csv_rows(text: str, origin: str, source: Source) -> Iterator[Row]:
    if len(text) > MAX_LINE:
        for number, line in enumerate(text.split("\n"), start=1):
            check_line(len(line), origin, number)
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    separator, skip, header = find_header(text, origin, source)
    used = [plain(name) for name in wanted_columns(header, source)]
    if repeated := next((name for name in header if used.count(plain(name)) > 1), None):
        raise UserError(f"{origin}, line {skip + 1}: two columns are called `{repeated}`. Rename one.")
    width = max(index for index, name in enumerate(header, start=1) if name)
    for number, cells in split_rows(text.split("\n", skip)[-1], separator, origin, first_line=skip + 1)[1:]:
        if cells[:width] != header[:width]:  # files that were joined repeat their header
            spills = f"line {number} of {origin} has more cells than the header; quote text that holds `{separator}`"
            row = dict(zip_longest(header[:width], map(unguard, cells[:width]), fillvalue=""))
            yield Row(f"line {number}", row, spills if any(cells[width:]) else None)


def find_header(text: str, origin: str, source: Source) -> tuple[str, int, list[str]]:
    """The separator, the number of title lines above the header, and its cells."""
    roles, best = source.columns, None
    lines = text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                cells = [
                    _cell(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                ]
                known = {role for role, names in roles.items() for cell in cells if plain(cell[:200]) in names}
                # A title may be just the word "Video", so the fullest candidate wins, and then the first.
                score = len(known), min(2, sum(map(bool, cells))), -index, len(cells)
                suffices = "media" in known or (source.takes_prompts and "caption" in known)
                if suffices and (best is None or score > best[0]):
                    best = score, (separator, index, cells)
    if best is None:
        raise NotATable(no_media_column(origin, next((line[:200] for line in lines if line.strip()), "none")))
    return best[1]


def split_rows(text: str, separator: str, origin: str, first_line: int) -> list[tuple[int, list[str]]]:
    """Each row with the number of its first line."""
    # Spaces between a closing quote and the separator are padding, which the strict reader would refuse.
    quoted = rf'(?m)(?:^|(?<=[{separator}])) *+("(?:[^"]++|"")*+") *+(?=[{separator}]|$)'
    text = re.sub(quoted, r"\1", text) if '" ' in text else text
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    swallowed = re.compile(rf"\n.*{_MEDIA_NAME}(?:[{separator}]|$)", re.IGNORECASE | re.MULTILINE)
    rows, number = [], first_line
    try:
        for cells in reader:
            if any("\n" in cell and separator in cell and swallowed.search(cell) for cell in cells):
                raise csv.Error("a quote is left open and takes in the rows below")
            rows.append((number, [_cell(cell) for cell in cells]))
            number = first_line + reader.line_num
    except csv.Error as error:
        if separator == "\t":  # scripts write tab-separated text without quoting it
            lines = enumerate(text.split("\n"), start=first_line)
            return [(at, [_cell(cell) for cell in line.split("\t")]) for at, line in lines]
        raise UserError(
            f"{origin}, line {number}: {error}. Put a cell that holds quotes in quotes, and double those inside."
        ) from None
    return rows


def _cell(text: str) -> str:
    """Without padding, and without the formula by which spreadsheets keep `007` as text."""
    text = text.strip()
    return text[2:-1] if text.startswith('="') and text.endswith('"') and text.count('"') == 2 else text
