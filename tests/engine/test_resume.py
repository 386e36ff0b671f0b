import errno
import json
import resource
import shutil
import signal
import threading

import pytest
import torch

from finetune import Trainer, TrainingError, UserError
from finetune.artifacts import checkpoint
from finetune.artifacts.checkpoint import Checkpoints, damage
from finetune.data import Cache
from finetune.parallel.storage import StoredTensors
from tests.support.media import write_clip
from tests.support.ranks import DDP, FSDP2, HSDP, config, rank, run_ranks
from tests.support.runs import FULL, LORA, assert_same_tensors, metrics, state_of, status, weights_of

pytestmark = pytest.mark.shallow

DECAYING = {"optimizer.schedule": "cosine", "optimizer.warmup_steps": 2}
TIMELESS = ("seconds", "tokens_per_second")


def train(recipe, until=None, environment=DDP):
    with config(environment), Trainer(recipe) as trainer:
        trainer.fit(until)
        return weights_of(trainer)


def timeless(recipe):
    return [{key: value for key, value in line.items() if key not in TIMELESS} for line in metrics(recipe.output_dir)]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def saved_steps(recipe):
    return Checkpoints(recipe.output_dir / "checkpoints").steps()


@pytest.mark.parametrize(
    "method", [LORA | {"lora.dropout": 0.2, "train.precision": "fp16"}, FULL], ids=["lora", "full"]
)
def test_four_steps_a_stop_and_six_more_equal_ten(new_recipe, method, monkeypatch):
    keys = (method, DECAYING, {"logging.every": 3, "train.batches_per_step": 2})
    straight, stopped = new_recipe(*keys), new_recipe(*keys)
    expected = train(straight)
    train(stopped, until=4)

    trainer, read, original = Trainer(stopped), [], Cache.read
    monkeypatch.setattr(Cache, "read", lambda self, sample: read.append(sample.path) or original(self, sample))
    report = trainer.step()
    assert sorted(read[: len(report.samples)]) == sorted(report.samples), "no earlier sample is read again"
    trainer.fit()

    assert timeless(stopped) == timeless(straight)
    assert all(value.equal(expected[name]) for name, value in weights_of(trainer).items())


def train_in_turn(legs):
    return [train(*leg) for leg in legs]


@pytest.mark.slow
@pytest.mark.parametrize("method", [pytest.param(LORA, marks=pytest.mark.full), FULL], ids=["lora", "full"])
def test_a_run_moves_between_layouts_and_world_sizes(new_recipe, method):
    keys = (method, DECAYING, {"train.steps": 7})
    straight, moved = new_recipe(*keys), new_recipe(*keys)
    expected = train(straight)
    split = "context" if method is LORA else "tensor"
    staged, divided = (moved.with_overrides({f"parallel.{name}": 2}) for name in ("pipeline", split))

    run_ranks(train_in_turn, 2, [(moved, 1, FSDP2), (staged, 2, FSDP2), (moved, 3, FSDP2)])
    run_ranks(train_in_turn, 4, [(divided, 4, FSDP2), (moved, 5, HSDP)])
    run_ranks(train_in_turn, 2, [(moved, 6, DDP)])
    found = train(moved)

    for ours, theirs in zip(metrics(moved.output_dir), metrics(straight.output_dir), strict=True):
        assert [ours[key] for key in ("step", "samples", "lr")] == [theirs[key] for key in ("step", "samples", "lr")]
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)
    assert_same_tensors(found, expected, 1e-3)
    ours, theirs = (StoredTensors(run.output_dir / "checkpoints/step-000007") for run in (moved, straight))
    moments = [name for name in theirs if name.startswith("exp_avg/")]
    assert_same_tensors({name: ours[name] for name in moments}, {name: theirs[name] for name in moments}, 1e-3)


@pytest.mark.slow
def test_the_first_start_fixes_the_batch_size_for_good(new_recipe, caplog):
    recipe = new_recipe({"train.gradient_accumulation_steps": 2})
    run_ranks(train, 2, recipe, 1)
    assert Trainer(recipe).recipe.train.batches_per_step == 4
    assert "keeps its 4 micro-batches" in caplog.text


