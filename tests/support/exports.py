"""Trained tensors without a training run, and the model that they stand for, computed with no code of the exporter."""

import shutil
from contextlib import chdir, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from finetune import Recipe
from finetune.families import load_family
from finetune.families.configuring import configure_family
from tests.support.variants import as_images


def setup(model, run, overrides=()):
    """A resolved recipe with rank 4 and alpha 16, and its family."""
    recipe = Recipe.model_validate({"output_dir": run, "model": {"path": model}, "lora": {"rank": 4, "alpha": 16}})
    recipe = recipe.with_overrides(overrides)
    family = load_family(recipe.model)
    recipe = recipe.with_defaults(family.defaults())
    configure_family(family, recipe)
    return recipe, family


def run_snippet(folder):
    """Execute the model card's code as a user in that folder would, and return its variables."""
    code = (folder / "README.md").read_text(encoding="utf-8").split("\n```python\n")[1].split("\n```")[0]
    variables = {}
    with chdir(folder), stock_processor() if "Modular" in code else nullcontext():
        exec(code, variables)
    return variables


def stock_processor():
    """Inside this, a modular pipeline loads H3's processor even where torchvision is missing."""
    from diffusers import ComponentSpec
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer
    from transformers.utils import is_torchvision_available

    from tests.support.tiny.h3 import StandInProcessor

    stock_load = ComponentSpec.load

    def load(spec, **options):
        if spec.name != "processor":
            return stock_load(spec, **options)
        place = options.get("pretrained_model_name_or_path", spec.pretrained_model_name_or_path)
        if not Path(place).is_dir():
            place = snapshot_download(place, revision=options.get("revision"), allow_patterns="processor/*")
        folder = Path(place, "processor")
        return StandInProcessor(folder, AutoTokenizer.from_pretrained(folder))

    return nullcontext() if is_torchvision_available() else patch.object(ComponentSpec, "load", load)


def write_card_files(folder, variant):
    """The pictures and clips that the code on the variant's card reads."""
    frames = as_images(variant.frames)
    frames[0].save(folder / "first_frame.png")
    frames[1 % len(frames)].save(folder / "keyframe.png")
    variant.write_prompt_files(folder)
    if "edit_mask" in variant.inputs:
        shutil.copyfile(folder / "control.mp4", folder / "source.mp4")


def random_lora(family, wanted=lambda name: "blocks." in name, seed=0):
    """Rank-4 adapters of the wanted linear layers, as a checkpoint holds them."""
    generator = torch.Generator().manual_seed(seed)
    trained = {}
    for denoiser in family.denoisers:
        with torch.device("meta"):
            model = family.build_denoiser(denoiser.name)
        tensors = trained[denoiser.name] = {}
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and wanted(name):
                tensors[f"{name}.lora_A.weight"] = torch.randn(4, layer.in_features, generator=generator) * 0.1
                tensors[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, 4, generator=generator) * 0.1
    return trained


def true_deltas(tensors, scale=4.0):
    """How each module's weight changes."""
    modules = [name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")]
    return {name: scale * tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"] for name in modules}


def loaded_deltas(model):
    """The same, of a model that a stock loader has patched. Adapters of zeros are left out."""
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "get_delta_weight")}
    deltas = {name: sum(map(layer.get_delta_weight, layer.active_adapters)) for name, layer in layers.items()}
    return {name: delta.detach() for name, delta in deltas.items() if delta.any()}


def assert_same(found, expected):
    assert expected and sorted(found) == sorted(expected)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
