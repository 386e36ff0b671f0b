"""Putting a finished folder in its place, so that a kill leaves no half of it and nothing earlier is lost."""

import filecmp
import itertools
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from finetune.artifacts.export.manifest import MANIFEST_FILE, Manifest, file_sizes
from finetune.core.files import rename
from finetune.errors import UserError

log = logging.getLogger(__name__)

_PARTIAL = ".partial-export"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty hidden folder on the disk of `folder`. Whatever is still in it at the end is removed."""
    home = (folder if _is_empty(folder) else folder.parent) / f".{uuid.uuid4().hex[:12]}{_PARTIAL}"
    home.mkdir(parents=True)
    try:
        with FileLock(home / "lock"):
            (home / "new").mkdir()
            _sweep(home)
            yield home / "new"
    finally:
        shutil.rmtree(home, ignore_errors=True)


def _sweep(own: Path) -> None:
    """Remove what killed exports left behind, which can be tens of gigabytes. A live one holds its lock."""
    for home in own.parent.glob(f".*{_PARTIAL}"):
        with suppress(OSError):  # filelock's Timeout is one
            if home != own and any(child.is_dir() for child in home.iterdir()):
                with FileLock(home / "lock", timeout=0):
                    pass
                shutil.rmtree(home)


def earlier_export(folder: Path) -> Manifest | None:
    """The export that `folder` holds; None if it is missing or empty. Anything else there is refused."""
    if not folder.exists() or _is_empty(folder):
        return None
    manifest = Manifest.read(folder)
    if manifest is None:
        raise UserError(
            f"{folder} already exists and is not one of reeltune's exports, so it is left as it is. "
            "Move it away, or choose a new folder with `finetune export RUN_DIR --output DIR`."
        )
    return manifest


def place_export(new: Path, folder: Path, manifest: Manifest) -> None:
    _flush(new)
    earlier = earlier_export(folder)
    if earlier is None:
        _fill(new, folder)
    elif earlier.label == manifest.label and earlier.files == file_sizes(folder) and _same_weights(new, folder):
        _swap(new, folder, new.with_name("old"))
    else:
        _set_aside(new, folder, f"{folder.name}-{earlier.label}")


def place_snapshot(new: Path, folder: Path) -> None:
    """A step is saved twice when a run resumes from before it. If it came out otherwise, both are kept."""
    _flush(new)
    if not folder.exists() or _is_empty(folder):
        _fill(new, folder)
    elif not _same_weights(new, folder):
        _set_aside(new, folder, f"earlier-{folder.name}")


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and all(child.name.endswith(_PARTIAL) for child in folder.iterdir())


def _fill(new: Path, folder: Path) -> None:
    if not folder.exists():
        rename(new, folder)
        return
    # The user's own empty folder may be a mount point or the working directory, so it is kept.
    for child in sorted(new.iterdir(), key=lambda child: child.name == MANIFEST_FILE):
        rename(child, folder / child.name)


def _flush(folder: Path) -> None:
    for name in file_sizes(folder):
        with (folder / name).open("rb+") as file:
            os.fsync(file.fileno())


def _same_weights(one: Path, other: Path) -> bool:
    names, others = ([name for name in file_sizes(folder) if name.endswith(".safetensors")] for folder in (one, other))
    return names == others and all(filecmp.cmp(one / name, other / name, shallow=False) for name in names)


def _set_aside(new: Path, folder: Path, name: str) -> None:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    aside = next(path for path in map(folder.with_name, names) if not path.exists())
    _swap(new, folder, aside)
    log.warning("What %s held before is now in %s.", folder, aside)


def _swap(new: Path, folder: Path, aside: Path) -> None:
    rename(folder, aside)
    try:
        rename(new, folder)
    except BaseException:
        rename(aside, folder)
        raise
