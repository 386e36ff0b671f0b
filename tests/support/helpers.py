"""LoRA files for `model.helpers`, and the pipelines that they stand for, merged by no code of the trainer."""

import shutil

from safetensors.torch import load_file, save_file

from finetune.engine.resolve import resolve
from tests.support.exports import random_lora, true_deltas


def write_helper(recipe, folder, wanted=lambda name: True, seed=0):
    """A random LoRA of the wanted linear layers, for every expert. Returns its folder, and its change to each."""
    _, family = resolve(recipe.with_overrides({"model.experts": "both"}))
    lora = random_lora(family, wanted, seed)
    for one in family.denoisers:
        (home := folder / (one.label or "")).mkdir(parents=True, exist_ok=True)
        save_file({f"transformer.{key}": value for key, value in lora[one.name].items()}, home / "helper.safetensors")
    return folder, {name: true_deltas(tensors, 1.0) for name, tensors in lora.items()}


def merged_model(recipe, folder, *helpers):
    """A copy of the recipe's pipeline, with each of these (changes, strength) added to its weights."""
    shutil.copytree(recipe.model.path, folder)
    source = resolve(recipe)[1].source
    for changes, strength in helpers:
        for denoiser, deltas in changes.items():
            (file,) = (folder / source.subfolder(denoiser)).glob("*.safetensors")
            weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
            for layer, delta in deltas.items():
                weights[f"{layer}.weight"] += strength * delta
            save_file(weights, file, {"format": "pt"})
    return folder
