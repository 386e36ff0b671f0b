"""What the contract suite does not ask of LTX-2."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import av
import pytest
import torch
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES
from safetensors.torch import load_file
from torch.testing import assert_close

from examples.dpo import DPO
from finetune import Recipe, Trainer
from finetune.artifacts.run_folder import RunFolder
from finetune.cli import main
from finetune.config.model import ModelSettings
from finetune.core.audio import AUDIO
from finetune.core.batch import KEYFRAMES
from finetune.engine.resolve import resolve
from finetune.errors import UserError
from finetune.families.ltx2.checkpoints import choose_denoiser
from finetune.families.ltx2.family import LTX2
from finetune.families.ltx2.mel import log_mel
from finetune.methods.registry import configure_method
from finetune.models.meta import build_meta_model
from finetune.models.skeleton import skeleton
from finetune.sampling.video import asked_spec
from finetune.weights.source import ModelSource
from tests.families.test_stock_contract import request_for
from tests.support.media import write_clip, write_still
from tests.support.released import RELEASED, write_released
from tests.support.sounds import write_sounding_clip
from tests.support.tiny import ltx2 as tiny
from tests.support.variants import CPU, Variant, sample_of

WEIGHTS = "diffusion_pytorch_model.safetensors"
PICTURE = ("attn1", "attn2", "ff")
SOUND = ("audio_attn1", "audio_attn2", "audio_ff", "audio_to_video_attn", "video_to_audio_attn")


def resolved(folder, overrides=None):
    return resolve(Recipe(output_dir="unused", model={"path": folder}).with_overrides(overrides or {}))


# The mel front end


@pytest.mark.parametrize("samples", [667, 16000, 11333], ids=["a still", "whole hops", "part of a hop"])
def test_the_mel_front_end_equals_its_definition(samples):
    seconds = torch.arange(samples) / 16000
    noise = torch.randn(2, samples, generator=torch.Generator().manual_seed(0))
    waveform = 0.5 * torch.sin(2 * torch.pi * 7000 * seconds**2) + torch.tensor([[0.1], [0.01]]) * noise
    waveform[1, 4000:8000] = 0  # reaches the floor
    ours = log_mel(waveform[None], sample_rate=16000, hop=160, bands=64)[0]
    expected = torch.stack([torch.tensor(tiny.log_mel(channel)) for channel in waveform.double().numpy()])
    assert_close(ours.double(), expected, atol=1e-4, rtol=0)


# Which denoiser trains


@pytest.mark.parametrize(("asked", "folder"), [(False, "transformer_full"), (True, "transformer")])
def test_25_trains_its_full_model_unless_asked_for_the_distilled_one(asked, folder, tiny_model, caplog):
    recipe, family = resolved(tiny_model("ltx25"), {"model.distilled": asked})
    stored = load_file(tiny_model("ltx25") / folder / WEIGHTS)
    assert torch.equal(family.weights("transformer").read("proj_out.weight"), stored["proj_out.weight"])
    scheduler = family.source.load("scheduler").config
    assert (scheduler.use_dynamic_shifting, scheduler.shift_terminal) == ((False, None) if asked else (True, 0.1))
    assert ("wears away" in caplog.text) == (recipe.validation.guidance == 1) == asked
    assert family.process.shift(4096) == pytest.approx(7.768, abs=1e-3)


def test_25_without_its_full_model_is_refused(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("ltx25"), tmp_path / "model", ignore=shutil.ignore_patterns("*_full"))
    with pytest.raises(UserError, match=r"has no transformer_full/.*`model.distilled: true`"):
        resolved(model)
    assert resolved(model, {"model.distilled": True})[1].distilled


def test_a_distilled_release_of_23_trains_with_a_warning(tiny_model, tmp_path, caplog):
    model = shutil.copytree(tiny_model("ltx23"), tmp_path / "model")
    assert not resolved(model)[1].distilled and not caplog.text
    config = model / "scheduler/scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dynamic_shifting": False}))
    assert resolved(model)[1].distilled and "wears away" in caplog.text


@pytest.mark.parametrize("variant", ["ltx23", "ltx25"])
@pytest.mark.parametrize(
    ("file", "distilled"),
    [
        ("distilled/ltx-22b-dev.safetensors", False),
        ("ltx-22b-undistilled.safetensors", False),
        ("ltx-22b-de-distilled.safetensors", False),
        ("ltx-22b-distilled-1.1.safetensors", True),
        ("LTX_Distilled_int8.safetensors", True),
    ],
)
def test_a_single_file_gets_the_scheduler_that_its_name_calls_for(variant, file, distilled, tiny_model):
    source = ModelSource(str(tiny_model(variant)))
    assert choose_denoiser(source, ModelSettings(path=source.path, files={"transformer": file})) == distilled
    assert source.config("scheduler")["use_dynamic_shifting"] != distilled


@pytest.mark.parametrize(
    ("variant", "overrides", "message"),
    [
        ("ltx23", {"model.distilled": True}, "holds only a full model"),
        ("ltx23", {"model.reference_downscale": 2}, "this recipe has neither"),
        ("ltx23", {"model.task": "i2v", "objective.first_frame": 0}, "`objective.first_frame` is 0"),
        ("ltx23", {"data.audio": False, "objective.chunks": {"frames": 2, "context": 1}}, "in one piece"),
        ("ltx-t2v", {"model.distilled": True}, "`model.distilled` means nothing to this ltx"),
        ("ltx-t2v", {"model.reference_downscale": 2}, "`model.reference_downscale` means nothing to this ltx"),
    ],
)
def test_keys_that_cannot_work_are_refused(variant, overrides, message, tiny_model):
    with pytest.raises(UserError, match=message):
        resolved(tiny_model(variant), overrides)


@pytest.mark.parametrize(
    ("path", "billions"),
    [("Lightricks/LTX-2", 1.43), ("diffusers/LTX-2.3-Diffusers", 3.17), ("Lightricks/LTX-2.5-Diffusers", 3.17)],
)
def test_the_derived_connectors_have_the_released_size(path, billions, tiny_model, tmp_path):
    source = ModelSource(str(write_released(path, tiny_model, tmp_path / "model")))
    with torch.device("meta"):
        connectors = source.component_class("connectors").from_config(source.config("connectors"))
    assert connectors.num_parameters() / 1e9 == pytest.approx(billions, abs=0.005)


# What trains


@pytest.mark.parametrize(("audio", "owners"), [(True, PICTURE + SOUND), (False, PICTURE)])
def test_a_lora_adapts_attention_and_feed_forward_layers_that_are_in_use(audio, owners, tiny_model):
    recipe, family = resolved(tiny_model("ltx25"), {"lora": {"rank": 2}, "data.audio": audio})
    trained = build_meta_model("transformer", family, recipe.lora, seed=0).trained()
    assert {name.removeprefix("transformer/").partition(".lora_")[0] for name in trained} == {
        f"transformer_blocks.{block}.{owner}.{layer}"
        for block in range(2)
        for owner in owners
        for layer in (("net.0.proj", "net.2") if owner.endswith("ff") else ("to_q", "to_k", "to_v", "to_out.0"))
    }


def test_the_sounds_adapters_are_not_left_out_of_a_picture_run_without_a_word(tiny_model, caplog):
    recipe, family = resolved(tiny_model("ltx25"), {"lora": {"rank": 2}, "data.audio": False})
    layer = "transformer_blocks.0.audio_attn1.to_q"
    rows, columns = skeleton(family, "transformer").get_submodule(layer).weight.shape
    build_meta_model(
        "transformer", family, recipe.lora, 0, start={layer: (torch.ones(2, columns), torch.ones(rows, 2))}
    )
    assert f"such as {layer}" in caplog.text and "no export will hold" in caplog.text


def test_a_method_that_would_leave_the_sound_untrained_is_refused(tiny_model):
    inputs = {"data.inputs": {"rejected": "aligned"}}
    with pytest.raises(UserError, match=r"DPO has a loss of its own.*`data.audio: false`"):
        configure_method(DPO(), *resolved(tiny_model("ltx25"), inputs))
    configure_method(DPO(), *resolved(tiny_model("ltx25"), inputs | {"data.audio": False}))
    configure_method(type("Hearing", (DPO,), {"scores_audio": True})(), *resolved(tiny_model("ltx25"), inputs))


@pytest.mark.parametrize("name", [pytest.param("ltx2", marks=pytest.mark.full), "ltx25"])
def test_a_full_finetune_of_the_picture_trains_exactly_what_gets_a_gradient(name, tiny_model):
    variant = Variant(name, tiny_model(name), {"data.audio": False})
    model, batch = variant.denoiser(), variant.batch()
    assert AUDIO not in batch.streams
    variant.predict(model, batch).square().mean().backward()
    trained = build_meta_model("transformer", variant.family, None, seed=0).trained()
    assert trained.keys() == {f"transformer/{key}" for key, one in model.named_parameters() if one.grad is not None}


@torch.no_grad()
def test_a_silent_sample_is_predicted_as_in_the_picture_only_mode(variants):
    variant = variants("ltx25")
    batch = variant.batch(clean=variant.media["mean"].expand(2, -1, -1, -1, -1), silent=(False, True))
    heard, silent = variant.predict(variant.denoiser(), batch)
    picture = replace(sample_of(batch, 1), streams={}, silent=())
    assert variant.family.pack(picture, torch.float32)["isolate_modalities"]
    (alone,) = variant.predict(variant.stock.transformer, picture)
    assert_close(silent, alone, atol=1e-5, rtol=0)
    assert (heard - alone).abs().max() > 1e-3


# Keyframes


@torch.no_grad()
@pytest.mark.parametrize("chosen", [(), (2,), (1, 4)])
def test_unused_places_for_keyframes_change_neither_picture_nor_sound(chosen, variants):
    variant = variants("ltx25-keyframes")
    batch = variant.batch()
    batch.conditions[KEYFRAMES] = torch.tensor([[at in chosen for at in range(5)]])
    arguments = variant.family.pack(batch, torch.float32)
    video, audio = variant.denoiser()(**arguments)

    real = arguments.pop("video_self_attention_mask")[0, 0]
    assert (len(real), real.sum()) == (6 * (5 + 3), 6 * (5 + len(chosen)))
    arguments |= {name: arguments[name][:, real] for name in ("hidden_states", "timestep")}
    arguments["video_coords"] = arguments["video_coords"][:, :, real]
    assert (24 * arguments["video_coords"][0, 0, 30::6, 0]).round().tolist() == [8 * at - 7 for at in chosen]
    assert_close(arguments["hidden_states"][0, 30:].T, variant.media["stills"][:, list(chosen)].flatten(1))
    assert_close((video[:, real], audio), variant.stock.transformer(**arguments), atol=1e-5, rtol=0)


@torch.no_grad()
def test_masked_keys_never_number_64_more_than_a_multiple_of_128(variants):
    variant = variants("ltx25-keyframes")
    stills = torch.randn(variant.family.geometry.channels, 5, 2, 4, generator=torch.Generator().manual_seed(0))
    batch = variant.batch(clean=stills[None])
    batch.conditions.update({"stills": stills[None], KEYFRAMES: torch.tensor([[False, True, False, False, False]])})
    arguments = variant.family.pack(batch, torch.float32)
    video, audio = variant.denoiser()(**arguments)

    assert video.shape[1] == 128
    arguments |= {name: arguments[name][:, :64] for name in ("hidden_states", "timestep")}
    arguments |= {name: arguments[name][:, :, :64] for name in ("video_coords", "video_self_attention_mask")}
    assert_close((video[:, :64], audio), variant.denoiser()(**arguments), atol=1e-5, rtol=0)


def drawn_batches(variant, folder, overrides, steps):
    """What a run packs, from the variant's clip and from a silent one."""
    recipe = variant.training_recipe(folder, overrides | {"data.workers": 0, "data.batch_size": 2})
    frames, height, width = variant.size
    write_clip(folder / "data/silent.mp4", frames=frames, height=height, width=width, fps=24, caption="calm")
    with Trainer(recipe) as trainer, patch.object(LTX2, "pack", autospec=True, side_effect=LTX2.pack) as pack:
        reports = [trainer.step() for _ in range(steps)]
    assert all(0 < report.grad_norm < float("inf") for report in reports)
    return [call.args[1] for call in pack.call_args_list]


