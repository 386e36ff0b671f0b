"""Reading safetensors files a piece at a time."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import prod
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from finetune.errors import UserError


@dataclass(frozen=True)
class _Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str


class SafetensorsWeights:
    """The tensors of one or more files. Names that contain a word of `ignore` are left out."""

    def __init__(self, files: Iterable[Path], ignore: Collection[str] = ()) -> None:
        self.files = tuple(files)
        entries = {name: entry for file in self.files for name, entry in _read_header(file).items()}
        self._entries = {name: entry for name, entry in entries.items() if not any(word in name for word in ignore)}

    def keys(self) -> Collection[str]:
        return self._entries.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entries[name].shape

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        # Pages of a mapped file count against the process for as long as any view of it lives, hence the copy.
        with safe_open(self._entries[name].file, framework="pt") as file:
            return (file.get_slice(name)[part] if part else file.get_tensor(name)).clone()

    def elements(self) -> dict[str, int]:
        """How many numbers are stored in each dtype, under its safetensors name, such as `BF16`."""
        counts: dict[str, int] = {}
        for entry in self._entries.values():
            counts[entry.dtype] = counts.get(entry.dtype, 0) + prod(entry.shape)
        return counts


def _read_header(path: Path) -> dict[str, _Entry]:
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            slices = {name: file.get_slice(name) for name in names}
            return {name: _Entry(path, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}). Download it again; a git clone needs `git lfs pull`."
        ) from None
