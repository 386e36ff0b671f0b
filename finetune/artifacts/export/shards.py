"""A model as sharded safetensors, written one shard at a time."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import Tensor

from finetune.artifacts.export.lora import save_tensors
from finetune.core.files import rename

SHARD_BYTES = 2 * 10**9  # and so about the most that an export holds in memory


def save_shards(names: Iterable[str], value: Callable[[str], Tensor], home: Path, stem: str) -> None:
    """Write `stem.safetensors`, or numbered shards with an index, as `from_pretrained` expects them."""
    shard: dict[str, Tensor] = {}
    numbers: dict[str, int] = {}
    count, held, total = 1, 0, 0
    for name in names:
        tensor = value(name)
        if shard and held + tensor.nbytes > SHARD_BYTES:
            save_tensors(shard, home / str(count))
            shard, count, held = {}, count + 1, 0
        shard[name], numbers[name] = tensor, count
        held, total = held + tensor.nbytes, total + tensor.nbytes
    if count == 1:
        save_tensors(shard, home / f"{stem}.safetensors")
        return
    save_tensors(shard, home / str(count))
    files = {number: f"{stem}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)}
    for number, file in files.items():
        rename(home / str(number), home / file)
    index = {"metadata": {"total_size": total}, "weight_map": {name: files[number] for name, number in numbers.items()}}
    (home / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
