"""Telling which format a file or a folder has."""

import os
import re
from contextlib import suppress
from functools import partial

from finetune.data.sources.arrow import choose_split, read_parquet, read_saved
from finetune.data.sources.disk import MEDIA_SUFFIXES, Listing, split_suffix
from finetune.data.sources.record import Record
from finetune.data.sources.record_cache import cached_records
from finetune.data.sources.rows import NoMediaColumn, NotATable
from finetune.data.sources.shards import SHARD_ENDINGS, read_shard
from finetune.data.sources.sidecars import Sidecars
from finetune.data.sources.source import Source
from finetune.data.sources.tables import read_lists, read_prompts, read_table
from finetune.data.sources.unread import THUMBNAIL, notice_unread_files, without_companions
from finetune.errors import UserError

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_TABLE_STEMS = ("metadata", "dataset", "videos2caption", "captions")
_MEDIA_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")
_CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


class FolderReader:
    def __init__(self, source: Source) -> None:
        self._source, self._disk, self._sidecars = source, source.disk, Sidecars(source)
        self._loose: list[Record] = []  # the clips and stills of the folders that have no manifest of a usual name
        self._open: list[Listing] = []  # those folders, each before its subfolders
        self._held_back: dict[str, dict[str, list[str]]] = {}  # the notices of each table that may yet be passed over

    def read(self, path: str) -> list[Record]:
        records = self._tree(path) if os.path.isdir(path) else self._file(path)
        if os.path.isdir(path):
            notice_unread_files(path, self._open, records, self._source)
        attached = {location for record in records for location in record.attached}
        return [record for record in records if record.location not in attached or self._is_sample_too(record)]

    def _is_sample_too(self, record: Record) -> bool:
        """Of a file that is attached to another, as when one clip is the reference of the next."""
        if any(name in self._source.data.inputs for name, _ in record.attachments):
            return True
        return bool(record.location and record.captions and not self._sidecars.is_named_as_input(record.location.file))

    def _tree(self, root: str) -> list[Record]:
        records = self._folder(root)
        if not any(record.captions for record in records + self._loose):
            table = self._only_manifest(root, self._unusual_manifests(self._disk.listing(root)))
            if table:
                self._open.clear()
                return table
        taken = {place for record in records for place in record.locations}
        taken.update(place for record in self._loose for place in record.attached)
        captioned = [record for record in self._loose if record.captions]
        bare = {r.location.file: r for r in self._loose if r.location and not r.captions and r.location not in taken}
        records += captioned
        for listing in reversed(self._open):
            if bare:
                records += self._captions_for(bare, listing, records)
        return records + without_companions(bare.values(), self._source)

    def _captions_for(self, bare: dict[str, Record], listing: Listing, known: list[Record]) -> list[Record]:
        """The new rows of a table of any name that captions some of `bare`. The files that it settles leave `bare`."""
        found = {
            name: rows
            for name, rows in self._unusual_manifests(listing).items()
            if any(row.captions and row.location and row.location.file in bare for row in rows)
        }
        if not (rows := self._agreed(listing.path, found)):
            return []
        for file in self._unlisted(listing.path, rows):
            if bare.pop(file, None):
                self._source.notice(f"not listed in {next(iter(found))}, so not used", file)
        for place in (place for row in rows for place in row.locations):
            bare.pop(place.file, None)
        captioned = {record.location for record in known if record.captions}
        return [row for row in rows if row.location not in captioned]

    def _by_sidecars(self, files: list[str]) -> list[Record]:
        records = []
        for file in files:
            if self._sidecars.is_thumbnail(record := self._sidecars.record(file)):
                self._source.set_aside(THUMBNAIL, file)
            else:
                records.append(record)
        return records

    def _file(self, path: str) -> list[Record]:
        folder, name = os.path.split(path)
        suffix, lists = split_suffix(name)[1], _lists(self._disk.listing(folder))
        if suffix in MEDIA_SUFFIXES:
            return [self._sidecars.record(path)]
        if name.lower().endswith(SHARD_ENDINGS):
            return cached_records([path], self._source, partial(read_shard, path, self._source))
        if suffix in (*_SPREADSHEETS, ".zip"):
            raise UserError(f"{self._source.shown(path)} cannot be read. Save a sheet as CSV, and unpack a zip.")
        if lists and name.lower() in _MEDIA_LISTS + _CAPTION_LISTS:
            pair = (path, lists[1]) if name.lower() in _MEDIA_LISTS else (lists[0], path)
            return read_lists(*pair, self._source)
        if self._source.takes_prompts and suffix == ".txt" and (prompts := read_prompts(path, self._source)):
            return prompts
        if _is_parquet(path):
            return cached_records([path], self._source, partial(read_parquet, path, self._source))
        try:
            records, is_map = read_table(path, self._source)
        except NotATable:
            if name.lower() not in _CAPTION_LISTS:
                raise
            raise NotATable(
                f"{self._source.shown(path)} does not say which file each caption is for. Put a videos.txt beside it "
                "that names one file for each line."
            ) from None
        if is_map:
            records += without_companions(self._by_sidecars(self._unlisted(folder, records)), self._source)
        return records

    def _folder(self, folder: str) -> list[Record]:
        listing = self._disk.listing(folder)
        if listing.error:
            return [Record(self._source.shown(folder), problem=f"the folder cannot be read: {listing.error}")]
        if listing.find("dataset_dict.json") or (listing.find("state.json") and listing.find("dataset_info.json")):
            self._source.has_splits = True
            folders = (folder, *self._disk.subfolders(folder))
            files = [os.path.join(place, name) for place in folders for name in self._disk.listing(place).files]
            return cached_records(files, self._source, partial(read_saved, folder, self._source))
        if self._source.settings.split and (split := listing.find(self._source.settings.split)):
            self._source.has_splits = True
            return self._folder(split)
        if "train" in listing.folders and {"test", "val", "validation"}.intersection(listing.folders):
            self._source.notice("all subfolders are trained on; the source's `split: train` picks one", folder)
        if records := self._only_manifest(folder, self._manifests(listing)):
            return records
        self._open.append(listing)
        media = [os.path.join(folder, name) for name in listing.files if split_suffix(name)[1] in MEDIA_SUFFIXES]
        self._loose += self._by_sidecars(media)
        for name in self._shards(listing):
            records += self._if_data(os.path.join(folder, name))
        return records + [record for subfolder in self._disk.subfolders(folder) for record in self._folder(subfolder)]

    def _manifests(self, listing: Listing) -> dict[str, list[Record]]:
        names = [
            name
            for name, (stem, suffix) in zip(listing.files, map(split_suffix, listing.files), strict=True)
            if stem.lower() in _TABLE_STEMS and suffix in _TABLE_SUFFIXES and not listing.media(stem)
        ]
        if lists := _lists(listing):
            names.append(os.path.basename(lists[0]))
        return {name: records for name in names if (records := self._if_data(os.path.join(listing.path, name)))}

    def _unusual_manifests(self, listing: Listing) -> dict[str, list[Record]]:
        """Where nothing had a usual name: the tables of any name that list a file that exists."""
        found = {}
        for name, (stem, suffix) in zip(listing.files, map(split_suffix, listing.files), strict=True):
            if (suffix in _TABLE_SUFFIXES or name.lower() in _CAPTION_LISTS) and not listing.media(stem):
                path = os.path.join(listing.path, name)
                try:
                    with self._source.holding_notices() as notices:
                        records = self._file(path)
                except UserError as error:
                    # Most JSON is some tool's settings.
                    if suffix != ".json" or isinstance(error, NoMediaColumn) or not isinstance(error, NotATable):
                        self._source.passed_over.setdefault(path, error)
                    continue
                if any(record.location and os.path.isfile(record.location.file) for record in records):
                    found[name], self._held_back[path] = records, notices
        return found

    def _agreed(self, folder: str, found: dict[str, list[Record]]) -> list[Record]:
        """The records of the folder's manifest; none if it has none. Several must agree."""
        if len({frozenset(record[1:] for record in records) for records in found.values()}) > 1:
            raise UserError(
                f"{self._source.shown(folder)} has manifests that differ: {', '.join(found)}. Name the one to use in "
                "`data.sources`, in place of the folder."
            )
        for name in found:
            self._source.add_notices(self._held_back.pop(os.path.join(folder, name), {}))
        return next(iter(found.values()), [])

    def _only_manifest(self, folder: str, found: dict[str, list[Record]]) -> list[Record]:
        records = self._agreed(folder, found)
        if not records:
            return []
        for file in self._unlisted(folder, records):
            if file not in self._source.unused:
                self._source.notice(f"not listed in {next(iter(found))}, so not used", file)
        return records

    def _unlisted(self, folder: str, records: list[Record]) -> list[str]:
        listed = {place.file for record in records for place in record.locations}
        named = {record.path for record in records}
        return [f for f in self._disk.media_under(folder) if f not in listed and self._source.shown(f) not in named]

    def _shards(self, listing: Listing) -> list[str]:
        """Tar and parquet files. Where all are named after splits, as on the Hub, those of one split."""
        names = [name for name in listing.files if name.lower().endswith((*SHARD_ENDINGS, ".parquet"))]
        splits = [re.match(r"(train|test|validation|valid|val|dev)[-_.]", name) for name in names]
        if not names or not all(splits):
            return names
        self._source.has_splits = True
        by_name = {name: match[1] for name, match in zip(names, splits, strict=True) if match}
        split = choose_split(sorted(set(by_name.values())), self._source.shown(listing.path), self._source)
        for name in (name for name in names if by_name[name] != split):
            self._source.notice(f"not in the split `{split}`, so not used", os.path.join(listing.path, name))
        return [name for name in names if by_name[name] == split]

    def _if_data(self, path: str) -> list[Record]:
        try:
            return self._file(path)
        except NotATable as error:
            self._source.passed_over.setdefault(path, error)
            return []


def _lists(listing: Listing) -> tuple[str, str] | None:
    """The list of media and the list of captions. Beside `video.mp4`, `video.txt` is only its caption."""

    def first(names: tuple[str, ...]) -> str | None:
        return next((path for name in names if (path := listing.find(name)) and not listing.media(name[:-4])), None)

    media, captions = first(_MEDIA_LISTS), first(_CAPTION_LISTS)
    return (media, captions) if media and captions else None


def _is_parquet(path: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(4) == b"PAR1" or split_suffix(path)[1] == ".parquet"
    return False
