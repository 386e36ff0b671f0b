"""Writing safetensors: one file, or a model in shards, one shard at a time."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from finetune.core.files import rename
from finetune.weights.source import WEIGHT_STEMS

SHARD_BYTES = 2 * 10**9  # and so about the most that an export holds in memory
DIFFUSERS_STEM = WEIGHT_STEMS["diffusers"]


@dataclass(frozen=True)
class WeightFiles:
    """The names and the size of a model's files, as `from_pretrained` expects them."""

    stem: str = DIFFUSERS_STEM
    variant: str | None = None  # such as "ema"
    limit: int | None = None  # bytes in a shard; by default SHARD_BYTES

    def shard(self, number: int, count: int) -> str:
        position = f"-{number:05d}-of-{count:05d}" if count > 1 else ""
        return f"{self.stem}{self._infix}{position}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.stem}.safetensors.index{self._infix}.json"

    @property
    def _infix(self) -> str:
        return f".{self.variant}" if self.variant else ""


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """The same tensors and metadata give the same bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, path, {"format": "pt", **(metadata or {})})
    if metadata:
        _sort_metadata(path)
    # safetensors leaves a file readable by its owner alone, which would hide it from a ComfyUI under another user.
    with suppress(OSError):  # not every disk has permissions
        path.chmod(path.parent.stat().st_mode & 0o666)


def _sort_metadata(path: Path) -> None:
    """safetensors writes it in another order each time."""
    with path.open("rb+") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= length
        file.seek(8)
        file.write(text.ljust(length))


def save_shards(
    names: Iterable[str], value: Callable[[str], Tensor], folder: Path, files: WeightFiles
) -> dict[str, str]:
    """Write one file, or numbered shards with an index. Returns each tensor's file."""
    shard: dict[str, Tensor] = {}
    numbers: dict[str, int] = {}
    count, held, total = 1, 0, 0
    for name in names:
        tensor = value(name)
        if shard and held + tensor.nbytes > (files.limit or SHARD_BYTES):
            save_tensors(shard, folder / str(count))
            shard, count, held = {}, count + 1, 0
        shard[name], numbers[name] = tensor, count
        held, total = held + tensor.nbytes, total + tensor.nbytes
    save_tensors(shard, folder / str(count))
    for number in range(1, count + 1):
        rename(folder / str(number), folder / files.shard(number, count))
    weight_map = {name: files.shard(number, count) for name, number in numbers.items()}
    if count > 1:
        save_index(weight_map, total, folder / files.index)
    return weight_map


def save_index(weight_map: Mapping[str, str], size: int, path: Path) -> None:
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    path.write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
