"""Runs the code of docs/new-family.md, on a pipeline that no bundled family trains."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from diffusers import SkyReelsV2Pipeline, SkyReelsV2Transformer3DModel
from torch.testing import assert_close

from finetune import Recipe, Trainer, UserError
from finetune.config.model import ModelSettings
from finetune.families import load_family
from tests.families import test_stock_contract as contract
from tests.families.test_training_contract import train_and_reload
from tests.support.tiny import SHALLOW, wan
from tests.support.variants import CAPTION, Variant

GUIDE = (Path(__file__).parents[2] / "docs/new-family.md").read_text(encoding="utf-8")
CODE, RECIPE = (re.search(rf"```{kind}\n(.*?)```", GUIDE, re.DOTALL)[1] for kind in ("python", "yaml"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        SkyReelsV2Pipeline(**wan.common(), transformer=SkyReelsV2Transformer3DModel(**wan.SHAPE)).save_pretrained(
            folder
        )
    return folder


@pytest.fixture
def outside(model, tmp_path, monkeypatch):
    """`outside(code)` saves the code where the guide says to, and returns its variant."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def variant(code=CODE):
        (tmp_path / "my_family.py").write_text(code, encoding="utf-8")
        return Variant("outside", model, {"model.family": yaml.safe_load(RECIPE)["model"]["family"]})

    yield variant
    sys.modules.pop("my_family", None)


def judge(variant):
    contract.test_text_latents_and_conditions_reach_the_denoiser_as_in_the_stock_pipeline(variant, CAPTION)
    contract.test_timesteps_are_the_stock_ones(variant)
    contract.test_our_target_lands_the_stock_sampler_on_the_clean_latent(variant)
    contract.test_the_posterior_is_scaled_like_its_mean(variant)


@pytest.mark.slow
def test_the_guides_family_matches_its_stock_pipeline_trains_and_exports(outside, model, tmp_path):
    with pytest.raises(UserError, match="no bundled family"):
        load_family(ModelSettings(path=model))
    variant = outside()
    judge(variant)
    contract.test_sampling_from_cached_text_equals_the_stock_call(variant)
    pipeline = train_and_reload(variant, tmp_path, lora=True)
    assert_close(pipeline.vae.state_dict(), variant.stock.vae.state_dict())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("text_length = 512", "text_length = 226"),
        ("(posterior.mean - mean) / std", "(posterior.mean - mean) * std"),
        ("posterior.std / std", "posterior.std"),
        ("vae.encode(pixels)", "vae.encode(pixels / 2 + 0.5)"),
        ("1000 * batch.levels", "batch.levels"),
        ("batch.noisy.to", "batch.noisy.flip(-1).to"),
        ("    def pack(", "    def unpack(self, output, batch):\n        return -output[0]\n\n    def pack("),
    ],
)
def test_the_contract_catches_a_wrong_convention(outside, right, wrong):
    assert right in CODE
    variant = outside(CODE.replace(right, wrong))
    with pytest.raises(AssertionError):
        judge(variant)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class SkyReelsT2V: ...", "not a subclass of finetune.Family"),
        (CODE.replace("def pack", "def other"), "Give it these methods: pack"),
        (CODE.replace("text_length = 512", "").replace("lora_targets =", "targets ="), "lora_targets, text_length"),
        (CODE.replace('"SkyReelsV2Pipeline"', '"Missing"'), "diffusers has no Missing"),
        ("", "has no `SkyReelsT2V`"),
    ],
    ids=["not-a-family", "no-method", "no-attribute", "no-pipeline", "no-class"],
)
def test_an_incomplete_family_is_told_what_it_lacks(outside, code, message):
    with pytest.raises(UserError, match=message):
        outside(code)


def test_the_guides_in_context_family_trains_and_samples_with_its_control(outside, variants, tiny_model, tmp_path):
    code, recipe = (re.findall(rf"```{kind}\n(.*?)```", GUIDE, re.DOTALL)[1] for kind in ("python", "yaml"))
    Path("in_context.py").write_text(code, encoding="utf-8")
    Path("my.yaml").write_text(recipe, encoding="utf-8")
    control = variants("wan21-vace").write_data(Path("my_clips")) / "sample.control.mp4"
    shutil.copyfile(control, "pose.mp4")
    small = {"model.path": tiny_model(SHALLOW), "data.buckets": [{"frames": 9, "height": 32, "width": 48}]}
    trainer, seen = Trainer(Recipe.load("my.yaml", small | {"validation.steps": 1})), []
    trainer.model.patch_embedding.register_forward_pre_hook(lambda _, args: seen.append(args[0].float().cpu()))
    trainer.step()
    trainer.generate("a robot dances", inputs={"control": "pose.mp4"})
    latents, _ = trainer._live.run.cache.read(trainer._live.run.cache.survey.samples[0]).inputs["control"]
    trained, sampled = seen[0][0, :, 3:], seen[-1][0, :, 3:]
    assert_close(sampled, latents, atol=0.02, rtol=0)
    assert (trained - latents).std() < 0.1 * latents.std(), "a draw from its posterior"
