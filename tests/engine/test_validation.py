"""The held-out loss and sample videos, in one process."""

import gc
import signal
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from finetune import Recipe, Trainer, UserError
from finetune.artifacts.sizes import sample_size
from finetune.config.changes import check_changes
from finetune.config.monitoring import PromptSettings, SampleSettings
from finetune.core.geometry import Geometry, Native
from finetune.engine import sample_videos as sampling
from finetune.engine import start
from finetune.engine.prefetch import Prefetcher
from finetune.engine.resolve import resolve
from finetune.families.base import Family
from finetune.sampling.given import read_still
from finetune.sampling.specs import VideoSpec, check_video, video_spec
from tests.support.media import pattern, write_clip, write_still
from tests.support.runs import assert_same_run, observe, randomize_adapters, status
from tests.support.variants import Variant, matrix
from tests.support.videos import difference, exact_frames, read_video, stock_frames, validations

pytestmark = pytest.mark.shallow

SMALL = {"steps": 2, "frames": 5, "height": 32, "width": 32}
QUICK = {"train.steps": 2, "train.batches_per_step": 1}
WAN = Geometry(channels=16, time=4, space=8, patch=(1, 2, 2), frame_step=4, fps=16)


def blank(**keys):
    return Recipe.model_validate({"output_dir": "out", "model": {"path": "model"}, **keys})


@given(own=st.none() | st.integers(0, 9), common=st.none() | st.integers(0, 9))
def test_a_prompt_outranks_the_common_keys_even_with_zero(own, common):
    spec = video_spec(PromptSettings(prompt="a", seed=own, guidance=own), SampleSettings(seed=common), (9, 32, 64))
    assert spec.seed == next(value for value in (own, common, 0) if value is not None)
    assert (spec.guidance, spec.size, spec.steps) == (own, (9, 32, 64), 20)


def test_the_usual_size_is_the_first_bucket_or_the_commonest_clip():
    trained = [(1, 64, 64)] * 5 + [(9, 32, 64)] * 2 + [(9, 64, 32)]
    assert sample_size(None, WAN, trained) == (9, 32, 64)
    fixed = WAN.with_native(Native(sizes=((64, 32),), lengths=(9,), described="32x64"))
    assert sample_size(None, fixed, trained) == (9, 64, 32)
    listed = blank(data={"buckets": [{"frames": n, "height": 16, "width": 16} for n in (1, 5)]})
    assert sample_size(listed.data.buckets, WAN, trained) == (1, 16, 16)
    assert sample_size(listed.data.buckets, replace(WAN, min_frames=5), trained) == (5, 16, 16)


def test_every_key_is_free_on_resume_and_survives_the_stored_recipe(tmp_path):
    keys = SMALL | {"every": 3, "guidance": 2, "negative_prompt": "n", "seed": 4, "image": "a.png"}
    recipe = blank(validation=keys | {"prompts": ["a", {"prompt": "b", "seed": 0}]}, logging={"trackers": "wandb"})
    assert check_changes(blank(), recipe) == []
    (tmp_path / "recipe.yaml").write_text(recipe.to_yaml())
    assert Recipe.load(tmp_path / "recipe.yaml").model_dump() == recipe.model_dump()
    with pytest.raises(UserError, match=r"`validation\.prompts\.0\.sed` is not a recipe key.*seed"):
        recipe.with_overrides({"validation.prompts": [{"prompt": "a", "sed": 1}]})


@pytest.mark.parametrize(
    ("name", "shift", "negative"),
    [
        ("wan21-t2v", None, "色调艳丽"),
        ("wan22-a14b-t2v", 12, "色调艳丽"),
        ("wan22-a14b-i2v", 5, "色调艳丽"),
        ("skyreels-df", 8, "色调艳丽"),
        ("ltx-t2v", None, "worst quality"),
        ("cosmos1-t2v", None, "The video captures"),
        ("cosmos2-i2v", None, "The video captures"),
        ("cosmos25-t2v", None, "The video captures"),
    ],
)
def test_samples_take_the_makers_settings_unless_told_otherwise(name, shift, negative, tiny_model):
    def spec(common, **own):
        recipe, _ = resolve(blank(model={"path": tiny_model(name)}, validation=common))
        return video_spec(PromptSettings(prompt="a", **own), recipe.validation, (1, 32, 32))

    assert spec({}).shift == shift and spec({}).negative_prompt.startswith(negative)
    own = {"negative_prompt": "", "shift": 2}
    assert [(one.negative_prompt, one.shift) for one in (spec(own), spec({}, **own))] == [("", 2)] * 2


@pytest.mark.parametrize("name", ["cogvideox-2b", "cosmos1-t2v", "cosmos25-t2v"])
def test_a_shift_is_refused_where_the_scheduler_would_ignore_it(name, tiny_model):
    variant = Variant(name, tiny_model(name))
    with pytest.raises(UserError, match=r"scheduler takes none\. Remove --shift"):
        check_video(
            VideoSpec(prompt="a", frames=9, height=32, width=32, shift=3), variant.recipe, variant.family, "--{}".format
        )


