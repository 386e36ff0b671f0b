"""Runs on clips of which only some have sound, from the plan to the cleaning."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune import Recipe, Trainer, UserError
from finetune.cli import main
from finetune.core.audio import AUDIO
from finetune.core.batch import VIDEO
from tests.support.media import write_clip, write_still
from tests.support.runs import metrics
from tests.support.sounds import add_track, tone, write_sounding_clip


@pytest.fixture(autouse=True)
def home(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sounding_clip("clips/whole.mp4", 25, caption="waves")
    add_track(write_clip("clips/half.mp4", 50, fps=24, seed=1, caption="waves"), tone(0.5))
    write_clip("clips/mute.mp4", 25, fps=24, seed=2, caption="waves")
    write_still("clips/still.png", caption="waves")
    buckets = [{"frames": 25, "height": 32, "width": 32, "batch_size": 3}]
    recipe = {
        "output_dir": "run",
        "model": {"path": str(tiny_model("ltx2"))},
        "data": {"sources": ["clips"], "buckets": buckets, "workers": 0},
        "lora": {"rank": 2},
        "train": {"steps": 1, "batches_per_step": 2, "precision": "fp32"},
        "export": {"formats": []},
    }
    Path("r.yaml").write_text(json.dumps(recipe))


def plan(capsys, *arguments):
    assert main(["plan", "--recipe", "r.yaml", "--no-memory", *arguments]) == 0
    return capsys.readouterr().out.replace("\\\\", "/").replace("\\", "/")


def first_items(overrides=None):
    """The work of the first update, which is a whole epoch."""
    with Trainer(Recipe.load("r.yaml", overrides or {})) as trainer:
        run = trainer._live.run
        update = run.prefetcher.plan(0, 0, 0)
        return [item for group in run.prefetcher.work(update) for item in group]


def test_the_plan_says_which_clips_give_sound_and_why_others_do_not(capsys):
    text = plan(capsys, "data.windows=all")
    assert "Sound     in 2 of 5 samples, as 16 kHz stereo; none in 1 still" in text
    assert "Clips with sound (2)\n  clips/half.mp4 (1 of 2 windows)\n  clips/whole.mp4\n" in text
    assert "  clips/half.mp4 (1 of 2 windows): its audio track has nothing within the window\n" in text
    assert "  clips/mute.mp4: it has no audio track\n" in text
    assert "1 file: sound is trained in only part of a window" in text and "No sample" not in text
    samples = json.loads(plan(capsys, "--json"))["samples"]
    assert {Path(one["path"]).stem: (one["sound"], one["no_sound_because"]) for one in samples} == {
        "whole": (True, None),
        "half": (True, None),
        "mute": (False, "it has no audio track"),
        "still": (False, "it is a still"),
    }
    assert "No sample that trains has sound" in plan(capsys, "data.sources=[clips/mute.mp4]")
    text = plan(capsys, "data.audio=false")
    assert "Sound     not trained" in text and "audio track" not in text


def test_the_audio_loss_is_a_mean_over_what_is_heard(caplog):
    still, clips = sorted(first_items(), key=lambda item: item.bucket.frames)
    assert still.batch.silent == (True,) and not still.weights[AUDIO].any()
    sound, weights = clips.batch.streams[AUDIO], clips.weights[AUDIO]
    heard = sound.mask[:, 0, :, 0, 0].sum(1).tolist()
    assert sorted(heard) == [0, 13, 26] and clips.batch.silent == tuple(count == 0 for count in heard)
    totals = weights.expand_as(sound.clean).flatten(1).sum(1)
    assert totals.tolist() == pytest.approx([float(count > 0) for count in heard])
    assert torch.equal(weights > 0, sound.mask > 0)
    assert "1 file: no sound is trained, since it has no audio track" in caplog.text


def test_the_picture_alone_has_the_same_draws_and_needs_nothing_of_sound():
    alone = first_items({"data.audio": False, "output_dir": "alone"})
    assert not Path("alone/cache/sounds").exists() and "audio_vae" not in Path("alone/run.json").read_text()
    for item, both in zip(alone, first_items(), strict=True):
        assert not item.batch.streams and list(item.weights) == [VIDEO]
        assert torch.equal(item.batch.noisy, both.batch.noisy) and torch.equal(item.weights[VIDEO], both.weights[VIDEO])


def test_a_run_keeps_to_its_sound_and_cleaning_removes_only_that_of_lost_clips(tiny_model):
    def train(**overrides):
        with Trainer(Recipe.load("r.yaml", {"model.path": "model"} | overrides)) as trainer:
            trainer.fit()
            return trainer._live.run.cache

    shutil.copytree(tiny_model("ltx2"), "model")
    cache = train()
    (step,) = metrics("run")
    scored = {Path(path).stem for path, loss in zip(step["samples"], step["audio_losses"], strict=True) if loss}
    assert scored == {"whole", "half"}

    kept = {cache.sound_entry(one) for one in cache.survey.samples if Path(one.path).stem in ("whole", "mute")}
    Path("clips/half.mp4").unlink()
    assert main(["clean", "run", "--yes"]) == 0
    assert set(cache.folder.glob("sounds/*/*")) == kept

    with pytest.raises(UserError, match=r"`data\.audio` was true and is now false"):
        train(**{"data.audio": False})
    (file,) = Path("model/audio_vae").glob("*.safetensors")
    save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file)
    with pytest.raises(UserError, match=r"The audio_vae in .* its weights differ"):
        train(**{"train.steps": 2})
