"""Every bundled recipe, on its model at the released size. The models have no weights: they live on the meta device."""

import json
import shutil
from fnmatch import filter as matching
from functools import cache
from importlib import import_module

import pytest
import torch

from finetune import Recipe
from finetune.artifacts.skeleton import skeleton
from finetune.config.bundled import bundled_recipes
from finetune.data.buckets import choose_bucket, source_buckets
from finetune.engine.denoisers import set_dtypes
from finetune.engine.memory.quantize import stored_bytes
from finetune.engine.resolve import resolve
from finetune.families import load_family
from tests.support.tiny import VARIANTS

MODULES = {import_module(f"tests.support.tiny.{home.partition(':')[0]}") for home in VARIANTS.values()}
RELEASED = {path: model for module in MODULES for path, model in getattr(module, "RELEASED", {}).items()}


@pytest.fixture(scope="module")
def released_folder(tiny_model, tmp_path_factory):
    @cache
    def folder(path):
        model, copy = RELEASED[path], tmp_path_factory.mktemp("released") / "model"
        shutil.copytree(tiny_model(model.variant), copy, ignore=shutil.ignore_patterns("*.safetensors"))
        for name, config in (
            ("vae", model.vae),
            ("transformer", model.transformer),
            ("transformer_2", model.transformer),
        ):
            if (copy / name).exists():
                (copy / name / "config.json").write_text(json.dumps(config), encoding="utf-8")
        return copy

    return folder


@cache
def module_kinds(folder, name):
    with torch.device("meta"):
        model = load_family(Recipe(output_dir="unused", model={"path": folder}).model).build_denoiser(name)
    return {name: type(module) for name, module in model.named_modules()}, sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("name", sorted(bundled_recipes()))
def test_a_bundled_recipe_fits_its_released_model(name, released_folder):
    assert bundled_recipes()[name].read_text(encoding="utf-8").startswith("# ")
    recipe = Recipe.load(name)
    assert (recipe.output_dir.name, recipe.data.sources, recipe.lora is None) == (name, [], name.endswith("-full"))
    released, folder = RELEASED[recipe.model.path], released_folder(recipe.model.path)
    recipe = recipe.with_overrides({"model.path": folder})
    family = load_family(recipe.model)
    recipe = recipe.with_defaults(family.defaults())
    family.configure(recipe)

    objective, geometry = recipe.objective, family.geometry
    assert family.takes_first_frame or not objective.first_frame
    assert family.takes_frame_levels or not (objective.chunks or objective.frames_per_timestep)
    buckets = source_buckets(recipe.data, recipe.data, geometry, "data")
    assert {bucket.size: problem for bucket in buckets if (problem := geometry.problem(bucket.size))} == {}
    if recipe.lora:
        assert recipe.data.buckets is None
        portrait = choose_bucket(buckets, (recipe.data.frames, 1920, 1080), geometry)
        assert geometry.fixed_size or portrait.height / portrait.width == pytest.approx(16 / 9, rel=0.05)

    for denoiser in family.denoisers:
        kinds, parameters = module_kinds(folder, denoiser.name)
        assert parameters / 1e9 == pytest.approx(released.billions, abs=1e-3)
        for target in (recipe.lora and recipe.lora.targets) or family.lora_targets:
            assert {kinds[module] for module in matching(kinds, target)} == {torch.nn.Linear}, target


@pytest.mark.parametrize(("name", "experts"), [("wan21-t2v-14b-24gb-lora", 1), ("wan22-t2v-a14b-24gb-lora", 2)])
def test_a_24_gb_recipe_streams_14_gb_for_each_expert(name, experts, released_folder):
    recipe = Recipe.load(name)
    recipe, family = resolve(recipe.with_overrides({"model.path": released_folder(recipe.model.path)}))
    buckets = source_buckets(recipe.data, recipe.data, family.geometry, "data")
    assert (81, 512, 512) in {bucket.size for bucket in buckets}
    assert recipe.memory.stream_blocks and len(family.denoisers) == experts
    model = skeleton(family, "transformer").requires_grad_(False)
    set_dtypes(model, torch.bfloat16)
    assert sum(stored_bytes(model, family, recipe.memory.quantize)) == pytest.approx(14.07e9, rel=0.002)
