"""What a source holds that training does not use. Each such file and column is named in a notice."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from finetune.config.data import MASK, MEDIA_FOLDERS, plain
from finetune.data.sources.cells import is_embedded, is_empty
from finetune.data.sources.disk import CLIP_SUFFIXES, MEDIA_SUFFIXES, Listing, fold, is_within, split_suffix
from finetune.data.sources.record import Record
from finetune.data.sources.sidecars import CAPTION_FOLDERS, CAPTION_SUFFIXES
from finetune.data.sources.source import Source

THUMBNAIL = "taken for a clip's thumbnail, so not used; give it its own name to train it"
NO_MEDIA = "not used, since no clip or still of a known format has its name"
# What tools call the files that go with a clip. Trained as clips, they would teach the model to draw depth maps.
COMPANIONS = ("edit_mask", MASK, "control", "reference", "depth", "pose", "canny", "condlabel", "conditioning_image")

# Files that nobody expects to train: text, settings, scripts, tensors, sound, and what is read as a table or a shard.
_NO_PICTURES = (
    ".txt .caption .md .rst .log .pdf .html .srt .vtt .json .jsonl .ndjson .csv .tsv .yaml .yml .toml .ini .cfg .xml "
    ".xmp .aae .db .lock .bak .py .ipynb .sh .bat .npy .npz .pt .pth .pkl .bin .ckpt .safetensors .arrow .parquet .tar "
    ".gz .tgz .idx .wav .mp3 .flac .m4a .aac"
)
_QUIET_SUFFIXES = frozenset(_NO_PICTURES.split())
_NO_CAPTIONS = ("readme", "license", "licence", "credits", "notes")
_FREE_TEXT = ("flags",)  # `finetune prepare` may name another file there
_ROWS_SEEN = 1000


class UnreadColumns:
    """Watches the first rows of a table for the columns that nothing reads."""

    def __init__(self, source: Source) -> None:
        self._source, self._rows_seen = source, 0
        self._names: dict[str, None] = {}
        self.media: dict[str, None] = {}  # those that hold clips or stills

    def see(self, cells: Mapping[Any, Any]) -> None:
        self._rows_seen += 1
        if self._rows_seen > _ROWS_SEEN:
            return
        filled = {plain(name): (str(name), value) for name, value in cells.items() if not is_empty(value)}
        for column, (name, value) in filled.items():
            if column not in self._source.known_columns and column not in _FREE_TEXT:
                self._names[name] = None
                if _is_media(value):
                    self.media[name] = None
        media = [filled[column] for column in self._source.columns["media"] if column in filled]
        for name, value in media[1:]:
            if _is_media(value) and _is_another_file(value, media[0][1]):
                self.media[name] = None

    def report(self, origin: str, records: Sequence[Record]) -> None:
        for name in self.media:
            what = (
                f"the column `{name[:40]}` holds media that nothing reads; to give it to the model, declare an input "
                "in `data.inputs`, and name the column in the source's `columns.inputs`"
            )
            self._source.add_notices({what: [origin]})
        if self._names and (paths := _recaptioned(records)):
            listed = ", ".join(f"`{name[:40]}`" for name in list(self._names)[:8])
            what = (
                f"several rows give the same frames different captions; if a column that is not read ({listed}) picks "
                "a part of the clip, name it in the source's `columns`"
            )
            self._source.add_notices({what: paths})


def _is_media(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_media, value[:1]))
    if isinstance(value, bytes):
        return (
            value.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"\x1aE\xdf\xa3")) or value[4:8] == b"ftyp"
        )
    if is_embedded(value):
        return True
    path = value.get("path") if isinstance(value, Mapping) else value
    is_path = isinstance(path, str | os.PathLike) and "://" not in str(path)
    return is_path and split_suffix(str(path).strip())[1] in MEDIA_SUFFIXES


def _is_another_file(value: Any, first: Any) -> bool:
    """Tables often give one file twice: by name and by path, or by name and as bytes."""
    if is_embedded(value) or is_embedded(first):
        return is_embedded(value) and is_embedded(first)
    return not os.path.basename(str(value)).startswith(os.path.basename(str(first)))


def _recaptioned(records: Sequence[Record]) -> list[str]:
    """The clips whose rows differ in nothing that is read but the caption."""
    captions: dict[tuple[Any, ...], tuple[str, ...]] = {}
    found = []
    for record in records:
        part = record.location, record.start, record.end, record.frames, record.crop, record.attachments, record.extras
        if record.location and not record.left_out and captions.setdefault(part, record.captions) != record.captions:
            found.append(record.path)
    return [path for path in found if split_suffix(path)[1] in CLIP_SUFFIXES]


def notice_unread_files(root: str, loose: Sequence[Listing], records: Sequence[Record], source: Source) -> None:
    """After the folder `root` was read. `loose` are the folders in it that have no manifest."""
    unknown = [file for listing in source.disk.listings_under(root) for file in _of_unknown_format(listing)]
    listed = {place.file for record in records for place in record.locations} if unknown else set()
    for file in unknown:
        if file not in listed:
            source.notice(
                "of a format that is not read, so not used; convert it to MP4, PNG or CSV, or unpack it", file
            )
    named = {split_suffix(file)[0] for file in unknown}
    for listing in loose:
        if listing.files == listing.others and not is_within(os.path.join(listing.path, ""), CAPTION_FOLDERS, root):
            continue  # a folder of texts alone, such as licences
        for name in listing.others:
            file, (stem, suffix) = os.path.join(listing.path, name), split_suffix(name)
            if suffix not in CAPTION_SUFFIXES or file in source.opened or stem.lower().startswith(_NO_CAPTIONS):
                continue
            if not listing.media(stem) and split_suffix(file)[0] not in named:
                source.notice(f"a caption that is {NO_MEDIA}", file)
    for folder in sorted(source.disk.other_runs):
        source.notice("the folder of a run, whose samples are not trained on unless `data.sources` names them", folder)


def _of_unknown_format(listing: Listing) -> Iterable[str]:
    for name in listing.others:
        stem, suffix = split_suffix(name)
        if suffix in _QUIET_SUFFIXES or listing.media(stem):  # a camera's raw file lies beside its JPEG
            continue
        if suffix or listing.find(f"{name}.txt"):
            yield os.path.join(listing.path, name)


def without_companions(records: Collection[Record], source: Source) -> list[Record]:
    """Without the files that have no caption and are named as going with another, but are attached to none."""
    attached = {location for record in records for location in record.attached}
    kept = []
    for record in records:
        location = None if record.captions or record.location in attached else record.location
        if location and (name := _companion_name(location.file, source)):
            source.set_aside(unread_companion(name, source), location.file)
        else:
            kept.append(record)
    return kept


def unread_companion(name: str, source: Source) -> str:
    if name in map(str.lower, source.attachments):
        remedy = f"a file takes one {name}, named as a.{name}.png or {name}s/a.png"
    else:
        remedy = f"to give it to the model, declare `{name}` in `data.inputs`"
    return f"named as the {name} of another file, so not used; {remedy}; to train it, give it a caption"


def _companion_name(file: str, source: Source) -> str | None:
    """`control` for `a.control.mp4`, `a_control.png` or `control/a.mp4`, if there is a clip or still `a`."""
    listing, (folder, stem) = source.disk.listing, os.path.split(split_suffix(file)[0])
    names = [*map(str.lower, source.data.inputs), *COMPANIONS]
    for name in names:
        if fold(stem).endswith((f".{name}", f"_{name}", f"-{name}")) and listing(folder).media(stem[: -len(name) - 1]):
            return name
    above, below = folder, ""
    while len(above) > len(source.root):
        above, part = os.path.split(above)
        if (name := fold(part).removesuffix("s")) in names:
            twins = [above, *filter(None, map(listing(above).find, MEDIA_FOLDERS))]
            if any(listing(os.path.normpath(os.path.join(twin, below))).media(stem) for twin in twins):
                return name
        below = os.path.join(part, below)
    return None
