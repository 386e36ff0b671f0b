"""`finetune sample` gives the videos that stock diffusers gives with the run's exports."""

import json
import re
import shutil
import weakref

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from hypothesis import given
from hypothesis import strategies as st

from finetune import Trainer
from finetune.artifacts.video import Take, write_takes
from finetune.cli import main
from finetune.engine import sample_videos as sampling
from finetune.families.base import Family
from finetune.sampling import compare
from finetune.sampling.grid import Grid
from tests.support.media import write_clip, write_still
from tests.support.runs import FULL
from tests.support.tiny import SHALLOW
from tests.support.variants import Variant, matrix
from tests.support.videos import difference, exact_frames, read_sound, read_video, stock_frames

pytestmark = pytest.mark.shallow

SIZE = (5, 32, 32)
KEYS = {
    "train": {"steps": 2, "batches_per_step": 1, "ema": 0.5, "precision": "fp32"},
    "optimizer.lr": 0.05,
    "checkpoint": {"every": 1, "keep": 1},
    "validation": {"steps": 2, "frames": 5, "height": 32, "width": 32, "prompts": ["a fox"]},
}


def train(recipe):
    """The run's folder, and the last video that it made of its prompt."""
    with exact_frames(sampling) as written, Trainer(recipe) as trainer:
        trainer.fit()
    return recipe.output_dir, list(written.values())[-1]


def sample(run, *flags):
    with exact_frames(compare) as written:
        assert main(["sample", str(run), "--prompt", "a fox", *map(str, flags)]) == 0
    return {path.stem: frames for path, frames in written.items()}


@pytest.fixture(scope="module")
def lora_run(new_recipe):
    return train(new_recipe(KEYS))


@pytest.mark.slow
def test_steps_by_strengths_are_the_stock_loaders(lora_run, tiny_model, tmp_path, capsys):
    run = shutil.copytree(lora_run[0], tmp_path / "moved")
    videos = sample(run, "--step", 1, 2, "--strength", 0, "--strength", 0.5, "--seed", 3, "--guidance", 2)
    stock = WanPipeline.from_pretrained(tiny_model(SHALLOW))
    for step in ("step-000001", "step-000002"):
        stock.load_lora_weights(
            run / "snapshots" / step, weight_name="pytorch_lora_weights.safetensors", adapter_name=step
        )
        for strength in (0, 0.5):
            stock.set_adapters(step, float(strength))
            expected = stock_frames(stock, "a fox", SIZE, seed=3, guidance_scale=2)
            assert difference(videos[f"{step}-strength-{strength}"], expected) <= 1
    assert len({frames.tobytes() for frames in videos.values()}) == 4

    folder = run / "samples/compare-001"
    assert str(folder / "grid.mp4") in capsys.readouterr().out
    grid, rate = read_video(folder / "grid.mp4")
    assert (len(grid), rate) == (5, 16)
    assert difference(videos["grid"][:, -132:-4:4, -132:-4:4], videos["step-000002-strength-0.5"]) == 0
    settings = json.loads((folder / "settings.json").read_text())
    assert settings["seed"] == 3 and all((folder / video["file"]).is_file() for video in settings["videos"])


@pytest.mark.slow
def test_the_average_repeats_the_runs_own_sample_without_the_text_encoder(lora_run, monkeypatch):
    run, validated = lora_run
    encoders, load, build = [], Family.load_component, compare.SavedModel

    def loaded(self, name, *arguments):
        component = load(self, name, *arguments)
        encoders.extend([weakref.ref(component)] if name == "text_encoder" else [])
        return component

    def built(*arguments):
        assert [encoder() for encoder in encoders] == [None]
        return build(*arguments)

    monkeypatch.setattr(Family, "load_component", loaded)
    monkeypatch.setattr(compare, "SavedModel", built)
    assert difference(sample(run, "--ema")["step-000002-strength-1"], validated) <= 1
    assert len(encoders) == 1