@pytest.mark.slow
def test_later_frames_are_given_beside_the_clip_which_stays_scored(variants, tmp_path):
    batches = drawn_batches(variants("ltx25-keyframes"), tmp_path, {"objective.first_frame": 1.0}, steps=6)
    assert all(sorted(batch.silent) == [False, True] for batch in batches)
    for batch in batches:
        assert batch.given.tolist() == [[True] + 4 * [False]] * 2
        assert batch.mask[:, :, 1:].all() and batch.levels[:, 1:].all()
    chosen = torch.cat([batch.conditions[KEYFRAMES] for batch in batches])
    assert not chosen[:, 0].any() and 0 < chosen[:, -1].sum() < len(chosen)
    assert set(chosen[:, 1:-1].sum(1).tolist()) == {0, 1, 2}


@pytest.mark.gpu
def test_all_conditions_train_together_on_a_gpu(variants, tmp_path):
    overrides = {"train.precision": "bf16", "train.activation_checkpointing": "full"}
    batches = drawn_batches(variants("ltx25-keyframes"), tmp_path, overrides, steps=2)
    assert all(batch.noisy.is_cuda and any(batch.silent) for batch in batches)


# Sampling


def denoiser_calls(variant, **changes):
    model, calls = variant.denoiser(), []
    model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    pipeline = variant.family.pipeline({"transformer": model}, CPU, text=False)
    pipeline.set_progress_bar_config(disable=True)
    variant.family.generate(pipeline, replace(request_for(variant), frames=9, height=64, width=64, **changes))
    return calls


