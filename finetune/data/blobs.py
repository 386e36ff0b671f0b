"""Bytes that have no file of their own, such as a clip inside a parquet row, kept in the cache folder."""

import os
from contextlib import suppress
from pathlib import Path

import xxhash

from finetune.core.files import atomic_file
from finetune.errors import UserError


class BlobStore:
    """Files are named by their content. No name from a dataset ever becomes a path here."""

    def __init__(self, cache_dir: Path) -> None:
        self._cache_dir = cache_dir
        self.folder = os.path.abspath(cache_dir / "unpacked")

    def path(self, digest: str) -> str:
        return os.path.join(self.folder, digest[:2], digest)

    def put(self, data: bytes) -> str:
        digest = xxhash.xxh3_128_hexdigest(data)
        if self.get(digest) is None:
            try:
                with atomic_file(Path(self.path(digest))) as partial:
                    partial.write_bytes(data)
            except OSError as error:
                raise unwritable(self._cache_dir, error) from None
        return digest

    def get(self, digest: str) -> bytes | None:
        """None unless the file is whole."""
        with suppress(FileNotFoundError, NotADirectoryError), open(self.path(digest), "rb") as file:
            if xxhash.xxh3_128_hexdigest(data := file.read()) == digest:
                return data
        return None


def unwritable(cache_dir: Path, error: OSError) -> UserError:
    return UserError(
        f"The cache {cache_dir} cannot be written: {error.strerror}. Make room or set `data.cache_dir`, then run the "
        "same command; finished entries are kept."
    )
