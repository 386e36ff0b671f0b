"""A whole pipeline for `from_pretrained`: the trained denoisers, and copies of the other components."""

import json
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.artifacts.checkpoint import TrainedTensors
from finetune.artifacts.export.check import ExportMismatch, check_model, digest
from finetune.artifacts.export.shards import DIFFUSERS_STEM, WeightFiles, save_index, save_shards, save_tensors
from finetune.config.model import LoraSettings
from finetune.families.base import Family
from finetune.families.parts.schedule import Student
from finetune.models.skeleton import skeleton
from finetune.weights.index import INDEX, as_modular
from finetune.weights.lora import Adapters
from finetune.weights.lora.arithmetic import adapters_of, merge_adapter_, without_adapters
from finetune.weights.lora.locate import ADDED_FILE
from finetune.weights.source import WEIGHT_STEMS, ModelSource


def write_pipeline(folder: Path, family: Family, trained: TrainedTensors, lora: LoraSettings | None) -> None:
    """With `lora`, its adapters are merged into the weights."""
    for name in family.source.components:
        if name not in trained:
            copy_component(family.source, name, folder / name)
        elif lora is None:
            _write_denoiser(family, name, trained[name], {}, folder / name)
        else:
            adapters = adapters_of(trained[name], lora.scale)
            _write_denoiser(family, name, without_adapters(trained[name]), adapters, folder / name)
    write_index(family.source, folder)
    write_student_scheduler(folder, family.student)


def write_student_scheduler(folder: Path, student: Student | None) -> None:
    """In a distilled model's export, the scheduler that samples it as it was trained. A pipeline's own is replaced."""
    if student is None:
        return
    scheduler = student.stock_scheduler()
    (folder / "scheduler").mkdir(exist_ok=True)
    write_config(json.loads(scheduler.to_json_string()), folder / "scheduler" / scheduler.config_name)
    if (folder / INDEX).exists():
        index = json.loads((folder / INDEX).read_bytes())
        write_config(index | {"scheduler": ["diffusers", type(scheduler).__name__]}, folder / INDEX)


def write_model(
    folder: Path,
    stock_class: Any,
    config: Mapping[str, Any],
    names: Iterable[str],
    value: Callable[[str], Tensor],
    *,
    added: Collection[str] = (),
    files: WeightFiles = WeightFiles(),  # noqa: B008
) -> None:
    """Write a diffusers model, asking once for the `value` of each of its `names`, and read it back.

    The `added` tensors, which the stock class does not have, go into a file of their own.
    """
    digests, sizes = {}, []

    def noted(name: str) -> Tensor:
        tensor = value(name)
        digests[name] = digest(tensor)
        sizes.append(tensor.nbytes)
        return tensor

    weight_map = save_shards(names, noted, folder, files)
    if files.stem != DIFFUSERS_STEM:  # an index leads diffusers to files of any name
        save_index(weight_map, sum(sizes), folder / replace(files, stem=DIFFUSERS_STEM).index)
    write_config({**config, "_class_name": stock_class.__name__}, folder / "config.json")
    check_model(folder, stock_class, digests, files.variant)
    if added:
        save_tensors({name: value(name) for name in added}, folder / ADDED_FILE)


def copy_component(source: ModelSource, name: str, folder: Path) -> None:
    original = source.location(name)
    folder.mkdir()
    if source.library(name) not in WEIGHT_STEMS:
        # Such as a safety checker. It stays in the pipeline, with whatever files the base model has for it.
        for file in filter(Path.is_file, original.rglob("*")):
            copy = folder / file.relative_to(original)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)  # `copytree` would fail on a disk that keeps no permissions or dates
    elif source.has_stock_files(name):
        for file in (*source.files(name), *original.glob(ADDED_FILE)):
            shutil.copyfile(file, folder / file.name)
    else:
        weights = source.weights(name)
        save_shards(weights.keys(), weights.read, folder, WeightFiles(WEIGHT_STEMS[source.library(name)]))
        shutil.copyfile(original / "config.json", folder / "config.json")
    if name in source.amended:
        config = folder / getattr(source.component_class(name), "config_name", "config.json")
        write_config(json.loads(config.read_bytes()) | source.amended[name], config)


def write_index(source: ModelSource, folder: Path) -> None:
    write_config(as_modular(source.index) if source.is_modular else source.index, folder / source.index_name)


def stored_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without diffusers' notes on where a config came from. One of them makes `from_config` ignore later changes."""
    return {key: value for key, value in values.items() if key not in ("_name_or_path", "_use_default_values")}


def _write_denoiser(family: Family, name: str, tensors: Mapping[str, Tensor], adapters: Adapters, folder: Path) -> None:
    """What training changed is stored in fp32, since bf16 would round small updates away. The rest keeps its dtype."""
    model, base = skeleton(family, name), family.weights(name)
    pretrained, replaced = set(base.keys()), set(tensors)
    names = [key for key in model.state_dict() if key in pretrained]
    merged = {f"{module}.weight": pair for module, pair in adapters.items()}
    if strays := sorted(merged.keys() - pretrained):
        raise ExportMismatch(f"the model has no {strays[0]} to merge an adapter into")

    def value(key: str) -> Tensor:
        if key in merged:
            return merge_adapter_(base.read(key).float(), *merged[key])
        return tensors[key] if key in replaced else base.read(key)

    # The built model's config, for what the family set in it.
    config = {**family.source.config(name), **getattr(model, "config", {})}
    write_model(folder, family.source.component_class(name), config, names, value, added=sorted(replaced - set(names)))


def write_config(values: Mapping[str, Any], path: Path) -> None:
    text = json.dumps(stored_config(values), indent=2, sort_keys=True)
    path.write_text(text + "\n", encoding="utf-8", newline="\n")
