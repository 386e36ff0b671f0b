"""The rows that new files get: one for each shot or picture, with its crop and its flags."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from finetune.data.media.facts import Crop, Media, Timeline
from finetune.data.selection import span_of
from finetune.data.sources.record import Record
from finetune.footage.duplicates import find_duplicates
from finetune.footage.shots import Shot
from finetune.footage.table import Clip, Entry

SHORT_SECONDS = 0.5


class Footage(NamedTuple):
    media: Media
    timeline: Timeline
    shots: list[Shot]


def new_entries(
    records: Sequence[Record], footage: Mapping[str, Footage], listed: Sequence[str]
) -> Iterator[tuple[Record, Entry]]:
    """The rows of `records`. `listed` names the files that have rows already; `footage` holds both kinds."""
    files = [record.location.file for record in records if record.location]
    captioned = {record.location.file for record in records if record.location and record.captions}

    def merit(file: str) -> tuple[bool, int]:
        return file in captioned, footage[file].media.probe.width * footage[file].media.probe.height

    # Of two copies the earlier here is kept.
    ordered = dict.fromkeys([*listed, *sorted(files, key=merit, reverse=True)])
    shots = [(file, shot) for file in ordered for shot in footage[file].shots]
    duplicates = find_duplicates([shot for _, shot in shots])
    originals = {shots[copy]: shots[original] for copy, original in duplicates.items()}
    for record, file in zip(records, files, strict=True):
        parts = list(_parts(record, footage[file]))
        for shot, clip in parts:
            faults = list(_faults(shot, clip, originals.get((file, shot))))
            remarks = {"still": shot.is_still, "shared caption": record.captions and len(parts) > 1}
            flags = (*faults, *(remark for remark, holds in remarks.items() if holds))
            yield record, Entry(clip, record.captions, bool(faults), flags)


def _parts(record: Record, footage: Footage) -> Iterator[tuple[Shot, Clip]]:
    """A manifest's own times and crop hold."""
    probe = footage.media.probe
    span = span_of(record, probe, footage.timeline)
    start, end = span.start, span.start + span.seconds
    for shot in footage.shots:
        top, bottom, left, right = shot.bars
        picture = Crop(left, top, probe.width - left - right, probe.height - top - bottom) if any(shot.bars) else None
        clip = Clip(footage.media.location.file, crop=record.crop or picture)
        if probe.frames == 1:
            yield shot, clip
        elif min(end, shot.end) - max(start, shot.start) > 0.001:
            yield shot, clip._replace(start=max(start, shot.start), end=min(end, shot.end))


def _faults(shot: Shot, clip: Clip, original: tuple[str, Shot] | None) -> Iterator[str]:
    """The flags that leave a row out."""
    if shot.is_blank:
        yield "blank"
    if clip.start is not None and clip.end is not None and round(clip.end - clip.start, 3) < SHORT_SECONDS:
        yield "short"
    if original:
        file, first = original
        yield f"duplicate of {os.path.basename(file)}" + (f" at {first.start:.2f} s" if first.end else "")
