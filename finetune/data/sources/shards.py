"""WebDataset: tar files whose members share a name up to their suffix."""

import os
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from typing import Any

from finetune.config.data import plain
from finetune.data.media.facts import Location
from finetune.data.sources.cells import is_skipped, read_captions, read_extra, read_seconds, read_selection
from finetune.data.sources.disk import CLIP_SUFFIXES, MEDIA_SUFFIXES, is_leftover, split_suffix
from finetune.data.sources.json_text import parse_json
from finetune.data.sources.record import Record, Unusable
from finetune.data.sources.sidecars import CAPTION_SUFFIXES, ending_of
from finetune.data.sources.source import MAX_SIDECAR_BYTES, Source, check_size, clean_caption
from finetune.data.sources.unread import COMPANIONS, NO_MEDIA, THUMBNAIL, unread_companion
from finetune.errors import UserError

SHARD_ENDINGS = (".tar", ".tar.gz", ".tgz")
_MAX_PACKED_BYTES = 1 << 31  # of one member of a compressed shard

Member = Location | bytes | UserError


def read_shard(path: str, source: Source) -> list[Record]:
    """Media in a plain tar is read where it lies. Nothing is extracted under a member's name."""
    groups: dict[str, dict[str, tuple[str, Member]]] = {}
    damage = []
    try:
        for name, member in _members(path, source):
            stem, role = _stem_and_role(name, source)
            group = groups.setdefault(stem, {})
            twice = UserError(f"the shard holds {name} twice")
            group[role] = name, twice if role in group else member
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        damage = [Record(source.shown(path), problem=f"the shard is damaged, and the rest of it is lost: {error}")]
    records = []
    for stem, group in groups.items():
        first = f"{path}/{next(iter(group.values()))[0]}"
        if not MEDIA_SUFFIXES.intersection(group):
            if not damage and any(role in group for role in (*CAPTION_SUFFIXES, *source.attachments)):
                source.notice(NO_MEDIA, first)
            continue
        record, (owner, ending) = _record(path, group, source), split_suffix(stem)
        if not record.captions and owner in groups and ending[1:] in COMPANIONS:
            source.notice(unread_companion(ending[1:], source), first)
        else:
            records.append(record)
    return records + damage


def _stem_and_role(name: str, source: Source) -> tuple[str, str]:
    """What a member shares with the rest of its sample, and what it is: `.mp4`, `.pose.npy` or an attachment's name."""
    stem, suffix = split_suffix(name)
    shorter, ending = split_suffix(stem)
    if suffix == ".npy":
        return shorter, ending + suffix
    if suffix in MEDIA_SUFFIXES and (attachment := ending_of(name, source.attachments)):
        return shorter if ending == f".{attachment.lower()}" else stem.rpartition("-")[0], attachment
    return stem, suffix


def _members(path: str, source: Source) -> Iterator[tuple[str, Member]]:
    with open(path, "rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    with tarfile.open(path, "r:gz" if is_packed else "r:") as shard:
        for member in shard:
            name = posixpath.normpath(member.name)
            suffix = split_suffix(name)[1]
            is_media = suffix in MEDIA_SUFFIXES
            is_wanted = is_media or suffix in (*CAPTION_SUFFIXES, ".json") or (suffix == ".npy" and source.data.extras)
            if member.isdir() or not is_wanted or any(is_leftover(part) for part in name.split("/") if part != ".."):
                continue
            try:
                if not member.isreg() or member.issparse():
                    raise UserError(f"{name} is a link or a device in the shard, not a file")
                if is_media and not is_packed:
                    if member.offset_data + member.size > os.path.getsize(path):
                        raise tarfile.ReadError(f"it ends inside {name}")
                    yield name, Location(path, member.offset_data, member.size)
                    continue
                check_size(name, member.size, _MAX_PACKED_BYTES if is_media else MAX_SIDECAR_BYTES)
            except UserError as error:
                yield name, error
                continue
            data = shard.extractfile(member).read()  # type: ignore[union-attr]
            yield name, source.unpack(data) if is_media else data
        # tarfile takes a cut or garbled header for the end of the archive.
        shard.fileobj.seek(shard.offset)
        if shard.fileobj.read(tarfile.BLOCKSIZE).strip(b"\0"):
            raise tarfile.ReadError("a member's header is broken")


def _record(shard: str, group: dict[str, tuple[str, Member]], source: Source) -> Record:
    def part(role: str) -> Any:
        member = group[role][1] if role in group else None
        if isinstance(member, UserError):
            raise member
        return member

    def text(suffix: str) -> str:
        return source.decode(part(suffix), f"{shard}/{group[suffix][0]}") if suffix in group else ""

    def cell(role: str) -> Any:
        return next((cells[name] for name in source.columns[role] if name in cells), None) if cells else None

    def selector(role: str) -> Any:
        name = getattr(source.settings.columns, role)
        return cells.get(plain(name)) if name else None

    media, *others = sorted(MEDIA_SUFFIXES.intersection(group), key=lambda end: (end not in CLIP_SUFFIXES, end))
    for suffix in others:
        source.notice(THUMBNAIL, f"{shard}/{group[suffix][0]}")
    path = source.shown(f"{shard}/{group[media][0]}")
    try:
        values = [value for _, value in parse_json(text(".json"), f"{path}'s JSON") if isinstance(value, dict)]
        cells = {plain(name): value for name, value in values[0].items()} if values else {}
        caption = next(filter(None, (text(suffix).strip() for suffix in CAPTION_SUFFIXES)), None)
        extras = tuple(
            read_extra(name, part(f".{name.lower()}.npy") or cells.get(plain(name)), os.path.dirname(shard), source)
            for name in source.data.extras
        )
        captions = (clean_caption(caption),) if caption else read_captions(cell("caption"))
        # In shards, such times usually tell where a clip was cut from, so they count only when asked for.
        columns = source.settings.columns
        start = read_seconds(cell("start"), "start") if columns.start else None
        end = read_seconds(cell("end"), "end") if columns.end else None
        attachments = tuple((name, part(name)) for name in source.attachments if name in group)
        frames, crop = read_selection(selector, f"{shard}/{group[media][0]}", source)
        left_out = is_skipped(selector("skip"))
        return Record(path, part(media), captions, start, end, attachments, extras, None, frames, crop, left_out)
    except (Unusable, UserError) as reason:
        return Record(path, problem=str(reason))
