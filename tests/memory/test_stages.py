"""The estimate of caching and of sample videos, and the 24 GB recipes of the models with sound in every stage."""

from math import prod

import pytest

from benchmarks.peak import tensor_memory
from finetune import Recipe
from finetune.data import Bucket
from finetune.data.buckets import source_buckets
from finetune.engine.resolve import resolve, resolve_hardware
from finetune.families import text_streaming
from finetune.memory.estimate import Estimator, Footprint, NoEstimate, Stages, weightless
from finetune.memory.planner import Budget, Planner
from finetune.parallel.layout import Layout
from tests.support.released import write_released
from tests.support.samples import survey_of
from tests.support.tiny import builder
from tests.support.tiny.contract import Contract
from tests.support.variants import CPU

GB = 10**9
BUDGET = 21  # GB: what the start-up plans for on a 24 GB card
NOTHING = Footprint(weights=0, state=0, step=0, host=0)

pytestmark = pytest.mark.full


def settled(recipe, precision="bf16"):
    recipe, family = resolve(recipe)
    return resolve_hardware(recipe, None, precision=precision, data_ranks=1), family


@pytest.mark.parametrize(
    ("name", "ram"),
    [
        *((f"ltx2{version}-24gb-lora", 48) for version in ("", "3")),
        pytest.param("ltx25-24gb-lora", 48, marks=pytest.mark.ci),
        pytest.param("h3-t2v-24gb-lora", 64, marks=pytest.mark.ci),
        ("h3-i2v-24gb-lora", 64),
    ],
)
def test_a_24_gb_recipe_fits_in_every_stage(tiny_model, tmp_path, name, ram):
    recipe = Recipe.load(name)
    folder = write_released(recipe.model.path, tiny_model, tmp_path / "model")
    recipe, family = settled(recipe.with_overrides({"model.path": folder, "memory.device_gb": BUDGET}))
    buckets = source_buckets(recipe.data, recipe.data, family.geometry, "data")
    bucket = max(buckets, key=lambda bucket: prod(bucket.size))
    survey, mode = survey_of([bucket]), recipe.train.activation_checkpointing
    estimator, others = Estimator(recipe, family, Layout(), survey, gpu=True), Stages(recipe, family, survey)
    plan = Planner(recipe, Layout(), estimator, Budget(BUDGET * GB), mode, gpu=True).plans()[bucket]
    needs = {
        "clips": others.clips(),
        "sound": others.sound(),
        "captions": others.captions(),
        "training": estimator.footprint(bucket, plan),
        "samples": others.samples(estimator.between_steps(bucket, plan)),
    }
    print(
        name, bucket.size, plan, {stage: f"{one.device / GB:.1f}, {one.host / GB:.1f}" for stage, one in needs.items()}
    )
    assert family.trains_audio and recipe.objective.guided == name.startswith("h3")
    assert [stage for stage, one in needs.items() if one.device > BUDGET * GB or one.host > 0.9 * ram * GB] == []
    assert min(needs[stage].device for stage in needs.keys() - {"sound"}) > 8 * GB


@pytest.fixture
def tiny(tiny_model):
    def open_variant(variant, size=None, **memory):
        recipe = Recipe(output_dir="unused", model={"path": tiny_model(variant)}, lora={"rank": 4}, memory=memory)
        recipe, family = settled(
            recipe.with_overrides(getattr(builder(variant), "contract", Contract()).recipe), "fp32"
        )
        size = size or (family.geometry.longest_length(25), *(2 * side for side in family.geometry.multiple))
        return family, Stages(recipe, family, survey_of([Bucket(*size)]))

    return open_variant


def test_a_sweep_of_captions_takes_what_is_estimated(tiny, monkeypatch):
    monkeypatch.setattr(text_streaming, "fits_whole", lambda weights, budget: False)
    family, estimate = tiny("ltx23", device_gb=0.005)
    encode, caption = family.text_encoder(CPU), "a" * family.text_length
    with tensor_memory(CPU) as usage:
        assert all(encode.map(lambda text: bool(encode(text)), [caption] * 10))
    print(usage.peak, need := estimate.captions())
    assert need.device == pytest.approx(usage.peak, rel=0.15)


def test_counting_repeated_calls_gives_the_figure_of_running_them(tiny, monkeypatch):
    """H3's VAE works in tiles, and in groups of frames."""
    counted = tiny("h3", (39, 288, 320))[1].clips()
    monkeypatch.setattr(weightless, "run_once", lambda alike, fakes: None)
    assert counted.device == pytest.approx(tiny("h3", (39, 288, 320))[1].clips().device, rel=0.01)


@pytest.mark.parametrize("variant", ["wan22-a14b-i2v", "ltx-i2v", "hunyuan-video", "cogvideox15-i2v", "flux"])
def test_other_families_are_traced_in_every_stage(tiny, variant):
    _, estimate = tiny(variant)
    assert all(need.device > 0 for need in (estimate.clips(), estimate.captions(), estimate.samples(NOTHING)))


def test_the_safety_checker_of_cosmos_is_not_fetched_for_an_estimate(tiny):
    with pytest.raises(NoEstimate, match="would have to be downloaded"):
        tiny("cosmos2-i2v")[1].samples(NOTHING)
