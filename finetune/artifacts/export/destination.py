"""Putting a finished folder in its place, so that a kill leaves no half of it and nothing earlier is lost."""

import errno
import filecmp
import itertools
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from finetune.artifacts.export.manifest import MANIFEST_FILE, Manifest, file_sizes
from finetune.core.files import flush, is_utf8, rename, utf8_alias
from finetune.errors import UserError

log = logging.getLogger(__name__)

_PARTIAL = ".partial-export"
_EARLIER = "earlier-"
# What follows the stem in the name of a weight file, a shard or an index. A variant's name may stand in either place.
_WEIGHTS = re.compile(r"(\.[^.]+?)?(?:-\d{5}-of-\d{5})?\.(?:safetensors|bin)(?:\.index(\.[^.]+)?\.json)?")


@contextmanager
def new_export(folder: str | Path, manifest: Manifest) -> Iterator[Path]:
    """An empty folder to write to. If the block ends well, it gets the manifest and becomes `folder`."""
    target = Path(folder).expanduser().resolve()
    earlier_export(target)  # refuses before the work is done
    with staging(target) as new:
        with utf8_alias(new) as alias:
            yield alias
        manifest.write(new)
        place_export(new, target)
    if not is_utf8(target):
        log.warning("The path %s is not UTF-8, so safetensors opens no file there. Move the export to load it.", target)


