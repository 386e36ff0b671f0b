"""One entry of `data.sources` while it is read: what the readers of all formats share."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from finetune.config.data import DataSettings, SourceSettings, attachment_folders, plain
from finetune.config.text import decode
from finetune.data.blobs import BlobStore
from finetune.data.media.facts import Location
from finetune.data.sources.disk import Disk, outer_starts
from finetune.data.sources.record import MAX_CAPTION, Unusable
from finetune.errors import UserError

MAX_MANIFEST_BYTES = 1 << 31
MAX_SIDECAR_BYTES = 1 << 24
_ENCODING_REMEDY = "Save it as UTF-8, or set `data.encoding`, such as cp1251 or shift_jis."


class Source:
    """`root` is where the source lies on this machine; users know it as `settings.path`."""

    def __init__(
        self, settings: SourceSettings, data: DataSettings, root: str, cache_dir: Path, output_dir: Path
    ) -> None:
        self.settings, self.data, self.root, self.cache_dir = settings, data, root, cache_dir
        self.encoding = settings.encoding or data.encoding
        self.default_caption = data.default_caption_of(settings)
        self.attachments = list(data.attachments)
        self.columns = settings.columns.names(data.inputs)  # for each role, the plain names of its column
        taken = {*map(plain, data.extras), *(name for names in self.columns.values() for name in names)}
        self.selectors = settings.columns.selectors(taken)  # the same for the frame range, the crop and `skip`
        self.known_columns = taken.union(*self.selectors.values())
        folders = [folder for name in self.attachments for folder in attachment_folders(name)]
        self.disk = Disk(excluded=[str(output_dir), str(cache_dir)], unsearched=folders)
        self.blobs = BlobStore(cache_dir)
        self.notices: dict[str, list[str]] = {}  # something to know, and the files that it is true of
        self.passed_over: dict[str, UserError] = {}  # files that looked like manifests, and why they are none
        self.captioned: set[str] = set()  # files that a table captions, which are then samples themselves
        self.unused: set[str] = set()  # files of which a notice says so already
        self.opened: set[str] = set()  # the text files that were read
        self.has_splits = False
        self.takes_prompts = False  # whether captions without files are samples, as they are in distillation
        typed = os.path.normpath(settings.path)
        if os.path.isfile(root):
            self.root, typed = os.path.dirname(root), os.path.dirname(typed)
        self._prefix, self._typed = os.path.join(self.root, ""), "" if typed == "." else typed

    def shown(self, path: str) -> str:
        """A path as users would type it. Bytes of a name that are not text are spelt out, so that it can be printed."""
        if path == self.root or path.startswith(self._prefix):
            path = os.path.join(self._typed, path[len(self._prefix) :]).rstrip(os.sep) or "."
        elif not os.path.isabs(self._typed) and path.startswith(here := os.path.join(os.getcwd(), "")):
            path = path[len(here) :]  # such as the footage beside a prepared table
        return path if path.isascii() else path.encode(errors="backslashreplace").decode()

    def notice(self, what: str, path: str) -> None:
        self.notices.setdefault(what, []).append(self.shown(path))

    def add_notices(self, notices: Mapping[str, list[str]]) -> None:
        """Their paths are as users know them already."""
        for what, paths in notices.items():
            self.notices.setdefault(what, []).extend(paths)

    @contextmanager
    def holding_notices(self) -> Iterator[dict[str, list[str]]]:
        """Collect the notices that are given meanwhile, for the caller to add or to drop."""
        earlier, self.notices = self.notices, {}
        try:
            yield self.notices
        finally:
            self.notices = earlier

    def set_aside(self, why: str, path: str) -> None:
        self.unused.add(path)
        self.notice(why, path)

    def notice_if_outside(self, path: str, start: str | None, base: str) -> None:
        if start in outer_starts(base):
            self.notice(f"not in {self.shown(base)}, so taken from {start}; check that these are the ones meant", path)

    def unpack(self, data: bytes) -> Location:
        return Location(self.blobs.path(self.blobs.put(data)))

    def text(self, path: str, limit: int = MAX_MANIFEST_BYTES) -> str:
        self.opened.add(path)
        try:
            if not os.path.isfile(path):
                raise UserError(f"{self.shown(path)} is not a file that can be read.")
            with open(path, "rb", buffering=0) as file:
                check_size(self.shown(path), os.fstat(file.fileno()).st_size, limit)
                return self.decode(file.read(), path)
        except OSError as error:
            raise UserError(f"{self.shown(path)} cannot be read: {error.strerror}.") from None

    def decode(self, data: bytes, path: str) -> str:
        text, notice = decode(data, self.shown(path), encoding=self.encoding, remedy=_ENCODING_REMEDY)
        if notice:
            self.notice(notice if self.encoding else f"{notice}; `data.encoding` sets another", path)
        return text


def check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(f"{name} is over the limit of {limit >> 20:,} MB. Split it, or shorten it.")


def clean_caption(caption: str) -> str:
    """Without padding, and without the line ends and no-break spaces that editors and spreadsheets put in."""
    if len(caption) > MAX_CAPTION:
        raise Unusable(f"its caption is over the limit of {MAX_CAPTION:,} characters")
    try:
        caption.encode()
    except UnicodeEncodeError:
        raise Unusable("its caption holds half of a Unicode character; type it again") from None
    return caption.replace("\r\n", "\n").replace("\xa0", " ").replace("\0", "").strip()
