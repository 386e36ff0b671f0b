"""LTX-2's and H3's exports, from a Trainer to the video that the code on their card writes."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import finetune
from finetune import Trainer
from finetune.artifacts.export import write_export
from finetune.artifacts.hub import push_export
from finetune.cli import main
from finetune.sampling import compare
from tests.support.exports import random_lora, run_snippet, setup, stock_processor, true_deltas, write_card_files
from tests.support.hub import stand_in_hub
from tests.support.tiny import VARIANTS
from tests.support.variants import Variant, contract_of
from tests.support.videos import difference, exact_frames, read_sound, read_video

INDEX = "modular_model_index.json"
WITH_SOUND = [name for name in VARIANTS if contract_of(name).sound]
QUICK = {"train.steps": 2, "optimizer.lr": 0.02, "validation.steps": 2, "validation.shift": None}


@torch.no_grad()
def predictions(variant, model):
    return variant.predict_streams(model, variant.batch())


def assert_computes(variant, pipeline, expected):
    """For picture and sound, and the base model is far from doing so."""
    found = predictions(variant, getattr(pipeline, variant.family.denoisers[0].name))
    untrained = predictions(variant, variant.denoiser())
    assert found.keys() == ({"video", "audio"} if variant.family.trains_audio else {"video"})
    assert_close(found, expected, atol=1e-4, rtol=0)
    assert all((untrained[name] - expected[name]).abs().max() > 1e-2 for name in found)


def run_card(folder, variant):
    """As it stands, but on the CPU and with a seed."""
    write_card_files(folder, variant)
    text = (folder / "README.md").read_text(encoding="utf-8").replace("torch.cuda.is_available()", "False")
    seeded = text.replace("= pipe(", "= pipe(generator=torch.Generator().manual_seed(0),")
    (folder / "README.md").write_text(seeded, encoding="utf-8")
    return run_snippet(folder)


def generate_as_the_card(trainer, variant, folder):
    objective, (frames, height, width) = variant.recipe.objective, variant.size
    write_card_files(folder, variant)
    given = variant.write_prompt_files(folder)
    if objective.first_frame or variant.family.task == "i2v":
        given["image"] = folder / "first_frame.png"
    if objective.keyframes:  # the card's is in the middle latent frame
        middle = variant.family.geometry.latent_size(variant.size)[0] // 2
        given["keyframes"] = {8 * middle - 7: folder / "keyframe.png"}
    size = {"frames": variant.family.call_frames(frames), "height": height, "width": width}
    return trainer.generate("your prompt", seed=0, **size, **given)


def assert_card_equals(folder, variant, expected, video):
    made = run_card(folder, variant)
    assert_computes(variant, made["pipe"], expected)
    assert difference((255 * made["frames"]).round(), video.frames) <= 1
    assert_close(made["audio"][:, : video.audio.shape[1]].numpy(), video.audio, atol=1e-4, rtol=0)
    (frames, fps), (sound, rate) = read_video(folder / "video.mp4"), read_sound(folder / "video.mp4")
    assert (frames.shape, fps, rate) == (video.frames.shape, video.fps, video.sample_rate)
    assert sound.shape[1] / rate == pytest.approx(len(frames) / fps, abs=0.1) and np.abs(sound).max() > 0


def train_and_check(variant, folder, formats, overrides=None):
    with Trainer(variant.training_recipe(folder, QUICK | (overrides or {}))) as trainer:
        trainer.fit()
        expected, video = predictions(variant, trainer.model), generate_as_the_card(trainer, variant, folder)
    for format in formats:
        assert main(["export", str(folder / "run"), "--format", format, "--output", str(folder / format)]) == 0
        assert_card_equals(folder / format, variant, expected, video)


@pytest.mark.full
@pytest.mark.parametrize("name", WITH_SOUND)
def test_each_format_of_a_lora_makes_the_trainers_picture_and_sound(name, tiny_model, tmp_path):
    train_and_check(Variant(name, tiny_model(name)), tmp_path, ("diffusers", "comfyui", "merged"))


@pytest.mark.full
@pytest.mark.parametrize("name", WITH_SOUND)
def test_a_full_finetune_makes_the_trainers_picture_and_sound(name, tiny_model, tmp_path):
    train_and_check(Variant(name, tiny_model(name)), tmp_path, ("diffusers",), {"lora": None, "optimizer.lr": 3e-3})


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("h3", {"validation.shift": 5}),
        ("h3", {"data.audio": False}),
        ("ltx25", {"model.distilled": True, "validation.steps": 8}),
    ],
    ids=["shifted", "picture-alone", "distilled"],
)
def test_the_card_samples_with_the_runs_settings(name, keys, tiny_model, tmp_path):
    variant = Variant(name, tiny_model(name), keys)
    train_and_check(variant, tmp_path, ("diffusers",), keys)


def random_export(model, folder, variant, format="diffusers"):
    """The export of a random LoRA, and what its denoiser should predict."""
    bucket = dict(zip(("frames", "height", "width"), variant.size, strict=True))
    recipe, family = setup(model, folder, variant.overrides | {"data.buckets": [bucket], "validation.steps": 2})
    trained = random_lora(family, lambda name: name.endswith("proj_out"))
    adapted = variant.denoiser().requires_grad_(False)
    for module, delta in true_deltas(trained[family.denoisers[0].name]).items():
        adapted.get_submodule(module).weight += delta
    return write_export(folder / format, recipe, family, trained, step=1, format=format), predictions(variant, adapted)


@pytest.mark.parametrize(("name", "format"), [("ltx25", "diffusers"), ("h3", "merged")])
def test_a_cards_code_writes_a_video_with_sound(name, format, tiny_model, tmp_path):
    variant = Variant(name, tiny_model(name))
    folder, expected = random_export(variant.folder, tmp_path, variant, format)
    folder = folder.rename(tmp_path / "moved")
    pipe = run_card(folder, variant)["pipe"]
    assert_computes(variant, pipe, expected)
    assert np.abs(read_sound(folder / "video.mp4")[0]).max() > 0
    assert variant.family.licence.note in (folder / "README.md").read_text(encoding="utf-8")
    if name == "ltx25":
        assert pipe.scheduler.config.use_dynamic_shifting and pipe.scheduler.config.shift_terminal == 0.1


def test_a_cards_code_stops_at_a_part_that_diffusers_only_warns_of(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("h3"), tmp_path / "model")
    recipe, family = setup(model, tmp_path)
    folder = write_export(tmp_path / "export", recipe, family, random_lora(family), step=1)
    (model / "transformer/diffusion_pytorch_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(RuntimeError, match=r"\['transformer'\] did not load"):
        run_snippet(folder)


@pytest.mark.full
@pytest.mark.parametrize("format", ["diffusers", "merged"])
def test_a_pushed_export_of_a_modular_pipeline_loads_from_the_hub(format, tiny_model, tmp_path, monkeypatch):
    variant, model = Variant("h3", tiny_model("h3")), shutil.copytree(tiny_model("h3"), tmp_path / "model")
    index = json.loads((model / INDEX).read_text())
    index["vae"][2]["pretrained_model_name_or_path"] = "lab/parts"
    (model / INDEX).write_text(json.dumps(index))
    shutil.move(model / "vae", tmp_path / "parts/vae")
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("lab/h3", model)
        hub.publish("lab/parts", tmp_path / "parts")
        folder, expected = random_export("lab/h3", tmp_path, variant, format)
        push_export(folder, "me/tuned")
        (tmp_path / "README.md").write_bytes(hub.repositories["me/tuned"].files["README.md"])
        assert_computes(variant, run_card(tmp_path, variant)["pipe"], expected)
        assert not any(file.startswith("transformer_ref/diffusion") for file in hub.downloads)
        if format == "merged":
            assert_computes(variant, load_plainly(variant, "me/tuned"), expected)


def load_plainly(variant, path):
    """With no more arguments than diffusers' own examples have."""
    pipe = variant.family.pipeline_class.from_pretrained(path)
    if variant.family.source.is_modular:
        with stock_processor():
            pipe.load_components(workflow=variant.family.workflow)
        assert set(pipe.null_component_names) == set(variant.family.source.left_out)
    return pipe