@pytest.mark.slow
def test_a_full_finetune_blends_its_weights(new_recipe, tiny_model):
    run, _ = train(new_recipe(KEYS, FULL, {"optimizer.lr": 0.01}))
    videos = sample(run, "--strength", 0.25, 1, 0)
    base, trained = (WanPipeline.from_pretrained(folder) for folder in (tiny_model(SHALLOW), run / "export"))
    assert difference(videos["step-000002-strength-0"], stock_frames(base, "a fox", SIZE)) <= 1
    assert difference(videos["step-000002-strength-1"], stock_frames(trained, "a fox", SIZE)) <= 1
    with torch.no_grad():
        for old, new in zip(base.transformer.parameters(), trained.transformer.parameters(), strict=True):
            old.add_(0.25 * (new - old))
    assert difference(videos["step-000002-strength-0.25"], stock_frames(base, "a fox", SIZE)) <= 1
    assert difference(videos["step-000002-strength-0.25"], videos["step-000002-strength-1"]) > 1


@pytest.mark.slow
def test_several_runs_and_prompts_are_each_what_they_are_alone(lora_run, new_recipe, tmp_path, monkeypatch, caplog):
    own = {"lora.rank": 2, "train.steps": 1, "validation": KEYS["validation"] | {"seed": 5, "width": 64, "steps": 3}}
    runs = [lora_run[0], train(new_recipe(KEYS, own))[0]]
    models, build = [], compare.SavedModel

    def built(*arguments):
        assert not any(model() for model in models)
        model = build(*arguments)
        models.append(weakref.ref(model.denoisers["transformer"]))
        return model

    monkeypatch.setattr(compare, "SavedModel", built)
    with exact_frames(compare) as written:
        flags = ["--prompt", "a hen", "--prompt", "a fox", "--strength", "0", "1", "--output", str(tmp_path)]
        assert main(["sample", *map(str, runs), *flags]) == 0
    assert "To make them alike, give --steps." in caplog.text
    listed = json.loads((tmp_path / "settings.json").read_text())["videos"]
    videos = {(one["run"], one["prompt"], one["strength"]): written[tmp_path / one["file"]] for one in listed}
    assert len({frames.tobytes() for frames in videos.values()}) == 8
    for run in runs:
        (alone, _) = sample(run, "--seed", 0, "--width", 32, "--output", tmp_path / run.name).values()
        assert difference(videos[str(run), "a fox", 1], alone) == 0
    assert difference(written[tmp_path / "grid.mp4"][:, -132:-4:4, -132:-4:4], alone) == 0


@pytest.mark.slow
def test_given_frames_make_the_video_that_validation_made_of_them(new_recipe, tmp_path):
    stills = [write_still(tmp_path / f"{seed}.png", 32, 32, seed=seed) for seed in range(2)]
    given = {"last_image": stills[0], "keyframes": {12: stills[1]}, "extend": write_clip(tmp_path / "a.mp4", 5, 32, 32)}
    keys = {
        "train.steps": 1,
        "validation": KEYS["validation"] | {"frames": 17, "prompts": [given | {"prompt": "a fox"}]},
    }
    run, validated = train(new_recipe(KEYS, keys, {"train.ema": None}, variant="wan22-ti2v"))
    videos = sample(run, "--last-image", stills[0], "--keyframe", f"12={stills[1]}", "--extend", given["extend"])
    assert difference(videos["step-000001-strength-1"], validated) <= 1
    assert difference(sample(run)["step-000001-strength-1"], validated) > 1


@pytest.mark.slow
def test_inputs_make_the_video_that_the_report_shows_beside_them(tiny_model, tmp_path):
    variant = Variant("wan21-vace-edit", tiny_model("wan21-vace-edit"))
    inputs = variant.write_prompt_files(tmp_path)["inputs"]
    keys = {"train.steps": 1, "validation": {"steps": 2, "prompts": [{"prompt": "a fox", "inputs": inputs}]}}
    run, validated = train(variant.training_recipe(tmp_path, keys))
    videos = sample(run, *(f"--input={name}={file}" for name, file in inputs.items()))
    assert difference(videos["step-000001-strength-1"], validated) <= 1
    assert difference(sample(run, f"--input=control={inputs['control']}")["step-000001-strength-1"], validated) > 1
    page = (run / "report.html").read_text(encoding="utf-8")
    shown = re.findall(r'src="(samples/step-000001/input-[^"]+)"[^\n]*\n<figcaption>(\w+)', page)
    assert {name for file, name in shown if (run / file).is_file()} == inputs.keys()