def test_saving_a_fresh_optimizer_takes_no_step_and_a_lora_saves_no_base(new_recipe):
    untouched, exported = new_recipe({"train.steps": 2}), new_recipe({"train.steps": 2})
    train(untouched)
    with Trainer(exported) as trainer:
        for parameter, state in state_of(trainer).optimizer.state.items():
            assert (state["step"].item(), state["step"].device) == (0, parameter.device)
        assert state_of(trainer).optimizer.defaults["fused"]
        trainer.export()
    train(exported)
    assert timeless(exported) == timeless(untouched)
    assert all(".lora_" in name for name in StoredTensors(exported.output_dir / "checkpoints/step-000002"))


@pytest.fixture(scope="module")
def trained(new_recipe):
    recipe = new_recipe({"checkpoint.every": 2, "train.batches_per_step": 2})
    train(recipe, until=4)
    return recipe


@pytest.fixture
def recipe(trained, tmp_path):
    """A copy of a run with checkpoints at steps 2 and 4."""
    return trained.with_overrides({"output_dir": shutil.copytree(trained.output_dir, tmp_path / "run")})


@pytest.mark.parametrize("change", [{"seed": 1}, {"lora.rank": 8}, {"lora": None}, {"lora.targets": ["to_q"]}])
def test_another_run_is_refused_and_nothing_is_touched(recipe, change):
    before = files_of(recipe.output_dir)
    with pytest.raises(UserError, match=f"`{next(iter(change))}` was .* and is now"):
        Trainer(recipe.with_overrides(change))
    assert files_of(recipe.output_dir) == before


def test_a_new_rate_is_noticed_and_used_and_more_steps_are_free(recipe, caplog):
    assert Trainer(recipe.with_overrides({"optimizer.lr": 5e-4, "train.steps": 99})).step().lr == 5e-4
    assert "`optimizer.lr` was 0.001 and is now 0.0005" in caplog.text
    assert "train.steps" not in caplog.text
    assert "lr: 0.001" in (recipe.output_dir / "recipe.until-step-000004.yaml").read_text()


def test_new_clips_start_a_new_epoch(recipe, tmp_path, mixed_clips, caplog):
    clips = shutil.copytree(mixed_clips, tmp_path / "clips")
    write_clip(clips / "new.mp4", 5, 32, 32, seed=99, caption="new")
    trainer = Trainer(recipe.with_overrides({"data.sources": [str(clips)]}))
    seen = [path for _ in range(4) for path in trainer.step().samples]
    assert len(seen) == len(set(seen)) == 11
    assert "a new epoch starts here" in caplog.text


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("__0_0.distcp", flip_a_byte),
        (".metadata", lambda path: path.unlink()),
        ("checkpoint.json", lambda path: path.write_text("{")),
        ("checkpoint.json", lambda path: path.write_text(path.read_text().replace('"applied": 4', '"applied": 5'))),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(recipe, name, harm, caplog):
    expected = timeless(recipe)
    harm(recipe.output_dir / "checkpoints/step-000004" / name)
    with Trainer(recipe) as trainer:
        assert trainer.completed_steps == 2
        trainer.fit(until=4)
    assert f"step-000004 is damaged: {name}" in caplog.text
    assert timeless(recipe) == expected
    assert (recipe.output_dir / "checkpoints/step-000004.damaged").is_dir()


def test_a_run_with_no_whole_checkpoint_is_not_restarted(recipe):
    for path in recipe.output_dir.glob("checkpoints/*/__0_0.distcp"):
        flip_a_byte(path)
    before = files_of(recipe.output_dir)
    with pytest.raises(UserError, match="Every checkpoint is damaged"):
        Trainer(recipe)
    assert files_of(recipe.output_dir) == before


@pytest.mark.parametrize("name", ["checkpoints/step-000004/checkpoint.json", "status.json"])
def test_a_newer_format_is_refused(recipe, name):
    path = recipe.output_dir / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="Upgrade reeltune"):
        Trainer(recipe)


def test_a_folder_with_someone_elses_files_is_refused(new_recipe):
    recipe = new_recipe()
    (recipe.output_dir / "recipe.yaml").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        Trainer(recipe)
    assert list(files_of(recipe.output_dir).values()) == [b"mine"]


def test_a_run_whose_checkpoints_were_deleted_is_not_restarted(recipe):
    shutil.rmtree(recipe.output_dir / "checkpoints")
    before = files_of(recipe.output_dir)
    with pytest.raises(UserError, match="checkpoints are gone"):
        Trainer(recipe)
    assert files_of(recipe.output_dir) == before


