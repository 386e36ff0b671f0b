"""Runs of the families with sound: their two losses wherever they are shown, and videos that keep their sound."""

import io
import logging
import wave
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from finetune import Recipe, Trainer, UserError, load_export
from finetune.cli import main
from finetune.data import BatchSampler, MicroBatch
from finetune.engine import start
from finetune.engine.held_out_loss import LEVELS, evaluate
from finetune.engine.plan import build_update
from finetune.methods import Method
from finetune.sampling.video import Video
from tests.support.media import write_clip
from tests.support.ranks import run_ranks
from tests.support.runs import metrics
from tests.support.sounds import add_track, click, write_sounding_clip
from tests.support.variants import matrix
from tests.support.videos import read_sound, read_video, validations

SIDE, FPS, CLICK = 64, 24, 0.2
FRAMES = {"ltx2": 9, "ltx23": 9, "h3": 22}
FROM_A_FRAME = {"ltx2": {"objective.first_frame": 0.5}, "h3": {"model.task": "i2v"}}
BELL = {"validation.prompts": ["a bell"]}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Of the three that train, two have sound. Of the two that are held out, one has a click."""
    folder = tmp_path_factory.mktemp("sounding")
    for seed, name in enumerate(("train/heard-0", "train/heard-1", "train/silent", "held/silent", "held/heard")):
        write = write_sounding_clip if "heard-" in name else write_clip
        write(folder / f"{name}.mp4", 22, SIDE, SIDE, fps=FPS, seed=seed, caption="waves")
    add_track(folder / "held/heard.mp4", click(1, CLICK))
    return folder


@pytest.fixture(scope="module")
def sound_recipe(tiny_model, clips, shared_cache, tmp_path_factory):
    def recipe(variant, *overrides, held="held"):
        sources = [clips / "train", {"path": clips / held, "role": "holdout"}]
        bucket = {"frames": FRAMES[variant], "height": SIDE, "width": SIDE, "batch_size": 2}
        return Recipe(
            output_dir=tmp_path_factory.mktemp("run"),
            model={"path": tiny_model(variant)},
            lora={"rank": 4},
            data={"sources": sources, "buckets": [bucket], "cache_dir": shared_cache},
            optimizer={"lr": 0.02},
            train={"steps": 2, "batches_per_step": 2, "precision": "fp32"},
            validation={"steps": 2, "guidance": 1, "drift": 0},
        ).with_overrides({key: value for layer in overrides for key, value in layer.items()})

    return recipe


@dataclass
class Trained:
    folder: Path
    video: Video  # from `generate`, at the end
    held_out: dict  # by file and level: its whole loss and its video loss at the end, from a pass of its own
    messages: list


@pytest.fixture(scope="module", params=matrix(["ltx2"], FRAMES))
def trained(request, sound_recipe):
    pytest.importorskip("tensorboard")
    recipe = sound_recipe(request.param, BELL, {"logging": {"trackers": ["tensorboard"], "every": 2}})
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("finetune"), "handlers", [handler])
        with Trainer(recipe) as trainer:
            trainer.fit()
            return Trained(recipe.output_dir, trainer.generate("a bell"), one_by_one(trainer._live.run), messages)


def one_by_one(run):
    (batch,) = BatchSampler(run.cache.survey.holdout, run.recipe.seed).batches(0, 1)
    singles = [MicroBatch(batch.bucket, (sample,)) for sample in batch.samples]
    update = build_update(0, singles, run.family.denoisers[0], run.roles.first, run.family)
    found = {Path(path).stem: [] for path in update.paths}
    for level in LEVELS:
        losses = evaluate(run, Method(), update, level, lambda: False)
        for position, rows in enumerate(found.values()):
            rows.append((losses.by_position[position], losses.by_stream["video"][position]))
    return {name: np.mean(rows, axis=0) for name, rows in found.items()}


def assert_in_time(heard, made):
    """The codec rounds the sound, but it is most like the original where it is not shifted at all."""
    count = min(heard.shape[1], made.shape[1])
    assert count > 0.8 * made.shape[1]
    for ours, theirs in zip(heard[:, :count], made[:, :count], strict=True):
        ours, theirs = (np.fft.rfft(one - one.mean(), 2 * count) for one in (ours, theirs))
        assert np.fft.irfft(ours * theirs.conj()).argmax() == 0


def test_a_step_has_both_losses_of_each_clip_and_the_mean_of_those_with_sound(trained):
    for line in metrics(trained.folder):
        video, audio = line["video_losses"], line["audio_losses"]
        assert [loss is None for loss in audio] == ["silent" in path for path in line["samples"]]
        assert line["losses"] == pytest.approx([one + (other or 0) for one, other in zip(video, audio, strict=True)])
        assert line["values"] == pytest.approx({"video": fmean(video), "audio": sum(filter(None, audio)) / 2})


def test_a_silent_clip_in_its_batch_does_not_dilute_the_held_out_audio_loss(trained):
    line, heard, silent = validations(trained.folder)[-1], trained.held_out["heard"], trained.held_out["silent"]
    video, audio = (heard[1] + silent[1]) / 2, heard[0] - heard[1]
    assert silent[0] == silent[1] and audio > 0.1
    assert line["by_stream"] == pytest.approx({"video": video, "audio": audio}, rel=1e-4)
    assert line["loss"] == pytest.approx(video + audio, rel=1e-4)


def test_the_console_the_report_and_tensorboard_show_both_losses_and_the_sound(trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    held_out, page = validations(trained.folder)[-1]["by_stream"], (trained.folder / "report.html").read_text("utf-8")
    assert any("(video {video:.5g}, audio {audio:.5g})".format(**held_out) in text for text in trained.messages)
    assert page.count(">Listen</button>") == 2 and "Sound in 2 of 3 samples" in page
    events = EventAccumulator(str(trained.folder / "tensorboard")).Reload()
    for name in ("video", "audio"):
        assert f"<h3>Held-out loss, {name}</h3>" in page and f"<h3>Training loss, {name}</h3>" in page
        losses = [loss for line in metrics(trained.folder) for loss in line[f"{name}_losses"] if loss]
        assert events.Scalars(f"train/loss_{name}")[-1].value == pytest.approx(fmean(losses))
        assert events.Scalars(f"validation/loss_{name}")[-1].value == pytest.approx(held_out[name])
    with wave.open(io.BytesIO(events.Audio("samples/prompt-00/audio")[-1].encoded_audio_string)) as file:
        assert file.getframerate() == trained.video.sample_rate
        assert_in_time(np.frombuffer(file.readframes(-1), np.int16).reshape(-1, 2).T, trained.video.audio)


def test_every_written_video_has_the_generated_sound_in_time(trained, tmp_path):
    flags = ["--prompt", "a bell", "--strength", "0", "1", "--output", str(tmp_path)]
    assert main(["sample", str(trained.folder), *flags]) == 0
    video, validated = trained.video, trained.folder / validations(trained.folder)[-1]["samples"][0]["file"]
    length = round(len(video.frames) / FPS * video.sample_rate)
    for file in (video.save(tmp_path / "saved.mp4"), validated, tmp_path / "step-000002-strength-1.mp4"):
        sound, rate = read_sound(file)
        assert rate == video.sample_rate
        assert_in_time(sound, video.audio)
    assert len(read_video(tmp_path / "grid.mp4")[0]) == 2 * len(video.frames)
    assert_in_time(read_sound(tmp_path / "grid.mp4")[0][:, length:], video.audio)


@pytest.mark.full
def test_a_loaded_export_makes_the_trainer_s_sound(trained):
    exported = load_export(trained.folder / "export", trained.folder / "recipe.yaml")
    made = exported.generate("a bell", frames=len(trained.video.frames), height=SIDE, width=SIDE)
    assert made.sample_rate == trained.video.sample_rate
    assert np.abs(made.audio - trained.video.audio).max() < 1e-3 * trained.video.audio.std()


@pytest.mark.full
@pytest.mark.parametrize("variant", FROM_A_FRAME)
def test_a_rollout_has_sound_and_stands_beside_its_clip_s_own(sound_recipe, variant):
    recipe = sound_recipe(variant, FROM_A_FRAME[variant], {"validation.rollouts": 2, "train.steps": 1})
    with Trainer(recipe) as trainer:
        trainer.fit()
    rollouts = {Path(one["clip"]).stem: one for one in validations(recipe.output_dir)[-1]["rollouts"]}
    assert all(one["audio"] and read_sound(recipe.output_dir / one["file"])[1] for one in rollouts.values())
    assert {name: "truth_audio" in one for name, one in rollouts.items()} == {"heard": True, "silent": False}
    sound, rate = read_sound(recipe.output_dir / rollouts["heard"]["truth"])
    assert np.abs(sound[0]).argmax() / rate == pytest.approx(CLICK, abs=0.005)


def fit(recipe):
    with Trainer(recipe) as trainer:
        trainer.fit()


@pytest.mark.full
@pytest.mark.slow
def test_two_ranks_report_the_losses_of_one_and_write_the_sound(trained):
    recipe = Recipe.load(trained.folder / "recipe.yaml").with_overrides({"output_dir": trained.folder / "two"})
    run_ranks(fit, 2, recipe)
    for ours, theirs in zip(metrics(recipe.output_dir), metrics(trained.folder), strict=True):
        assert ours["values"] == pytest.approx(theirs["values"], rel=1e-4)
        for name in ("video_losses", "audio_losses"):
            np.testing.assert_allclose(np.array(ours[name], float), np.array(theirs[name], float), rtol=1e-4)
    ours, theirs = validations(recipe.output_dir)[-1], validations(trained.folder)[-1]
    assert ours["by_stream"] == pytest.approx(theirs["by_stream"], rel=1e-4)
    assert_in_time(read_sound(recipe.output_dir / ours["samples"][0]["file"])[0], trained.video.audio)


@pytest.mark.full
def test_the_picture_alone_has_one_loss(sound_recipe):
    fit(recipe := sound_recipe("ltx2", BELL, {"data.audio": False}))
    assert not {"video_losses", "audio_losses", "values"} & metrics(recipe.output_dir)[-1].keys()
    line = validations(recipe.output_dir)[-1]
    assert "by_stream" not in line and line["samples"][0]["audio"]


class Stopped(Exception):
    """In place of loading the encoders."""


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"validation.best": "loss_audio"}, UserError, "no held-out clip has sound"),
        ({"validation.best": "loss_video", "data.audio": False}, UserError, "this run trains no sound"),
        ({}, Stopped, "the held-out loss is the picture's alone"),
    ],
)
def test_sound_that_would_go_unmeasured_is_told_of_before_weights_load(
    sound_recipe, monkeypatch, caplog, keys, error, message
):
    def stop(*_):
        raise Stopped

    monkeypatch.setattr(start, "fill_cache", stop)
    with pytest.raises(error) as raised:
        Trainer(sound_recipe("ltx2", keys, held="held/silent.mp4"))
    assert message in f"{raised.value} {caplog.text}"


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["ltx2", "h3"])
def test_on_a_gpu_both_losses_and_the_sound_come_back(sound_recipe, variant):
    recipe = sound_recipe(variant, BELL, {"train.steps": 1, "train.precision": "bf16"})
    with Trainer(recipe) as trainer:
        report, video = trainer.step(), trainer.generate("a bell")
    line = validations(recipe.output_dir)[-1]
    assert report.values["audio"] > 0 and line["by_stream"]["audio"] > 0
    assert_in_time(read_sound(recipe.output_dir / line["samples"][0]["file"])[0], video.audio)
