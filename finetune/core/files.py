"""Writes that a kill or a full disk cannot leave half done."""

import errno
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_IN_USE = (5, 32)  # Windows' codes for "access denied" and "sharing violation"
_PATIENCE_SECONDS = 10
_NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def rename(source: Path, target: Path) -> Path:
    """Rename a file or folder, replacing a file. Windows refuses while a virus scanner or a reader has it open."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return source.replace(target)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def flush(path: Path) -> None:
    """Wait until the file is on the disk. Some network and bucket mounts do not offer that, which is no failure."""
    with path.open("rb+") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _NOT_OFFERED:
                raise


@contextmanager
def utf8_alias(folder: Path) -> Iterator[Path]:
    """The folder, or a link to it if its path is not UTF-8. safetensors opens no file under such a path."""
    if is_utf8(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        link = Path(links, "folder")
        link.symlink_to(folder.absolute(), target_is_directory=True)
        yield link


def is_utf8(path: Path) -> bool:
    return str(path).encode(errors="replace").decode() == str(path)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to. It replaces `path` if the block ends well, and is removed otherwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield partial
        flush(partial)
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """The text may quote a file name that is not UTF-8. Its stray bytes are escaped."""
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
