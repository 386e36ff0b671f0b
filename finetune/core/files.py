"""Writes that a kill or a full disk cannot leave half done."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_IN_USE = (5, 32)  # Windows' codes for "access denied" and "sharing violation"
_PATIENCE_SECONDS = 10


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


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to. It replaces `path` if the block ends well, and is removed otherwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")
