"""What the cache folder remembers about files, so that an unchanged file is not read again."""

import json
import os
import shutil
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import xxhash

from finetune import __version__
from finetune.core.files import write_text
from finetune.data.blobs import unwritable

INDEX_VERSION = 1
FAILURES = "failures"  # the index of the keys whose frames could not be had
SCANS, FILLED = "scans", "filled"  # what lets a start skip the scan of the sources, and the search for missing entries
_MAX_PAGES = 64
_SAVE_EVERY_SECONDS = 30
# Often beside the data, never part of it, and different at every start.
_NEVER_DATA = (".log", ".out", ".err", ".yaml", ".yml", ".py", ".sh", ".ipynb")


def key_of(*parts: Any) -> str:
    """A name for some JSON values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


@cache
def code_digest() -> str:
    """Of this package, so that nothing that an older version of it concluded is taken for granted."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return key_of(__version__, [xxhash.xxh3_128_hexdigest(source.read_bytes()) for source in sources])


def index_folder(cache_dir: Path, name: str) -> Path:
    return cache_dir / "index" / name


def forget_checks(cache_dir: Path) -> None:
    """Make the next start look at every file and entry, even with `data.frozen`."""
    for name in (SCANS, FILLED):
        shutil.rmtree(index_folder(cache_dir, name), ignore_errors=True)


def stamp_of(path: str | Path) -> str:
    """Changes when the file does, even if a tool puts its size and modification time back."""
    status = os.stat(path)
    # A file system that counts whole seconds cannot tell a fresh file from its next version, so none matches.
    unsettled = status.st_mtime_ns % 10**9 == 0 and abs(time.time() - status.st_mtime) < 2
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {uuid.uuid4().hex if unsettled else ''}"


def folder_stamp(folder: str) -> str:
    """Changes when a file directly in the folder does, and when a file or a subfolder comes or goes."""
    total = 0  # a sum needs no order, and so no list of a million names
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.endswith(_NEVER_DATA):
                    total += xxhash.xxh3_128_intdigest(_describe(entry).encode(errors="surrogatepass"))
    except (OSError, ValueError) as error:
        return type(error).__name__
    return f"{total:x}"


def _describe(entry: os.DirEntry[str]) -> str:
    try:
        return f"{entry.name}/" if entry.is_dir() else f"{entry.name}/{stamp_of(entry.path)}"
    except OSError:  # such as a link to nothing
        return entry.name


class FileIndex:
    """A mapping of JSON values on disk, which any number of processes extend without a lock.

    Each save is a new page, written atomically; later pages win. Losing a page only costs the work of redoing it.
    """

    def __init__(self, cache_dir: Path, name: str, *, load: bool = True) -> None:
        self._folder = index_folder(cache_dir, name)
        self._known: dict[str, Any] = {}
        self._new: dict[str, Any] = {}
        self._pages: list[Path] = []
        self._saved_at = time.monotonic()
        if load:
            self._load()

    def _load(self) -> None:
        for page in sorted(self._folder.glob("[0-9]*.json")):
            with suppress(OSError, ValueError, KeyError, TypeError):
                stored = json.loads(page.read_bytes())
                if stored["version"] == INDEX_VERSION:
                    self._known.update(stored["items"])
                    self._pages.append(page)

    def get(self, key: str, stamp: str = "") -> Any:
        """What was put under `key` with this stamp, or None."""
        found = self._known.get(key)
        return found[1] if found and found[0] == stamp else None

    def put(self, key: str, value: Any, stamp: str = "") -> None:
        self._known[key] = self._new[key] = (stamp, value)
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.save()

    def save(self) -> None:
        merge = len(self._pages) > _MAX_PAGES
        if self._new or merge:
            page = self._folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.json"
            try:
                write_text(page, json.dumps({"version": INDEX_VERSION, "items": self._known if merge else self._new}))
            except OSError as error:
                raise unwritable(self._folder.parents[1], error) from None
        while merge and self._pages:
            with suppress(OSError):
                self._pages.pop().unlink()
        self._new, self._saved_at = {}, time.monotonic()

    def __len__(self) -> int:
        return len(self._known)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.save()
