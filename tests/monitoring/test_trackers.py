"""What reaches TensorBoard and Weights & Biases is read back from their files. Nothing leaves the machine."""

import io
import json
import struct
from statistics import fmean

import pytest
from PIL import Image

from finetune import Trainer, UserError
from finetune.engine import start
from finetune.monitoring import trackers
from tests.support.runs import metrics
from tests.support.videos import validations

KEYS = {
    "train.steps": 7,
    "train.batches_per_step": 1,
    "data.holdout": 3,
    "checkpoint.every": 3,
    "logging": {"trackers": ["tensorboard", "wandb"], "every": 2},
    "validation": {"every": 4, "steps": 1, "frames": 5, "height": 32, "width": 32, "prompts": ["a fox"]},
    "validation.rollouts": 1,
}


def named_loss(prediction, batch):
    errors = (prediction - batch.target).square()
    return errors, {"worst": errors.max()}


def log_twice(trainer, report):
    trainer.log({"double": 2 * report.step})
    trainer.log({"triple": 3 * report.step})


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    wandb, home = pytest.importorskip("wandb"), tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for kind in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{kind}_DIR", str(home))
        yield wandb
        wandb.teardown()


@pytest.fixture(scope="module")
def resumed(new_recipe, offline):
    """A run that died after step 5, with its last checkpoint at step 3, and went on to step 7."""
    pytest.importorskip("tensorboard")
    recipe = new_recipe(KEYS)
    trainer = Trainer(recipe, loss=named_loss)
    for _ in range(5):
        log_twice(trainer, trainer.step())
    trainer._failed = True
    trainer.close()
    with Trainer(recipe, loss=named_loss) as trainer:
        assert trainer.completed_steps == 3
        trainer.fit(callbacks=[log_twice])
    return recipe.output_dir


def window_means(folder, pick):
    lines = metrics(folder)
    return [fmean(map(pick, lines[start : start + 2])) for start in range(0, 7, 2)]


@pytest.mark.slow
def test_tensorboard_has_each_step_once(resumed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(resumed / "tensorboard"), size_guidance={"images": 0, "scalars": 0}).Reload()
    for tag, pick in (
        ("train/loss", lambda line: line["loss"]),
        ("values/worst", lambda line: line["values"]["worst"]),
    ):
        assert [event.step for event in events.Scalars(tag)] == [2, 4, 6, 7]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(window_means(resumed, pick))
    held_out = [(line["step"], pytest.approx(line["loss"])) for line in validations(resumed)]
    assert [(event.step, event.value) for event in events.Scalars("validation/loss")] == held_out
    assert {"train/lr", "train/grad_norm_video", "validation/loss_at_0.5"} <= set(events.Tags()["scalars"])
    scores = [(line["step"], pytest.approx(line["scores"]["psnr"])) for line in validations(resumed)]
    assert [(event.step, event.value) for event in events.Scalars("validation/psnr")] == scores
    assert [(event.step, event.value) for event in events.Scalars("logged/triple")] == [(n, 3 * n) for n in range(1, 8)]
    videos = events.Images("samples/prompt-00")
    assert [event.step for event in videos] == [0, 4, 7]
    assert Image.open(io.BytesIO(videos[-1].encoded_image_string)).n_frames == 5


