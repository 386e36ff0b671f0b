"""The URLs by which a page reaches the files of a run."""

import os
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from finetune.artifacts.run_folder import RunFolder


class Links:
    """They are relative, so a page that moves together with the run keeps working."""

    def __init__(self, folder: RunFolder, page: Path) -> None:
        self._folder, root = folder, folder.path.resolve()
        try:
            way = Path(os.path.relpath(root, page.parent.resolve())).as_posix()
            self._root = "" if way == "." else f"{_quoted(way)}/"
        except ValueError:  # they are on different drives of Windows
            self._root = f"{root.as_uri()}/"

    def to(self, path: Path) -> str:
        """`path` lies in the run's folder."""
        return self._root + _quoted(path.relative_to(self._folder.path).as_posix()) + ("/" if path.is_dir() else "")

    def recorded(self, name: str) -> str | None:
        """Of a file that a log names. None unless it is in the run's folder."""
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or not (self._folder.path / path).is_file():
            return None
        return self._root + _quoted(str(path))

    def snapshot(self, step: int) -> str | None:
        """The LoRA file of a step, or its folder where it has several."""
        snapshot = self._folder.snapshot(step)
        if not snapshot.is_dir():
            return None
        files = list(snapshot.glob("*.safetensors"))
        return self.to(files[0] if len(files) == 1 else snapshot)


def _quoted(path: str) -> str:
    return quote(path, errors="surrogateescape")
