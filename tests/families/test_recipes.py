"""Every bundled recipe, on its model at the released size. The models have no weights: they live on the meta device."""

from fnmatch import filter as matching
from functools import cache

import pytest
import torch

from finetune import Recipe
from finetune.config.bundled import bundled_recipes
from finetune.core.seeding import generator
from finetune.data.buckets import choose_bucket, source_buckets
from finetune.engine.resolve import resolve
from finetune.families import load_family
from finetune.models.meta import set_dtypes
from finetune.models.quantize import stored_bytes
from finetune.models.skeleton import skeleton
from finetune.objectives import build_objective
from tests.support.released import RELEASED, write_released


@pytest.fixture(scope="module")
def released_folder(tiny_model, tmp_path_factory):
    return cache(lambda path: write_released(path, tiny_model, tmp_path_factory.mktemp("released") / "model"))


@cache
def module_kinds(folder, task, name):
    with torch.device("meta"):
        model = load_family(Recipe(output_dir="unused", model={"path": folder, "task": task}).model).build_denoiser(
            name
        )
    return {name: type(module) for name, module in model.named_modules()}, sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("name", sorted(bundled_recipes()))
def test_a_bundled_recipe_fits_its_released_model(name, released_folder):
    assert bundled_recipes()[name].read_text(encoding="utf-8").startswith("# ")
    recipe = Recipe.load(name)
    assert (recipe.output_dir.name, recipe.data.sources, recipe.lora is None) == (name, [], name.endswith("-full"))
    assert (recipe.train.batches_per_step, recipe.parallel.context) == ("auto", 8 if "-long-" in name else "auto")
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
        portrait = choose_bucket(buckets, (max(recipe.data.lengths), 1920, 1080), geometry)
        one_shape = geometry.native and len(geometry.native.sizes) == 1
        assert one_shape or portrait.height / portrait.width == pytest.approx(16 / 9, rel=0.05)
    assert not geometry.native or all(geometry.native.holds(bucket.size) for bucket in buckets)

    for denoiser in family.denoisers:
        kinds, parameters = module_kinds(folder, family.task, denoiser.name)
        assert parameters / 1e9 == pytest.approx(released.billions, abs=1e-3)
        for target in (recipe.lora and recipe.lora.targets) or family.lora_targets:
            assert {kinds[module] for module in matching(kinds, target)} == {torch.nn.Linear}, target


def released_recipe(name, released_folder, overrides=()):
    recipe = Recipe.load(name, overrides)
    return resolve(recipe.with_overrides({"model.path": released_folder(recipe.model.path)}))


def draws(recipe, family, denoiser, size):
    objective, geometry = build_objective(recipe.objective, family.process), family.geometry
    tokens = geometry.tokens(geometry.latent_size(size))
    return objective.draw_levels(10_000, generator(0), tokens=tokens, bounds=denoiser.levels)


@pytest.mark.parametrize("name", [name for name in sorted(bundled_recipes()) if "a14b" in name])
def test_a14b_trains_both_ends_of_the_levels(name, released_folder):
    recipe, family = released_recipe(name, released_folder)
    high, low = (draws(recipe, family, expert, (49, 480, 832)) for expert in family.denoisers)
    assert (low < 0.5).float().mean() >= 0.15 and (high > 0.97).float().mean() >= 0.15


@pytest.mark.parametrize("name", [name for name in sorted(bundled_recipes()) if name.startswith("ltx")])
def test_ltx_trains_middle_levels_at_its_largest_size(name, released_folder):
    recipe, family = released_recipe(name, released_folder)
    assert (draws(recipe, family, family.denoisers[0], (121, 704, 1216)) < 0.9).float().mean() > 0.5


@pytest.mark.parametrize(
    ("name", "wide", "upright"),
    [
        ("cogvideox-t2v-2b-lora", (49, 480, 720), (49, 480, 720)),
        ("cogvideox15-t2v-5b-lora", (81, 768, 1360), (81, 768, 1360)),
        ("cogvideox15-i2v-5b-lora", (81, 768, 1360), (81, 1360, 768)),
        ("cosmos1-t2v-7b-lora", (121, 704, 1280), (121, 1280, 704)),
    ],
)
def test_clips_land_at_the_makers_sizes_with_or_without_a_bundled_recipe(name, wide, upright, released_folder):
    recipe, family = released_recipe(name, released_folder, {"data.batch_size": 2})
    bare, _ = resolve(Recipe(output_dir="unused", model={"path": recipe.model.path}))
    for data in (recipe.data, bare.data):
        buckets = source_buckets(data, data, family.geometry, "data")
        landed = [choose_bucket(buckets, (300, *size), family.geometry).size for size in ((540, 960), (1920, 1080))]
        assert landed == [wide, upright]


@pytest.mark.parametrize(("name", "experts"), [("wan21-t2v-14b-24gb-lora", 1), ("wan22-t2v-a14b-24gb-lora", 2)])
def test_a_24_gb_recipe_streams_14_gb_for_each_expert(name, experts, released_folder):
    recipe, family = released_recipe(name, released_folder)
    buckets = source_buckets(recipe.data, recipe.data, family.geometry, "data")
    assert (81, 512, 512) in {bucket.size for bucket in buckets}
    assert recipe.memory.stream_blocks and len(family.denoisers) == experts
    model = skeleton(family, "transformer").requires_grad_(False)
    set_dtypes(model, torch.bfloat16)
    assert sum(stored_bytes(model, family, recipe.memory.quantize)) == pytest.approx(14.07e9, rel=0.002)
