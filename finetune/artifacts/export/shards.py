"""A model as sharded safetensors, written one shard at a time."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from finetune.artifacts.export.lora import save_tensors
from finetune.core.files import rename

SHARD_BYTES = 2 * 10**9  # and so about the most that an export holds in memory
DIFFUSERS_STEM = "diffusion_pytorch_model"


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


def save_shards(names: Iterable[str], value: Callable[[str], Tensor], home: Path, files: WeightFiles) -> dict[str, str]:
    """Write one file, or numbered shards with an index. Returns each tensor's file."""
    shard: dict[str, Tensor] = {}
    numbers: dict[str, int] = {}
    count, held, total = 1, 0, 0
    for name in names:
        tensor = value(name)
        if shard and held + tensor.nbytes > (files.limit or SHARD_BYTES):
            save_tensors(shard, home / str(count))
            shard, count, held = {}, count + 1, 0
        shard[name], numbers[name] = tensor, count
        held, total = held + tensor.nbytes, total + tensor.nbytes
    save_tensors(shard, home / str(count))
    for number in range(1, count + 1):
        rename(home / str(number), home / files.shard(number, count))
    weight_map = {name: files.shard(number, count) for name, number in numbers.items()}
    if count > 1:
        save_index(weight_map, total, home / files.index)
    return weight_map


def save_index(weight_map: Mapping[str, str], size: int, path: Path) -> None:
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    path.write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