def test_a_video_at_a_size_that_the_makers_do_not_support_gets_a_warning(tiny_model, caplog):
    variant = Variant("cogvideox-2b", tiny_model("cogvideox-2b"))
    for width in (80, 64):
        check_video(VideoSpec(prompt="a", frames=9, height=96, width=width), variant.recipe, variant.family, str)
        assert ("makers support only 80x96" in caplog.text) == (width == 64)


@pytest.mark.parametrize(
    "override",
    [
        *(f"validation.{name}=1000000001" for name in ("frames", "guidance", "shift")),
        *(f"objective.{name}=1e300" for name in ("shift", "max_shift", "logit_mean", "logit_std")),
        "objective.shift=1e-320",
        f"objective.frames_per_timestep={10**30}",
    ],
)
def test_an_absurd_number_is_refused_by_name(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        blank().with_overrides([override])


def test_an_absurd_area_is_refused(tiny_model):
    variant = Variant("ltx-t2v", tiny_model("ltx-t2v"))
    with pytest.raises(UserError, match=r"at most 67,108,864 pixels\. See frames, height, width"):
        check_video(VideoSpec(prompt="a", frames=1, height=16384, width=16384), variant.recipe, variant.family, str)


def test_an_image_is_cropped_and_not_squeezed(tmp_path):
    still = write_still(tmp_path / "wide.png", 32, 96)
    assert difference(read_still(still, 32, 32)[0], np.asarray(Image.open(still))[:, 32:64]) == 0
    clip = write_clip(tmp_path / "clip.mp4", 5, 32, 32)
    assert np.argmin([difference(read_still(clip, 32, 32)[0], frame) for frame in pattern(5, 32, 32)]) == 0


@pytest.mark.slow
def test_videos_are_the_stock_pipelines_and_change_no_training(new_recipe):
    second = {"prompt": "b", "seed": 7, "guidance": 2.0, "negative_prompt": "dull", "frames": 1, "width": 48}
    shared = {"train.steps": 3, "data.holdout": 1, "data.fps": 12, "lora.dropout": 0.2, "optimizer.lr": 0.05}
    recipe = new_recipe(shared, {"validation": SMALL | {"every": 2, "prompts": ["a red fox", second]}})
    with exact_frames(sampling) as written:
        watched = observe(recipe, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("finetune.engine.loop.Loop._validate", lambda self: None)
        assert_same_run([watched], observe(new_recipe(shared), 3), tolerance=0)

    lines = validations(recipe.output_dir)
    assert [line["step"] for line in lines] == [0, 2, 3]
    for line in lines:
        files = [f"samples/step-{line['step']:06d}/prompt-0{index}.mp4" for index in range(2)]
        assert line["samples"] == [{"prompt": "a red fox", "file": files[0]}, {"prompt": "b", "file": files[1]}]
        assert [read_video(recipe.output_dir / file)[0].shape for file in files] == [(5, 32, 32, 3), (1, 32, 48, 3)]
        assert read_video(recipe.output_dir / files[0])[1] == 12

    with Trainer(new_recipe(shared)) as trainer:
        randomize_adapters(trainer)
        stock = trainer.pipeline()
    assert type(stock) is WanPipeline
    first, other, later, *_ = written.values()
    assert difference(first, stock_frames(stock, "a red fox", (5, 32, 32))) <= 1
    assert (
        difference(other, stock_frames(stock, "b", (1, 32, 48), seed=7, guidance_scale=2, negative_prompt="dull")) <= 1
    )
    assert difference(first, later) > 1


@pytest.mark.slow
def test_a_failed_sample_is_reported_and_the_parts_are_freed(new_recipe, monkeypatch, caplog):
    recipe = new_recipe(QUICK, {"validation": SMALL | {"prompts": [{"prompt": "bad", "seed": 13}, "good"]}})
    trainer, vaes, generate = Trainer(recipe), [], Family.generate

    def flaky(self, pipeline, request):
        assert pipeline.text_encoder is None
        assert all(vae() in (None, pipeline.vae) for vae in vaes)
        vaes.append(weakref.ref(pipeline.vae))
        if request.seed == 13:
            raise torch.OutOfMemoryError("no room")
        return generate(self, pipeline, request)

    monkeypatch.setattr(Family, "generate", flaky)
    gc.disable()
    try:
        trainer.step()
        assert len(vaes) == 2 and vaes[0]() is None
    finally:
        gc.enable()
    monkeypatch.setattr(Family, "pipeline", lambda *_, **__: 1 / 0)
    assert trainer.fit()
    first, last = validations(recipe.output_dir)
    assert first["loss"] is None and first["by_level"] == {}
    assert "Lower `validation.frames`" in first["samples"][0]["error"] and "file" in first["samples"][1]
    assert [sample["error"] for sample in last["samples"]] == ["ZeroDivisionError: division by zero"] * 2
    assert "No video for 'bad' at step 0" in caplog.text
    assert status(recipe.output_dir)["state"] == "done"


@pytest.mark.slow
def test_a_stop_cuts_a_sample_short_and_the_resume_makes_it(new_recipe):
    recipe = new_recipe(QUICK, {"train.ema": 0.5, "validation": SMALL | {"every": 1, "prompts": "a"}})
    trainer, calls = Trainer(recipe), []
    trainer.fit(until=0)

    def interrupt(*_):
        if not torch.is_grad_enabled():
            calls.append(signal.raise_signal(signal.SIGINT))

    trainer.model.register_forward_hook(interrupt)
    assert not trainer.fit()
    assert len(calls) == 1 and [line["step"] for line in validations(recipe.output_dir)] == [0]
    assert Trainer(recipe).fit()
    assert [line["step"] for line in validations(recipe.output_dir)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("variant", "keys", "message"),
    [
        ("wan21-t2v", {"frames": 8}, r"8 x 32 x 64: frames must be 4k\+1, such as 5 or 9.*`validation.frames`"),
        ("wan21-t2v", {"prompts": ["a", {"prompt": "b", "width": 40}]}, "'b'.*width must be a multiple of 16"),
        ("wan21-t2v", {"image": "a.png"}, "text-to-video. Remove `validation.image`"),
        ("wan22-ti2v-i2v", {}, "needs an image.*`validation.image`"),
        ("wan22-ti2v-i2v", {"image": "absent.png"}, "absent.png cannot be used: No such file"),
        ("wan22-ti2v-i2v", {"image": __file__}, "test_validation.py cannot be used"),
    ],
)
def test_what_cannot_be_sampled_is_refused_before_weights_load(
    new_recipe, tmp_path, monkeypatch, variant, keys, message
):
    monkeypatch.setattr(start, "fill_cache", lambda *_: pytest.fail("The encoders were loaded."))
    data = {"data.buckets": [{"frames": 9, "height": 32, "width": 64}], "model.task": variant[-3:]}
    data["data.sources"] = [write_clip(tmp_path / "clip.mp4", 9, 32, 64, caption="waves").parent]
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(data, {"validation": {"prompts": ["a"]} | keys}, variant=variant))


@pytest.mark.slow
def test_the_held_out_loss_is_a_plain_mean_at_fixed_draws(new_recipe, monkeypatch):
    keys = {"data.holdout": 3, "validation.every": 1, "validation.drift": 0, "train.steps": 1}
    recipe, loaded, work, errors = new_recipe(keys, {"optimizer.lr": 1e-12}), [], Prefetcher.work, {}

    def counted(self, plan, *, level=None):
        groups = work(self, plan, level=level)
        if level is not None:
            loaded.append([item for group in groups for item in group])
        return groups

    def score(model, args, output):
        if not torch.is_grad_enabled():
            batch = loaded[-1][0].batch
            level = f"{batch.levels.unique().item():.3g}"
            errors.setdefault(level, []).extend((output[0] - batch.target).square().flatten(1).mean(1).tolist())

    monkeypatch.setattr(Prefetcher, "work", counted)
    trainer = Trainer(recipe)
    trainer.model.register_forward_hook(score)
    trainer.step()
    before, after = validations(recipe.output_dir)
    assert {len(items) for items in loaded} == {1} and len(loaded) > 10
    assert list(errors) == ["0.1", "0.3", "0.5", "0.7", "0.9"] and len(errors["0.1"]) == 2 * 3
    assert before["by_level"] == pytest.approx({level: np.mean(found[:3]) for level, found in errors.items()})
    assert before["loss"] == pytest.approx(np.mean(list(before["by_level"].values())))
    assert after["by_level"] == pytest.approx(before["by_level"])

    other = new_recipe(keys, {"objective.weighting": "bell", "objective.shift": 9, "data.caption_dropout": 1})
    Trainer(other, loss=lambda prediction, batch: 7 * (prediction - batch.target).abs()).fit(until=0)
    assert validations(other.output_dir)[0]["by_level"] == pytest.approx(before["by_level"])


@pytest.mark.slow
@pytest.mark.parametrize("name", matrix(["wan22-a14b-i2v"]))
def test_every_variant_is_validated(name, tiny_model, tmp_path):
    variant = Variant(name, tiny_model(name))
    image = {"image": write_still(tmp_path / "first.png", 50, 70)} if variant.family.task == "i2v" else {}
    keys = {"train.precision": "bf16", "validation": {"steps": 2, "prompts": ["a fox"]} | image}
    keys["validation"] |= variant.write_prompt_files(tmp_path)
    recipe = variant.training_recipe(tmp_path, keys)
    with variant.contract.sampling():
        Trainer(recipe).fit(until=0)
    (sample,) = validations(recipe.output_dir)[0]["samples"]
    assert "error" not in sample
    assert read_video(recipe.output_dir / sample["file"])[0].shape == (*variant.size, 3)


def test_a_held_out_loss_that_is_not_finite_is_null_and_names_its_file(new_recipe, caplog):
    trainer = Trainer(recipe := new_recipe({"data.holdout": 1}))
    trainer.model.register_forward_hook(lambda model, args, output: (output[0] * torch.inf,))
    trainer.fit(until=0)
    assert validations(recipe.output_dir)[0]["loss"] is None
    assert f"not finite on {trainer._live.run.cache.survey.holdout[0].path}" in caplog.text