@pytest.mark.slow
@pytest.mark.full
def test_an_extra_is_a_file_or_a_number(new_recipe, tmp_path):
    row = {"video": str(write_clip(tmp_path / "a.mp4", 5)), "caption": "a", "actions": [[1, 1]] * 5, "speed": 1}
    keys = {"model.family": "examples.action_family:ActionWan", "data.sources": [], "validation.prompts": []}
    keys["data.extras"] = {"actions": "per_frame", "speed": "scalar"}
    np.save(tmp_path / "left.npy", np.full((5, 2), -9))
    with Trainer(new_recipe(KEYS, keys), dataset=[row]) as trainer:
        trainer.step()
        expected = trainer.generate("a fox", extras={"actions": tmp_path / "left.npy", "speed": 0.5}).frames
    run = trainer.recipe.output_dir
    videos = sample(run, "--extra", f"actions={tmp_path / 'left.npy'}", "--extra", "speed=0.5")
    assert difference(videos["step-000001-strength-1"], expected) <= 1
    assert difference(sample(run)["step-000001-strength-1"], expected) > 1
    assert json.loads((run / "samples/compare-001/settings.json").read_text())["extras"]["speed"] == 0.5


@pytest.mark.gpu
def test_two_runs_take_turns_on_a_gpu(new_recipe, tmp_path):
    runs = [train(new_recipe(KEYS, {"train.steps": 1, "train.precision": "bf16", "seed": n}))[0] for n in range(2)]
    flags = ["--prompt", "a hen", "--prompt", "a fox", "--last-image", str(write_still(tmp_path / "last.png"))]
    with exact_frames(compare) as written:
        assert main(["sample", *map(str, runs), *flags]) == 0
    assert len({frames.tobytes() for frames in written.values()}) == 5


USUAL = ("wan22-a14b-t2v", "cosmos2-i2v", "skyreels-df")  # two experts; no LoRA mixin, and an image; a rollout


