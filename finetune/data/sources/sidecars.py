"""Captions, attachments and extras in files named after their clip."""

import os
from collections.abc import Iterable
from functools import cache
from typing import Any

from finetune.config.data import MASK, MEDIA_FOLDERS, attachment_folders, plain
from finetune.data.media.facts import Location
from finetune.data.sources.cells import is_empty, read_captions, read_extra
from finetune.data.sources.disk import CLIP_SUFFIXES, Listing, fold, is_within, split_suffix
from finetune.data.sources.json_text import parse_json
from finetune.data.sources.record import Extra, Record, Unusable
from finetune.data.sources.source import MAX_SIDECAR_BYTES, Source, clean_caption
from finetune.errors import UserError

CAPTION_SUFFIXES = (".txt", ".caption")
CAPTION_FOLDERS = ("captions", "metas", "prompts")
_MASK_LABEL = "-masklabel"  # how OneTrainer ends the name of a loss mask


class Sidecars:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._caption_keys = source.columns["caption"]
        self._companions = cache(self._find_companions)

    def record(self, path: str) -> Record:
        record = Record(self._source.shown(path), Location(path))
        try:
            for name in self._source.attachments:
                if location := self.attachment(path, name):
                    record = record._replace(attachments=(*record.attachments, (name, location)))
            if role := ending_of(path, self._source.attachments) or self._input_by_folder(path):
                raise Unusable(f"it is named as a {role}, but no clip or still has its name")
            extras = tuple(self.extra(path, name) for name in self._source.data.extras)
            return record._replace(captions=self.captions(path), extras=extras)
        except Unusable as reason:
            return record._replace(problem=str(reason))

    def captions(self, path: str) -> tuple[str, ...]:
        """A text file is one caption, however many lines it has. Without one, `clip.json` may hold it."""
        sidecar = self._find(path, CAPTION_SUFFIXES)
        caption = self._text(sidecar).strip() if sidecar else ""
        if caption:
            return (clean_caption(caption),)
        cells = {plain(name): value for name, value in self._json(path).items()}
        return read_captions(next((cells[key] for key in self._caption_keys if not is_empty(cells.get(key))), None))

    def is_thumbnail(self, record: Record) -> bool:
        """Whether it is a still that has a clip's stem, and no caption other than the clip's."""
        if record.location is None or _is_clip(path := record.location.file):
            return False
        listing, (folder, name) = self._source.disk.listing, os.path.split(path)
        stem = split_suffix(name)[0]
        if clips := list(filter(_is_clip, listing(folder).media(stem))):
            return not record.captions or any(self.record(clip).captions == record.captions for clip in clips)
        # `images/a.jpg` and `videos/a.mp4` both find `captions/a.txt`.
        sidecar = self._find(path, CAPTION_SUFFIXES)
        clips = [clip for other in self._companions(folder, ("videos", "video", "clips")) for clip in other.media(stem)]
        return bool(sidecar) and any(_is_clip(c) and self._find(c, CAPTION_SUFFIXES) == sidecar for c in clips)

    def attachment(self, path: str, name: str) -> Location | None:
        """From `clip.NAME.png`, `clip_NAME.png`, `clip-NAME.png` or `NAMEs/clip.png`, in any format."""
        folder, file = os.path.split(path)
        stem, beside = split_suffix(file)[0], self._source.disk.listing(folder)
        found = [other for joint in "._-" for other in beside.media(stem + joint + name)]
        found += beside.media(stem + _MASK_LABEL) if name == MASK else []
        found += [other for twin in self._companions(folder, attachment_folders(name)) for other in twin.media(stem)]
        # With a caption of its own, `remote_control.png` is a picture of a remote control.
        found = [other for other in found if self.is_named_as_input(other) or not self._is_captioned(other)]
        if len(found) > 1:
            raise Unusable(f"it has several {name} files ({', '.join(map(self._source.shown, found))}); keep one")
        return Location(found[0]) if found else None

    def is_named_as_input(self, path: str) -> bool:
        """`a.control.mp4` and `control/a.mp4` are inputs even if a captioning tool has been over them."""
        return bool(self._input_by_folder(path) or ending_of(path, self._source.data.inputs))

    def extra(self, path: str, name: str) -> Extra:
        """From `clip.NAME.npy`, or from the key NAME of `clip.json`."""
        value = self._find(path, (f".{name}.npy",)) or self._json(path).get(name)
        return read_extra(name, value, os.path.dirname(path), self._source)

    def _input_by_folder(self, path: str) -> str | None:
        inputs, root = self._source.data.inputs, self._source.root
        return next((name for name in inputs if is_within(path, attachment_folders(name), root)), None)

    def _is_captioned(self, path: str) -> bool:
        return bool(path in self._source.captioned or self._find(path, CAPTION_SUFFIXES) or self.captions(path))

    def _json(self, path: str) -> dict[str, Any]:
        sidecar = self._find(path, (".json",))
        try:
            values = parse_json(self._text(sidecar), self._source.shown(sidecar)) if sidecar else []
        except UserError as error:
            raise Unusable(str(error)) from None
        return values[0][1] if values and isinstance(values[0][1], dict) else {}

    def _text(self, sidecar: str) -> str:
        try:
            return self._source.text(sidecar, MAX_SIDECAR_BYTES)
        except UserError as error:
            if isinstance(error.__context__, OSError):
                self._source.disk.look_again(os.path.dirname(sidecar))
            raise Unusable(str(error)) from None

    def _find(self, path: str, suffixes: tuple[str, ...]) -> str | None:
        folder, name = os.path.split(path)
        for listing in (self._source.disk.listing(folder), *self._companions(folder, CAPTION_FOLDERS)):
            for start in (name, split_suffix(name)[0]):
                for suffix in suffixes:
                    if found := listing.find(start + suffix):
                        return found
        return None

    def _find_companions(self, folder: str, names: tuple[str, ...]) -> list[Listing]:
        """For `videos/day1`: `videos/day1/NAME` and `NAME/day1`."""
        listing = self._source.disk.listing
        found = [listing(folder).find(name) for name in names]
        above, below = folder, ""
        while os.path.dirname(above) != above and len(above) >= len(self._source.root):
            above, part = os.path.split(above)
            if fold(part) in MEDIA_FOLDERS:
                found += [os.path.join(twin, below) for name in names if (twin := listing(above).find(name))]
            below = os.path.join(part, below)
        return [listing(os.path.normpath(path)) for path in found if path]


def ending_of(path: str, names: Iterable[str]) -> str | None:
    """Which of the attachments `names` a file such as `a.control.mp4` is."""
    stem = split_suffix(path)[0]
    ending = f".{MASK}" if stem.lower().endswith(_MASK_LABEL) else split_suffix(stem)[1]
    return next((name for name in names if ending == f".{name.lower()}"), None)


def _is_clip(path: str) -> bool:
    return split_suffix(path)[1] in CLIP_SUFFIXES