@pytest.mark.parametrize(("place", "saved"), [("forward", [2, 4, 5]), ("optimizer", [2, 4])])
def test_an_error_in_an_update_keeps_the_steps_before_it_unless_the_weights_are_torn(recipe, place, saved):
    def fail(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError), Trainer(recipe) as trainer:
        trainer.step()
        if place == "forward":
            trainer.model.register_forward_hook(fail)
        else:
            state_of(trainer).optimizer.optimizer.register_step_post_hook(fail)
        trainer.step()
    assert (saved_steps(recipe), status(recipe.output_dir)["state"]) == (saved, "failed")


def test_a_failed_snapshot_costs_no_checkpoint_and_is_made_on_resume(recipe, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("finetune.engine.saving.write_snapshot", lambda *_, **__: 1 / 0)
        train(recipe, until=5)
    assert saved_steps(recipe) == [2, 4, 5]
    assert "has no snapshot" in caplog.text
    Trainer(recipe)
    assert (recipe.output_dir / "snapshots/step-000005/pytorch_lora_weights.safetensors").exists()


def try_to_open(recipe):
    with pytest.raises(UserError, match="Another run is using"):
        Trainer(recipe)
    return status(recipe.output_dir)["state"]


@pytest.mark.slow
def test_two_live_runs_cannot_share_a_folder(recipe):
    with Trainer(recipe):
        assert run_ranks(try_to_open, 1, recipe) == ["running"]


def test_training_goes_on_while_a_save_is_written_and_does_not_leak_into_it(recipe, monkeypatch):
    released, checksums = threading.Event(), checkpoint._checksums
    trainer = Trainer(recipe)
    monkeypatch.setattr(checkpoint, "_checksums", lambda *args: released.wait(60) and checksums(*args))
    trainer.step(), trainer.step()
    at_six = weights_of(trainer)
    trainer.step()
    assert saved_steps(recipe) == [2, 4]
    released.set()
    trainer.close()
    stored = StoredTensors(recipe.output_dir / "checkpoints/step-000006")
    assert all(stored[f"weights/{name}"].equal(value) for name, value in at_six.items())


def test_saves_by_minutes(recipe):
    trainer = Trainer(recipe.with_overrides({"checkpoint.every": None, "checkpoint.every_minutes": 30}))
    trainer.step()
    trainer._live.saver._time -= 31 * 60
    trainer.step(), trainer.step()
    trainer._live.saver.wait()
    assert saved_steps(recipe) == [2, 4, 6]


def fill_the_disk(recipe):
    """The last rank can write no large file, as on a full disk."""
    trainer = Trainer(recipe)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    with pytest.raises(TrainingError, match="Step 7 could not be saved") as caught:
        trainer.fit(until=7)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    folder = recipe.output_dir / "checkpoints"
    after_failure = saved_steps(recipe), damage(folder / "step-000004")
    torch.distributed.barrier()
    trainer.fit(until=7)
    return after_failure, sorted(path.name for path in folder.iterdir()), str(caught.value)


@pytest.mark.slow
def test_a_full_disk_costs_only_that_save(recipe):
    for after_failure, in_the_end, message in run_ranks(fill_the_disk, 2, recipe, env=FSDP2):
        assert after_failure == ([2, 4], None)
        assert in_the_end == ["step-000002", "step-000004", "step-000007"]
        assert f"Errno {errno.EFBIG}" in message


def repeat_deterministically(recipes):
    def noisy(prediction, batch):
        import random

        import numpy as np

        assert torch.are_deterministic_algorithms_enabled() and torch.backends.cudnn.deterministic
        return (prediction - batch.target) ** 2 * (random.random() + np.random.rand() + torch.rand(()))

    weights = []
    for recipe in recipes:
        with Trainer(recipe, loss=noisy) as trainer:
            trainer.fit()
            weights.append(weights_of(trainer))
    return weights, torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
def test_two_deterministic_runs_are_bit_equal(new_recipe):
    recipes = [new_recipe({"train.deterministic": True, "lora.dropout": 0.2, "train.steps": 2}) for _ in range(2)]
    ([first], on), ([second], _) = (run_ranks(repeat_deterministically, 2, [r], env=FSDP2)[0] for r in recipes)
    assert timeless(recipes[0]) == timeless(recipes[1])
    assert all(value.equal(second[name]) for name, value in first.items())
    assert not on
