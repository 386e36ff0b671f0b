"""Caching, training and sampling in the 24 GB recipes, with the released models' shapes and no weights."""

import json
import shutil

import pytest
import torch
from diffusers import AutoencoderKLWan
from transformers import UMT5Config, UMT5EncoderModel

from benchmarks.flops import executed_flops, necessary_flops
from benchmarks.step.cases import CASES, write_case
from finetune import Recipe
from finetune.data import Bucket
from finetune.engine.resolve import resolve
from finetune.families.parts import wan_vae
from finetune.families.tiling import enable_tiling
from finetune.memory.estimate.fake_tensors import FakeTensors, GpuCasts
from finetune.memory.planner import Budget, Planner
from finetune.models.meta import build_meta_model, set_dtypes
from finetune.parallel.layout import Layout
from tests.support.low_memory import planned
from tests.support.tiny.wan import RELEASED

GB = 10**9
CARD = 22 * GB
RECIPES = ["wan21-t2v-14b-24gb-lora", "wan22-t2v-a14b-24gb-lora"]
CONDITIONED_14B = [f"wan21-{task}-14b-24gb-lora" for task in ("i2v", "flf2v", "vace")]
CLIP, LATENTS = Bucket(81, 512, 512), (1, 16, 21, 64, 64)
IMAGE_ENCODER = {
    "image_encoder/config.json": {"hidden_size": 1280, "image_size": 224, "patch_size": 14},
    "image_processor/preprocessor_config.json": {"size": {"shortest_edge": 224}, "crop_size": 224},
}
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}


@pytest.fixture
def released(tiny_model, tmp_path):
    def recipe(name):
        recipe = Recipe.load(name)
        model = RELEASED[recipe.model.path]
        folder = shutil.copytree(tiny_model(model.variant), tmp_path / name, ignore=shutil.ignore_patterns("*.safet*"))
        text = json.loads((folder / "text_encoder/config.json").read_text()) | {"d_model": 4096}
        configs = {"vae": model.vae, "text_encoder": text}
        for part, config in (configs | {path.name: model.transformer for path in folder.glob("transformer*")}).items():
            (folder / part / "config.json").write_text(json.dumps(config))
        for part, widths in IMAGE_ENCODER.items():
            if (file := folder / part).exists():
                file.write_text(json.dumps(json.loads(file.read_text()) | widths))
        assert (recipe.data.resolution, recipe.data.frames) == (512, 81)
        return recipe.with_overrides({"model.path": folder})

    return recipe


def step_of(recipe):
    """As planned for the 21 GB that a 24 GB card leaves."""
    estimator, mode = planned(recipe, CLIP)[0], recipe.train.activation_checkpointing
    plan = Planner(recipe, Layout(), estimator, Budget(21 * GB), mode, gpu=True).plans()[CLIP]
    print(plan, "at the least", estimator.footprint(CLIP, mode))
    return estimator.footprint(CLIP, plan)


@pytest.mark.parametrize(
    ("name", "experts", "ram"),
    [
        (RECIPES[1], 2, 48),
        *(pytest.param(name, 1, 32, marks=pytest.mark.full) for name in (RECIPES[0], *CONDITIONED_14B)),
        *(pytest.param(f"wan22-{task}-a14b-24gb-lora", 2, 48, marks=pytest.mark.full) for task in ("i2v", "flf2v")),
    ],
)
def test_training_fits(released, name, experts, ram):
    need = step_of(released(name))
    print(need, need.device)
    assert 20 * GB < need.device < CARD
    assert experts * 14 * GB < need.host < 0.9 * ram * GB


@pytest.mark.full
def test_the_14b_recipe_computes_attention_once(tmp_path):
    recipe, case = Recipe.load(RECIPES[0]), CASES["wan-14b"]
    mode = recipe.train.activation_checkpointing
    assert (case.size, case.rank) == ((recipe.data.frames, *[recipe.data.resolution] * 2), recipe.lora.rank)
    write_case(case, tmp_path, configs_only=True)
    needed, executed = necessary_flops(case, tmp_path), executed_flops(case, tmp_path, mode, offloads=True)
    print(executed.total / needed.total)
    assert executed.self_attention == needed.self_attention > 0
    assert needed.total < executed.total <= 1.3 * needed.total


def traced(model, work):
    """The model's weights, and the peak above them."""
    fakes, weights = FakeTensors(), sum(parameter.nbytes for parameter in model.parameters())
    fakes.adopt(model.eval())
    with fakes, torch.no_grad():
        work(model, fakes)
    return weights, fakes.peak


def with_vae(recipe, work):
    family = resolve(recipe)[1]
    with torch.device("meta"):
        vae = AutoencoderKLWan().to(family.component_dtype("vae"))
    if family.tile_vae:
        enable_tiling(vae)
    return traced(vae, work)


@pytest.mark.full
def test_caching_fits(released):
    recipe = released(RECIPES[1])
    with torch.device("meta"):
        encoder = UMT5EncoderModel(UMT5Config(**UMT5_XXL)).bfloat16()
    text = traced(encoder, lambda model, _: model(torch.ones(1, 512, dtype=torch.long)))
    clip = with_vae(recipe, lambda vae, fakes: wan_vae.encode(vae, fakes.empty(1, 3, *CLIP.size)))
    print(f"text {text}, clip {clip}")
    assert 11 * GB < sum(text) < CARD and 0.5 * GB < sum(clip) < CARD


@pytest.mark.full
def test_sampling_fits_beside_the_training_state(released):
    """The pipeline holds the text encoder too, where a prompt is not cached. Its denoisers run the stock code."""
    recipe, family = resolve(released(RECIPES[1]))
    model = build_meta_model("transformer", family, recipe.lora, recipe.seed).model
    model.blocks = model.blocks[:2]
    set_dtypes(model, torch.bfloat16)

    def denoise(model, fakes):
        latents, text = (fakes.empty(*shape, dtype=torch.bfloat16) for shape in (LATENTS, (1, 512, 4096)))
        with torch.autocast("cpu", torch.bfloat16), GpuCasts():
            model(latents, torch.ones(1), text)

    two_blocks = 2 * sum(parameter.nbytes for parameter in model.blocks[0].parameters())
    denoising = traced(model, denoise)[1] + two_blocks
    vae, decoding = with_vae(recipe, lambda vae, fakes: wan_vae.decode(vae, fakes.empty(*LATENTS)))
    held = step_of(recipe)
    need = held.weights + held.state + vae + max(denoising, decoding)
    print(f"denoising {denoising}, decoding {decoding}, in all {need}")
    assert min(denoising, decoding) > GB and need + 11.4 * GB < CARD
