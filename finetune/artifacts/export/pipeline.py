"""A whole pipeline for `from_pretrained`: the trained denoisers, and copies of the other components."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.artifacts.export.check import ExportMismatch, check_denoiser
from finetune.artifacts.export.lora import Trained, adapters_of, beside_adapters, save_tensors
from finetune.artifacts.export.shards import save_shards
from finetune.artifacts.lora_import import Adapters
from finetune.artifacts.lora_import.locate import ADDED_FILE
from finetune.artifacts.skeleton import skeleton
from finetune.config.model import LoraSettings
from finetune.families.base import DiffusersFamily
from finetune.families.single_file import SingleFileSource
from finetune.families.source import INDEX, ModelSource

_STEMS = {"diffusers": "diffusion_pytorch_model", "transformers": "model"}  # of each library's weight files


def write_pipeline(folder: Path, family: DiffusersFamily, trained: Trained, lora: LoraSettings | None) -> None:
    """With `lora`, its adapters are merged into the weights."""
    source = family.source
    for name in source.components:
        (folder / name).mkdir()
        if name not in trained:
            _copy_component(source, name, folder / name)
        elif lora is None:
            _write_denoiser(family, name, trained[name], {}, folder / name)
        else:
            adapters = adapters_of(trained[name], lora.scale)
            _write_denoiser(family, name, beside_adapters(trained[name]), adapters, folder / name)
    _write_config(source.index, folder / INDEX)


def _write_denoiser(
    family: DiffusersFamily, name: str, tensors: Mapping[str, Tensor], adapters: Adapters, home: Path
) -> None:
    """What training changed is stored in fp32, since bf16 would round small updates away. The rest keeps its dtype."""
    model, base = skeleton(family, name), family.weights(name)
    pretrained, replaced = set(base.keys()), set(tensors)
    names = [key for key in model.state_dict() if key in pretrained]
    merged = {f"{module}.weight": pair for module, pair in adapters.items()}
    if strays := sorted(merged.keys() - pretrained):
        raise ExportMismatch(f"the model has no {strays[0]} to merge an adapter into")

    def value(key: str) -> Tensor:
        if key in merged:
            down, up = merged[key]
            return base.read(key).float().addmm_(up, down)
        return tensors[key] if key in replaced else base.read(key)

    save_shards(names, value, home, _STEMS["diffusers"])
    # The built model's config, for what the family set in it; under the stock name, whatever the family's subclass.
    config = {**family.source.config(name), **getattr(model, "config", {}), "_class_name": family.source.index[name][1]}
    _write_config(config, home / "config.json")
    check_denoiser(home, family.source.component_class(name), (replaced & pretrained) | merged.keys(), value)
    if added := sorted(replaced - pretrained):
        save_tensors({key: tensors[key] for key in added}, home / ADDED_FILE)


def _copy_component(source: ModelSource, name: str, home: Path) -> None:
    if source.index[name][0] not in _STEMS:
        # Such as a safety checker. It stays in the pipeline, with whatever files the base model has for it.
        for file in filter(Path.is_file, (source.folder / name).rglob("*")):
            copy = home / file.relative_to(source.folder / name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)  # `copytree` would fail on a disk that keeps no permissions or dates
        return
    if isinstance(source, SingleFileSource) and name in source.replaced:
        weights, stem = source.weights(name), _STEMS[source.index[name][0]]
        save_shards(weights.keys(), weights.read, home, stem)
        shutil.copyfile(source.folder / name / "config.json", home / "config.json")
        return
    for file in source.files(name):
        shutil.copyfile(file, home / file.name)


def _write_config(values: Mapping[str, Any], path: Path) -> None:
    kept = {key: value for key, value in values.items() if key not in ("_name_or_path", "_use_default_values")}
    path.write_text(json.dumps(kept, indent=2, sort_keys=True) + "\n", encoding="utf-8", newline="\n")
