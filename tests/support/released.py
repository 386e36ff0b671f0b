"""The released models as pipelines without weights: each is a tiny one with the released configs."""

import json
import shutil
from importlib import import_module

from tests.support.tiny import VARIANTS

MODULES = {import_module(f"tests.support.tiny.{home.partition(':')[0]}") for home in VARIANTS.values()}
RELEASED = {path: model for module in MODULES for path, model in getattr(module, "RELEASED", {}).items()}


def write_released(path, tiny_model, folder):
    """`path` is a recipe's `model.path`, and `tiny_model` the fixture."""
    model = RELEASED[path]
    shutil.copytree(tiny_model(model.variant), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    denoisers = {one.name: model.transformer for one in folder.glob("transformer*")}
    for name, config in (denoisers | {"vae": model.vae} | model.others).items():
        (folder / name / "config.json").write_text(json.dumps(config), encoding="utf-8")
    for index in folder.glob("*model_index.json"):
        index.write_text(json.dumps(json.loads(index.read_text(encoding="utf-8")) | model.index), encoding="utf-8")
    return folder