@contextmanager
def overwriting(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty folder to write to. If the block ends well, its files replace their namesakes in `folder`.

    So does `save_pretrained`. Other files stay, but for an earlier save's shards, which would be loaded first.
    """
    target = Path(folder).expanduser().resolve()
    with staging(target, inside=True) as new:
        with utf8_alias(new) as alias:
            yield alias
        _flush(new)
        files = {target / name: new / name for name in file_sizes(new)}
        replaced = {_weights_of(file) for file in files} - {None}
        for file, written in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            rename(written, file)
        for parent in {file.parent for file in files}:
            for file in parent.iterdir():
                if file not in files and _weights_of(file) in replaced:
                    file.unlink(missing_ok=True)


@contextmanager
def explaining_failure(folder: str | os.PathLike[str], remedy: str) -> Iterator[None]:
    """Report a failure to write with its cause. safetensors gives the cause only as text."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
        advice = f"Free some space. {remedy}" if full else remedy
        raise UserError(f"The export to {folder} failed: {error}. {advice}") from None


@contextmanager
def staging(folder: Path, *, inside: bool = False) -> Iterator[Path]:
    """An empty hidden folder on the disk of `folder`. Whatever is still in it at the end is removed.

    It lies beside `folder` if it can take that one's place, and otherwise inside.
    """
    inside = inside or (folder.is_dir() and (_is_empty(folder) or not _is_replaceable(folder)))
    hidden = (folder if inside else folder.parent) / _hidden_name()
    hidden.mkdir(parents=True)
    try:
        with ExitStack() as stack:
            with suppress(OSError):  # a disk without locks is never swept, so it needs none
                stack.enter_context(FileLock(hidden / "lock"))
            (hidden / "new").mkdir()
            _sweep(hidden)
            yield hidden / "new"
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def earlier_export(folder: Path) -> Manifest | None:
    """The export that `folder` holds; None if it is missing or empty. Anything else there is refused."""
    if not folder.exists() or _is_empty(folder):
        return None
    manifest = Manifest.read(folder)
    if manifest is None:
        raise UserError(
            f"{folder} already exists and is not one of reeltune's exports, so it is left as it is. "
            "Move it away, or choose a new folder for the output."
        )
    return manifest


def place_export(new: Path, folder: Path) -> None:
    """An earlier export that differs in any byte may hold someone's edits, so it is kept."""
    _flush(new)
    earlier = earlier_export(folder)
    if earlier is None:
        _fill(new, folder)
    elif not _same_files(new, folder):
        _set_aside(new, folder, beside=f"{folder.name}-{earlier.label}", inside=_EARLIER + earlier.label)


def place_snapshot(new: Path, folder: Path) -> None:
    """A step is saved twice when a run resumes from before it. If it came out otherwise, both are kept."""
    _flush(new)
    if not folder.exists() or _is_empty(folder):
        _fill(new, folder)
    elif not _same_files(new, folder, ".safetensors"):
        _set_aside(new, folder, beside=_EARLIER + folder.name, inside=_EARLIER + folder.name)


def _weights_of(file: Path) -> tuple[Path, str | None] | None:
    """The stem and the variant of the weights that the file is a part of, if it is one."""
    stem = re.split(r"[.-]", file.name)[0]
    match = _WEIGHTS.fullmatch(file.name, len(stem))
    return (file.parent / stem, match[1] or match[2]) if match else None


def _hidden_name() -> str:
    return f".{uuid.uuid4().hex[:12]}{_PARTIAL}"


def _is_replaceable(folder: Path) -> bool:
    """False for the working directory, a mount point, or a folder whose parent is read-only.

    Only a trial shows a bind mount: nothing can be renamed out of one.
    """
    if folder.samefile("."):
        return False
    probe = folder / _hidden_name()
    try:
        probe.mkdir()
    except OSError:
        return not folder.is_mount()
    try:
        probe = rename(probe, folder.parent / probe.name)
    except OSError:
        return False
    finally:
        shutil.rmtree(probe, ignore_errors=True)
    return True


def _sweep(own: Path) -> None:
    """Remove what killed exports left behind, which can be tens of gigabytes. A live one holds its lock."""
    for hidden in own.parent.glob(f".*{_PARTIAL}"):
        with suppress(OSError):  # filelock's Timeout is one
            if hidden != own and any(child.is_dir() for child in hidden.iterdir()):
                with FileLock(hidden / "lock", timeout=0):
                    pass
                shutil.rmtree(hidden)


def _contents(folder: Path) -> list[Path]:
    """What the folder holds for itself, with the manifest last. A fresh volume comes with `lost+found`."""

    def is_other(child: Path) -> bool:
        set_aside = child.name.startswith(_EARLIER) and (child / MANIFEST_FILE).exists()
        return set_aside or child.name.endswith(_PARTIAL) or child.name == "lost+found"

    children = (child for child in folder.iterdir() if not is_other(child))
    return sorted(children, key=lambda child: child.name == MANIFEST_FILE)


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and not _contents(folder)


def _fill(new: Path, folder: Path) -> None:
    if not folder.exists():
        rename(new, folder)
        return
    # The user's own empty folder may be a mount point or the working directory, so it is kept.
    _rename_all([(child, folder / child.name) for child in _contents(new)])


def _flush(folder: Path) -> None:
    for name in file_sizes(folder):
        flush(folder / name)


def _same_files(one: Path, other: Path, suffix: str = "") -> bool:
    def names(folder: Path) -> set[Path]:
        paths = (path for child in _contents(folder) for path in (child, *child.rglob("*")))
        return {path.relative_to(folder) for path in paths if path.is_file() and path.name.endswith(suffix)}

    files = names(one)
    return files == names(other) and all(filecmp.cmp(one / name, other / name, shallow=False) for name in files)


def _set_aside(new: Path, folder: Path, *, beside: str, inside: str) -> None:
    """Put `new` in the place of `folder`, whose contents get one of the two names."""
    if new.is_relative_to(folder):
        aside = free_path(folder / inside)
        moves = [(child, aside / child.name) for child in reversed(_contents(folder))]
        aside.mkdir()
        try:
            _rename_all(moves + [(child, folder / child.name) for child in _contents(new)])
        finally:
            with suppress(OSError):
                aside.rmdir()  # it is empty only after a failure
    else:
        aside = free_path(folder.with_name(beside))
        _rename_all([(folder, aside), (new, folder)])
    log.warning("What %s held before is now in %s.", folder, aside)


def free_path(wanted: Path) -> Path:
    """`wanted`, or if that is taken, the same with the first number that is not."""
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if not path.exists())


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    """Make all the moves, or undo those that were made."""
    with ExitStack() as undo:
        for source, target in moves:
            rename(source, target)
            undo.callback(rename, target, source)
        undo.pop_all()