def test_a_single_step_is_refused_before_any_weights_load(tiny_model):
    with pytest.raises(UserError, match=r"at least 2 steps with this model\. Raise `steps`"):
        asked_spec({"prompt": "a fox", "steps": 1}, *resolved(tiny_model("ltx25")), (9, 64, 64))


def test_the_distilled_model_samples_at_its_own_levels_with_no_guidance(tiny_model):
    variant = Variant("ltx25", tiny_model("ltx25"), {"model.distilled": True})
    calls = denoiser_calls(variant, **variant.recipe.validation.model_dump(include={"steps", "guidance"}))
    assert [call["sigma"].item() / 1000 for call in calls] == pytest.approx(DISTILLED_SIGMA_VALUES)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "guidance", "samples"), [("ltx25", 1, [1]), ("ltx25", None, [2, 1, 1]), ("ltx2", 4, [2, 1])]
)
def test_a_guidance_of_one_turns_off_all_four_kinds(name, guidance, samples, variants):
    calls = denoiser_calls(variants(name), guidance=guidance)
    assert [len(call["hidden_states"]) for call in calls] == 2 * samples


# The guide

GUIDE = (Path(__file__).parents[2] / "docs/ltx2.md").read_text(encoding="utf-8")
RECIPES = {re.search(r"outputs/\S+", text)[0]: text for text in re.findall(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)}
SMALL = ["data.resolution=64", "data.frames=33", "data.workers=0", "train.steps=2", "validation.steps=2"]


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("output", RECIPES)
def test_a_recipe_of_the_guide_trains_and_makes_its_samples(output, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.yaml").write_text(RECIPES[output], encoding="utf-8")
    recipe = Recipe.load("my.yaml")
    write_sounding_clip("my_clips/dance.mp4", 40, 64, 64, caption="a dance")
    for name in recipe.data.inputs:
        write_still(f"my_clips/dance.{name}.png", 64, 64, seed=1)
    for seed, file in enumerate(re.findall(r"\w+\.(?:png|mp4)", RECIPES[output])):
        write_clip(file, 40, seed=seed) if file.endswith(".mp4") else write_still(file, 90, 40, seed=seed)
    model = tiny_model(RELEASED[recipe.model.path].variant)

    assert main(["train", "--recipe", "my.yaml", f"model.path={model}", *SMALL]) == 0
    videos = RunFolder(Path(output)).sample_videos(2)
    assert len(videos) == len(recipe.validation.prompts) > 0
    for video in videos:
        with av.open(video) as file:
            assert file.streams.audio