@pytest.mark.full
@pytest.mark.parametrize("name", ["ltx25", "h3", "h3-ref"])
def test_every_way_to_save_and_sample_gives_the_trainers_model(name, tiny_model, tmp_path):
    variant = Variant(name, tiny_model(name))
    denoiser, recipe = variant.family.denoisers[0].name, variant.training_recipe(tmp_path, QUICK)
    given = variant.write_prompt_files(tmp_path) | dict(zip(("frames", "height", "width"), variant.size, strict=True))
    with Trainer(recipe) as trainer:
        trainer.fit()
        expected, video = predictions(variant, trainer.model), trainer.generate("a fox", **given)
        trainer.model.save_pretrained(tmp_path / "alone")
        trainer.model.save_lora_adapter(tmp_path / "adapter")
        trainer.pipeline().save_pretrained(tmp_path / "live")
        base = os.path.relpath(variant.folder)
        finetune.save_pipeline(trainer.accelerator, trainer.models, base, tmp_path / "saved")
        trainer.export(tmp_path / "merged", format="merged")

    for saved in "live", "saved", "merged":
        pipe = load_plainly(variant, (tmp_path / saved).rename(tmp_path / f"moved-{saved}"))
        assert_computes(variant, pipe, expected)
        assert pipe.scheduler.config.get("use_dynamic_shifting", True)
    alone = type(getattr(pipe, denoiser)).from_pretrained(tmp_path / "alone")
    adapted = variant.denoiser()
    adapted.load_lora_adapter(tmp_path / "adapter", prefix=None, weight_name="pytorch_lora_weights.safetensors")
    for model in alone, adapted:
        assert_close(predictions(variant, model), expected, atol=1e-4, rtol=0)

    for folder in tmp_path / "run/export", tmp_path / "moved-merged":
        again = finetune.load_export(folder, tmp_path / "run/recipe.yaml").generate("a fox", **given)
        assert difference(again.frames, video.frames) <= 1
        assert_close(again.audio, video.audio, atol=1e-4, rtol=0)
    inputs = [f"--input={name}={file}" for name, file in given.get("inputs", {}).items()]
    with exact_frames(compare) as written:
        assert main(["sample", str(tmp_path / "run"), "--prompt", "a fox", *inputs]) == 0
    (file,) = (path for path in written if path.name.startswith("step-"))
    assert difference(written[file], video.frames) <= 1 and read_sound(file)[1] == video.sample_rate


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ltx25", "h3"])
def test_a_cards_code_runs_on_a_gpu(name, tiny_model, tmp_path):
    variant = Variant(name, tiny_model(name))
    folder, _ = random_export(variant.folder, tmp_path, variant)
    assert run_snippet(folder)["pipe"].transformer.device.type == "cuda"
    assert np.abs(read_sound(folder / "video.mp4")[0]).max() > 0
