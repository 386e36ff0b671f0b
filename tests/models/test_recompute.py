"""Dropout draws the same masks whatever makes a run faster or smaller."""

from functools import partial

import pytest
import torch
import torch._inductor.config

from finetune.models import compiling
from tests.support import simulator
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import WELL_CONDITIONED, assert_same_run, observe
from tests.support.tiny import VARIANTS

DROPOUT = {"lora.dropout": 0.3, "train.batches_per_step": 1}
MODE = "train.activation_checkpointing"
# One for each class of family.
USUAL = {"wan21-t2v", "skyreels-df", "ltx-t2v", "hunyuan-video", "hunyuan-video15", "cogvideox-2b", "flux"}
USUAL |= {"cosmos1-t2v", "cosmos2-i2v", "cosmos25-t2v"}


def variants(usual):
    return [pytest.param(name, marks=[] if name in usual else pytest.mark.full) for name in VARIANTS]


@pytest.fixture
def recipe_for(new_recipe, variant):
    bucket = {"frames": 1 if variant == "flux" else 9, "height": 32, "width": 64, "batch_size": 2}
    return partial(new_recipe, DROPOUT, {"data.buckets": [bucket]}, variant=variant)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", variants(USUAL))
def test_gradients_are_equal_under_every_mode(recipe_for):
    expected = observe(recipe_for({MODE: "none"}), 1)
    for mode in ("attention", "full"):
        assert_same_run([observe(recipe_for({MODE: mode}), 1)], expected, 1e-5)


def partitioned(graph, inputs, options):
    with torch._inductor.config.patch(options):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "mode", [*(pytest.param(one, marks=pytest.mark.full) for one in ("none", "attention")), "full"]
)
@pytest.mark.parametrize("variant", variants({"ltx-t2v"}))
def test_compiled_gradients_are_equal_under_every_mode(recipe_for, monkeypatch, mode):
    """A simulated device has no Triton. The graphs are then traced and partitioned as ever, and run as they are."""
    if simulator.installed():
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=partitioned))
        monkeypatch.setattr(compiling, "compiler_fault", lambda device: None)
    expected = observe(recipe_for({MODE: "none"}), 1)
    assert_same_run([observe(recipe_for({MODE: mode, "train.compile": True}), 1)], expected, 2e-3)


def observe_each(recipes):
    return [observe(recipe, 1) for recipe in recipes]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("variant", ["ltx-t2v"])
def test_sharded_gradients_are_equal_under_every_mode(recipe_for):
    recipes = [recipe_for({MODE: mode, "train.batches_per_step": 2}) for mode in ("none", "attention", "full")]
    expected, *others = run_ranks(observe_each, min(2, torch.cuda.device_count()), recipes, env=FSDP2, gpu=True)[0]
    for found in others:
        assert_same_run([found], expected, 1e-5)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("mode", ["none", "attention", "full"])
@pytest.mark.parametrize("variant", ["wan21-t2v"])
def test_generated_code_drops_what_uncompiled_code_drops(recipe_for, mode):
    expected = observe(recipe_for(WELL_CONDITIONED), 1)
    assert_same_run([observe(recipe_for(WELL_CONDITIONED, {MODE: mode, "train.compile": True}), 1)], expected)
