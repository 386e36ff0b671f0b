import inspect
import json
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_cosmos
from diffusers.utils import is_cosmos_guardrail_available
from PIL import Image

from finetune import Trainer, UserError
from finetune.families.base import SampleRequest
from finetune.sampling.rollout import generate
from tests.support.tiny.cosmos import StandInChecker, checker_installed
from tests.support.variants import CPU, Variant

EACH_PIPELINE = ("cosmos1-t2v", "cosmos1-i2v", "cosmos2-i2v", "cosmos25-t2v")


class Strict(StandInChecker):
    """Refuses wolves, and paints every video grey."""

    def check_text_safety(self, prompt):
        return "wolf" not in prompt

    def check_video_safety(self, frames):
        return frames * 0 + 128


def pipeline_with(checker, variant, dtype=torch.float32):
    with checker_installed(checker):
        return variant.family.pipeline({"transformer": variant.denoiser().to(dtype)}, CPU, text=False)


def request(variant, prompt="a fox"):
    text = {"text": variant.text(prompt), "negative": variant.text("")}
    return SampleRequest(**text, frames=9, height=32, width=48, steps=2, image=variant.image)


@pytest.mark.parametrize("name", EACH_PIPELINE)
def test_sampling_from_cached_text_checks_the_prompt_and_the_video(name, variants):
    variant = variants(name)
    with checker_installed(Strict):
        pipeline = pipeline_with(Strict, variant, torch.bfloat16)
        assert (variant.family.generate(pipeline, request(variant)) == 128).all()
        with pytest.raises(UserError, match="refuses the prompt 'a grey wolf'"):
            variant.family.generate(pipeline, request(variant, "a grey wolf"))


@pytest.mark.parametrize("name", ["cosmos2-i2v", "cosmos25-t2v"])
def test_a_rollout_meets_the_checker_too(name, tiny_model):
    variant = Variant(
        name, tiny_model(name), {"objective.chunks": {"frames": 2, "context": 1}, "train.precision": "fp32"}
    )
    pipeline = pipeline_with(Strict, variant)

    def roll_out(prompt):
        return generate(variant.family, pipeline, request(variant, prompt), variant.recipe.objective, "fp32", CPU)

    assert torch.equal(roll_out("a fox").frames, torch.full((9, 32, 48, 3), 128, dtype=torch.uint8))
    with pytest.raises(UserError, match="refuses the prompt"):
        roll_out("a wolf")
    pipeline.safety_checker.check_video_safety = lambda frames: None
    with pytest.raises(UserError, match="withheld"):
        roll_out("a fox")


@pytest.mark.skipif(is_cosmos_guardrail_available(), reason="the checker is installed")
@pytest.mark.parametrize("name", EACH_PIPELINE)
def test_sampling_without_the_checker_is_refused(name, variants):
    with pytest.raises(UserError, match="pip install cosmos_guardrail"):
        variants(name).family.pipeline({}, CPU)


def test_a_checker_whose_weights_are_gated_is_explained(variants):
    def gated():
        raise OSError("401: gated repo")

    with checker_installed(gated), pytest.raises(UserError, match=r"401: gated repo.*hf auth login"):
        variants("cosmos2-i2v").family.pipeline({}, CPU)


@pytest.mark.slow
def test_stills_and_clips_train_together_and_export_without_the_checker(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("cosmos2-i2v"), tmp_path / "model")
    listed = {"safety_checker": ["cosmos_guardrail", "CosmosSafetyChecker"]}
    index = json.loads((model / "model_index.json").read_text(encoding="utf-8")) | listed
    (model / "model_index.json").write_text(json.dumps(index), encoding="utf-8")
    variant = Variant("cosmos2-i2v", model)
    recipe = variant.training_recipe(tmp_path, {"lora": None, "train.steps": 1, "train.batches_per_step": 2})
    Image.new("RGB", (48, 32), "teal").save(tmp_path / "data/still.png")
    (tmp_path / "data/still.txt").write_text("teal", encoding="utf-8")
    masks = []
    with Trainer(recipe) as trainer:
        trainer.model.register_forward_pre_hook(
            lambda model, args, kwargs: masks.append(kwargs["condition_mask"][0, 0, :, 0, 0].tolist()), with_kwargs=True
        )
        trainer.fit()
    assert sorted(masks) == [[0], [1, 0, 0]]
    assert json.loads((tmp_path / "run/export/model_index.json").read_text(encoding="utf-8")).items() >= listed.items()


def test_given_frames_are_marked_and_keep_their_own_level(variants):
    variant = variants("cosmos25-t2v")
    batch = variant.batch(torch.tensor([0.0, 0.05, 0.7]), per_frame=True)
    packed = variant.family.pack(replace(batch, given=torch.tensor([[True, True, False]])), torch.float32)
    assert packed["timestep"].flatten().tolist() == pytest.approx([1e-4, 0.05, 0.7])
    assert packed["condition_mask"].mean(dim=(0, 1, 3, 4)).tolist() == [1, 1, 0]


def test_predict1_takes_no_more_frames_than_its_statistics_cover(variants):
    geometry = variants("cosmos1-t2v").family.geometry
    assert geometry.problem((121, 704, 1280)) is None
    assert geometry.problem((129, 704, 1280)) == "frames must be at most 121"
    assert geometry.problem((121, 704, 1936)) == "width must be at most 1920"


def test_predict1_normalises_a_still_as_a_first_frame(variants):
    variant = variants("cosmos1-t2v")
    still = variant.family.media_encoder(CPU)(variant.pixels[:, :1])["mean"]
    torch.testing.assert_close(still, variant.media["mean"][:, :1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("cosmos1-t2v", {"model.task": "i2v"}, "are for t2v"),
        ("cosmos1-i2v", {"model.task": "t2v"}, "are for i2v"),
        ("cosmos2-i2v", {"model.task": "t2v"}, "has no t2v task"),
        ("cosmos25-i2v", {"objective.first_frame": 0}, "given first frames"),
    ],
)
def test_a_task_that_the_run_could_not_learn_is_refused(name, overrides, message, tiny_model):
    with pytest.raises(UserError, match=message):
        Variant(name, tiny_model(name), overrides)


def test_one_sampling_step_is_refused(variants):
    variant = variants("cosmos2-i2v")
    with pytest.raises(UserError, match="at least 2 sampling steps"):
        variant.family.generate(variant.stock, replace(request(variant), steps=1))


def test_the_padding_mask_is_resized_alike_with_and_without_torchvision(variants):
    assert variants("cosmos1-t2v").denoiser().config.concat_padding_mask
    transforms, mask = transformer_cosmos.transforms, torch.arange(32.0 * 48).view(1, 1, 32, 48)
    resized = transforms.functional.resize(mask, [4, 6], interpolation=transforms.InterpolationMode.NEAREST)
    assert torch.equal(resized, F.interpolate(mask, (4, 6)))
    # Once this fails, diffusers does without torchvision, and `resize_without_torchvision` can go.
    assert "transforms.functional.resize" in inspect.getsource(transformer_cosmos)