def wandb_rows(path):
    """The history in an offline run's file: a LevelDB log of protobuf records, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 32768) < 7:
            at += room
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            record, pieces = Record.FromString(pieces), b""
            if record.HasField("history"):
                yield {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }


@pytest.mark.slow
def test_wandb_continues_one_run_with_each_step_once(resumed):
    files = sorted(resumed.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    rows = [row for file in files for row in wandb_rows(file)]
    trained = [row for row in rows if "train/loss" in row]
    assert [row["step"] for row in trained] == [2, 4, 6, 7]
    assert [row["train/loss"] for row in trained] == pytest.approx(window_means(resumed, lambda line: line["loss"]))
    assert all("values/worst" in row for row in trained)
    validated = [row for row in rows if "validation/loss" in row]
    assert [(row["step"], row["samples/prompt-00.caption"]) for row in validated] == [(n, "a fox") for n in (0, 4, 7)]
    assert len(list(resumed.glob("wandb/offline-run-*/files/media/videos/samples/*.mp4"))) == 6
    for name in ("logged/double", "logged/triple"):
        assert [row["step"] for row in rows if name in row] == list(range(1, 8))


def test_a_skipped_update_is_counted_and_not_averaged():
    good = {"skipped": False, "loss": 2.0, "grad_norm": 1.0, "lr": 0.1, "dropped": ["a.mp4"]}
    bad = {"skipped": True, "loss": 9.0, "grad_norm": float("inf"), "lr": 0.2, "dropped": []}
    expected = {"loss": 2.0, "grad_norm": 1.0, "lr": 0.2, "skipped": 1, "dropped": 1}
    assert trackers._summarize([good, bad]) == {f"train/{name}": value for name, value in expected.items()}


def test_the_audio_loss_is_a_mean_over_the_clips_with_sound_whatever_steps_held_them():
    def line(video, audio):
        values = {"video": fmean(video), "worst": 5.0} | ({"audio": 9.0} if any(audio) else {})
        return {"skipped": False, "dropped": [], "video_losses": video, "audio_losses": audio, "values": values}

    silent = line([3.0], [None])
    found = trackers._summarize([line([1.0, 1.0], [2.0, 4.0]), line([2.0, 3.0], [None, 6.0]), silent])
    counts = {"train/skipped": 0, "train/dropped": 0}
    assert found == {"train/loss_video": 2, "train/loss_audio": 4, "values/worst": 5} | counts
    assert "train/loss_audio" not in trackers._summarize([silent])


def test_each_role_has_tags_of_its_own():
    def line(role, size):
        numbers = {"loss": size, "grad_norm": 2 * size, "lr": 3 * size, "seconds": size, "values": {"gap": 4 * size}}
        numbers["grad_norm_video"] = 7  # a mean since the last log, which is of no one role
        return {"role": role, "skipped": False, "dropped": [], **numbers}

    found = trackers._summarize([line("critic", 1), line("critic", 3), line("student", 20)])
    critic = {"train/critic/loss": 2, "train/critic/grad_norm": 4, "train/critic/lr": 9, "values/critic/gap": 8}
    student = {"train/student/loss": 20, "train/student/grad_norm": 40, "train/student/lr": 60}
    shared = {"train/seconds": 8, "train/skipped": 0, "train/dropped": 0}
    assert found == critic | student | {"values/student/gap": 80} | shared


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_package_is_refused_before_weights_load(new_recipe, monkeypatch, name):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    monkeypatch.setattr(start, "fill_cache", lambda *_: pytest.fail("The encoders were loaded."))
    with pytest.raises(UserError, match=f"pip install {name}"):
        Trainer(new_recipe({"logging.trackers": [name]}))


def test_wandb_without_a_login_is_refused(offline, monkeypatch):
    def login():
        raise offline.errors.UsageError("no key")

    monkeypatch.setattr(offline, "setup", lambda: type("Session", (), {"settings": offline.Settings(mode="online")}))
    monkeypatch.setattr(offline, "login", login)
    with pytest.raises(UserError, match="Run `wandb login`, or set WANDB_MODE=offline"):
        trackers.check_trackers(["wandb"])


def test_a_tracker_that_fails_is_named_once_and_the_run_goes_on(new_recipe, monkeypatch, caplog):
    pytest.importorskip("tensorboard")
    monkeypatch.setattr(trackers.TensorBoardTracker, "log", lambda *_, **__: 1 / 0)
    trainer = Trainer(new_recipe({"logging.trackers": "tensorboard", "train.batches_per_step": 1}))
    assert [trainer.step().step for _ in range(2)] == [1, 2]
    assert caplog.text.count("tensorboard failed") == 1
