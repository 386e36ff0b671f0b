"""No error loses finished steps."""

import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from finetune import Trainer, TrainingError
from finetune.artifacts.run_folder import steps_in
from finetune.cli import main
from finetune.data import Cache
from finetune.engine import validation
from finetune.parallel import runtime
from tests.support.launches import recipe_file
from tests.support.ranks import FSDP2, rank, run_ranks
from tests.support.runs import metrics, status, weights_of

pytestmark = pytest.mark.shallow

SMALL = {"train.steps": 4, "train.batches_per_step": 1, "lora.targets": ["to_q"]}


def saved(recipe):
    return steps_in(recipe.output_dir / "checkpoints")


@pytest.fixture
def disk(tmp_path):
    """A small file system of its own."""
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "reeltune-test", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_a_disk_that_is_full_for_a_while_costs_nothing(new_recipe, disk, caplog):
    recipe = new_recipe(SMALL, {"output_dir": disk / "run", "checkpoint.every": 2, "data.holdout": 1})
    recipe.validation.every = 1
    with Trainer(recipe) as trainer:
        fill(disk)
        for _ in range(3):
            trainer.step()
        trainer._live.saver.wait()
        assert saved(recipe) == []
        (disk / "filler").unlink()
        trainer.fit()
    assert [line["step"] for line in metrics(recipe.output_dir)] == [1, 2, 3, 4]
    assert len((recipe.output_dir / "validation.jsonl").read_text().splitlines()) == 5
    assert (saved(recipe), status(recipe.output_dir)["state"]) == ([4], "done")
    assert caplog.text.count("metrics.jsonl cannot be written: No space left") == 1


def test_a_disk_that_stays_full_gets_the_last_step_saved_on_another(new_recipe, disk, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    recipe = new_recipe(SMALL, {"output_dir": disk / "run"})
    with pytest.raises(TrainingError, match="Step 4 could not be saved") as caught, Trainer(recipe) as trainer:
        fill(disk)
        trainer.fit()

    spare, home = re.search("move (.*), where that step is for now, into (.*), and", str(caught.value)).groups()
    (disk / "filler").unlink()
    Path(home).mkdir(exist_ok=True)
    shutil.move(spare, home)
    with Trainer(recipe) as trainer:
        assert trainer.completed_steps == 4
    assert [line["step"] for line in metrics(recipe.output_dir)] == [1, 2, 3, 4]


def test_every_command_names_a_full_disk(new_recipe, disk, capsys):
    recipe = new_recipe(SMALL, {"train.steps": 1})
    train, run = ["train", "--recipe", str(recipe_file(recipe))], str(disk / "run")
    assert main([*train, f"output_dir={run}"]) == 0
    fill(disk)
    capsys.readouterr()
    for command in (
        [*train, f"output_dir={disk / 'new'}"],
        [*train, f"output_dir={run}", "train.steps=2"],
        ["report", run],
        ["sample", run, "--prompt", "a", "--steps", "1", "--frames", "1"],
    ):
        assert main(command) == 2
        assert re.search(f"Cannot write to {disk}.*No space left on device. Make room", capsys.readouterr().err)


def fail_in_validation(recipe, step):
    losses = validation.held_out_losses
    validation.held_out_losses = lambda run, stop: 1 / 0 if run.progress.step == step else ({"0.5": 1.0}, {})
    try:
        with pytest.raises(ZeroDivisionError), Trainer(recipe) as trainer:
            trainer.fit()
    finally:
        validation.held_out_losses = losses
    return saved(recipe)


@pytest.mark.parametrize("step", [2, 4], ids=["midway", "last"])
def test_a_failing_validation_loses_no_step(new_recipe, step):
    assert fail_in_validation(new_recipe(SMALL, {"data.holdout": 1, "validation.every": 2}), step) == [step]


def test_the_steps_before_a_streak_of_skips_are_saved_where_no_resume_takes_them(new_recipe, caplog):
    recipe = new_recipe(SMALL, {"train.max_skips": 2, "train.steps": 9})
    with pytest.raises(TrainingError, match="2 updates in a row"), Trainer(recipe) as trainer:
        trainer.step()
        good = weights_of(trainer)
        trainer.model.proj_out.register_forward_hook(lambda module, inputs, output: output * torch.nan)
        trainer.fit()
    assert saved(recipe) == [] and "move that into" in caplog.text

    (recipe.output_dir / "diverged").rename(recipe.output_dir / "checkpoints")
    with Trainer(recipe) as trainer:
        torch.testing.assert_close(weights_of(trainer), good, rtol=0, atol=0)
        assert (trainer.step().step, trainer.step().skipped) == (4, False)


def fail_in_three_ways(in_validation, in_reading, alone):
    found = [fail_in_validation(in_validation, 2)]

    read = Cache.read
    with pytest.raises((OSError, TrainingError), match="one node"), Trainer(in_reading) as trainer:
        trainer.step()
        if rank() == 1:
            Cache.read = lambda *_: open("on one node, the cache is gone")  # noqa: SIM115
        trainer.fit()
    Cache.read = read
    found.append((saved(in_reading), trainer.completed_steps))

    # A rank that fails by itself in the middle of a pass must not wait for the other.
    runtime._RALLY_SECONDS = 1
    trainer = Trainer(alone)
    trainer.step()
    if rank() == 1:
        trainer.model.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError if rank() == 1 else RuntimeError):
        trainer.step()  # the other gives up once this one has left
    return [*found, saved(alone)]


@pytest.mark.slow
def test_ranks_save_together_after_an_error_if_all_of_them_can(new_recipe):
    two = SMALL | {"train.batches_per_step": 2}
    recipes = new_recipe(two, {"data.holdout": 1, "validation.every": 2}), new_recipe(two), new_recipe(two)
    for in_validation, (in_reading, finished), alone in run_ranks(
        fail_in_three_ways, 2, *recipes, env=FSDP2, timeout=200
    ):
        assert (in_validation, in_reading, alone) == ([2], [finished], [])
        assert 1 <= finished < 4