@pytest.mark.slow
@pytest.mark.parametrize("name", matrix(USUAL))
def test_every_variant_samples_as_it_did_in_training(name, tiny_model, tmp_path):
    variant = Variant(name, tiny_model(name))
    own = {"image": write_still(tmp_path / "first.png", 50, 70)} if variant.family.task == "i2v" else {}
    keys = {"train.steps": 2, "optimizer.lr": 0.1}
    if name == "skyreels-df":
        keys["objective.chunks"], own["frames"] = {"frames": 2, "context": 2}, 21
    files = variant.write_prompt_files(tmp_path)
    flags = [f"--{key}={value}" for key, value in own.items()]
    flags += [f"--input={name}={file}" for name, file in files.get("inputs", {}).items()]
    flags += [f"--last-image={files['last_image']}"] if "last_image" in files else []
    with variant.contract.sampling():
        recipe = variant.training_recipe(
            tmp_path, keys | {"validation": {"steps": 3, "prompts": [own | files | {"prompt": "a fox"}]}}
        )
        run, validated = train(recipe)
        videos = sample(run, "--strength", 0, 1, *flags)
    assert len(validated) == own.get("frames", variant.size[0])
    assert difference(videos["step-000002-strength-1"], validated) <= 1
    assert difference(videos["step-000002-strength-0"], validated) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step 7", "Choose among steps 1, 2"),
        ("--step 1 --ema", "holds no moving average"),
        ("--frames 6", "frames must be 4k+1, such as 5 or 9. See --frames"),
        ("--height 0", "--height cannot be 0"),
        ("--guidance nan", "--guidance cannot be nan"),
        ("--strength inf", "--strength takes finite numbers"),
        ("--image a.png", "text-to-video. Remove --image"),
        ("--last-image a.png", "Correct --last-image"),
        ("--keyframe 4=a.png", "Correct --keyframe."),
        ("--keyframe last=a.png", "--keyframe takes a frame's number"),
        ("--extend a.mp4", "Correct --extend"),
        ("--input control=a.mp4", "Correct --input."),
        ("--input a.mp4", "needs a name and a value"),
        ("--input control=a.mp4 --input control=b.mp4", "--input gives control twice"),
        ("--extra speed=2", "Correct --extra."),
        ("--step best", "held-out"),
        ("--output {taken}", "grid.mp4 exists and would be lost"),
        ("--output {taken}/grid.mp4/inside", "Cannot write to"),
    ],
)
def test_wrong_input_is_refused_before_weights_load(lora_run, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.setattr(Family, "load_component", lambda *_: pytest.fail("Weights were loaded."))
    (tmp_path / "grid.mp4").write_text("mine")
    words = [word.format(taken=tmp_path) for word in flags.split()]
    assert main(["sample", str(lora_run[0]), "--prompt", "a", *words]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "grid.mp4").read_text() == "mine"


def test_a_folder_that_is_no_run_is_refused(tmp_path, capsys):
    assert main(["sample", str(tmp_path), "--prompt", "a"]) == 2
    assert "is not a run" in capsys.readouterr().err


@given(rows=st.integers(1, 12), columns=st.integers(1, 8), size=st.sampled_from([(16, 16), (480, 832), (1280, 720)]))
def test_a_grid_fits_a_4k_screen_and_has_its_labels(rows, columns, size):
    labels = f"{'run-' * 50}\nstep 100,000 EMA", f"1. {'a WIDE fox ' * 50}\nstrength 0.75"
    grid = Grid([labels[0]] * rows, [labels[1]] * columns, (1, *size))
    assert grid.frames.shape[1] <= 2304 and grid.frames.shape[2] <= 4096
    top, left = grid._corner(rows - 1, columns - 1)
    assert grid.frames[0, top:, : grid._left].max() > 200 and grid.frames[0, : grid._top, left:].max() > 200
    grid.place(rows - 1, columns - 1, Take(np.full((1, 8, 8, 3), 99, np.uint8)))
    assert (grid.frames[0, top:-4, left:-4] == 99).all()


def test_a_grid_plays_once_for_each_sound_in_time_with_the_outlined_cell(tmp_path):
    """Each cell flashes and clicks at a frame of its own, at its own sample rate. One has no sound."""
    grid, fps, count = Grid(["a", "b"], ["c", "d"], (12, 16, 16)), 24, 12
    cells = {(1, 1): (9, 48000, 2), (0, 0): (2, 24000, 2), (0, 1): (4, None, 0), (1, 0): (6, 32000, 1)}
    for cell, (at, rate, channels) in cells.items():
        frames, audio = np.zeros((count, 16, 16, 3), np.uint8), None
        frames[at] = 255
        if rate:
            audio = np.zeros((channels, rate))  # too long, as a decoder's may be
            audio[:, rate * at // fps] = 1
        grid.place(*cell, Take(frames, audio, rate))
    write_takes(tmp_path / "grid.mp4", grid.takes(), fps)

    frames, (sound, rate) = read_video(tmp_path / "grid.mp4")[0], read_sound(tmp_path / "grid.mp4")
    assert len(frames) == 3 * count
    for turn, heard in enumerate([(0, 0), (1, 0), (1, 1)]):
        shown, corners = frames[turn * count :][:count], {cell: grid._corner(*cell) for cell in cells}
        edges = [shown[:, [y - 2, y + 130, y + 64], [x + 64, x + 64, x - 2], 0] for y, x in corners.values()]
        assert [edge.min() > 200 for edge in edges] == [cell == heard for cell in cells]
        flash = shown[:, corners[heard][0] + 64, corners[heard][1] + 64, 0].argmax()
        click = sound[0, turn * count * rate // fps :][: count * rate // fps].argmax()
        assert click / rate == pytest.approx(flash / fps, abs=1e-4)
