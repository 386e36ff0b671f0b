"""What a real run tells its user: the log, the epochs, the experts and the hard files."""

import re

import pytest

from finetune import Trainer
from finetune.artifacts.report import write_report
from finetune.artifacts.report.history import History
from finetune.core import bars
from finetune.engine import monitor
from finetune.engine.trainer import fit
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import metrics
from tests.support.videos import validations

pytestmark = [pytest.mark.slow, pytest.mark.shallow]


def test_a_log_file_gets_plain_lines_with_the_epoch_and_each_expert_s_loss(new_recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bars, "LINE_SECONDS", 0)
    keys = {"train.steps": 2, "train.batches_per_step": 1, "data.holdout": 1, "data.cache_dir": tmp_path}
    keys["validation"] = {"steps": 2, "frames": 5, "height": 32, "width": 32, "prompts": ["a fox"]}
    recipe = new_recipe(keys, variant="wan22-a14b-t2v")
    capsys.readouterr()
    fit(recipe)
    log = capsys.readouterr().err
    assert not re.search("[\r\x1b]", log)
    assert "\nSampling: 2/2 [" in log
    assert re.search(r"^Training: 2/2 \[.*epoch=0\.\d+/0\.\d+, high_noise=[\d.]+, low_noise=[\d.]+, norm=", log, re.M)
    assert [line["expert"] for line in metrics(recipe.output_dir)] == ["high_noise", "low_noise"]
    last = validations(recipe.output_dir)[-1]
    low = [loss for level, loss in last["by_level"].items() if float(level) < 0.875]
    assert last["by_expert"]["low_noise"] == pytest.approx(sum(low) / 5)
    assert "Loss, low noise" in (recipe.output_dir / "report.html").read_text(encoding="utf-8")


def test_the_report_is_written_between_saves_when_it_is_due(new_recipe, monkeypatch):
    def shown():
        page = (trainer.recipe.output_dir / "report.html").read_text(encoding="utf-8")
        return int(re.search(r"<dt>Step</dt><dd>(\d+)", page)[1]), "data-refresh=" in page

    with Trainer(new_recipe({"train.batches_per_step": 1})) as trainer:
        monkeypatch.setattr(monitor, "REFRESH_SECONDS", 0)
        trainer.step()
        monkeypatch.setattr(monitor, "REFRESH_SECONDS", 1000)
        trainer.step()
        trainer.step()
        assert shown() == (2, True)
    assert shown() == (3, False)


def harder_stills(prediction, batch):
    return (prediction - batch.target).square() * (3 if prediction.shape[2] == 1 else 1)


def train_until(recipe, until=None):
    with Trainer(recipe, loss=harder_stills) as trainer:
        trainer.fit(until)


def hard_files(recipe):
    return History(recipe.output_dir).files.hardest(10)


@pytest.fixture(scope="module")
def whole(new_recipe):
    train_until(recipe := new_recipe())
    return recipe


def test_epochs_and_hard_files_are_exact_across_a_resume(whole, new_recipe):
    recipe = new_recipe()
    train_until(recipe, 4)
    train_until(recipe)
    assert [line["epoch"] for line in metrics(recipe.output_dir)] == [3 * step / 7 for step in range(1, 11)]
    assert hard_files(recipe) == hard_files(whole)
    assert all(file.path.endswith(".png") for file in hard_files(whole)[:2])
    live = (recipe.output_dir / "report.html").read_bytes()
    assert write_report(recipe.output_dir).read_bytes() == live


@pytest.mark.full
def test_two_ranks_list_the_same_hard_files(whole, new_recipe):
    run_ranks(train_until, 2, recipe := new_recipe(), env=FSDP2)
    expected = [(path, pytest.approx(ratio, rel=1e-4), draws) for path, ratio, draws in hard_files(whole)]
    assert hard_files(recipe) == expected


def test_a_line_says_which_losses_are_weighted_or_preserved(new_recipe, mixed_clips, tmp_path):
    for name, folder in (("still0", "heavy"), ("still1", "kept")):
        (tmp_path / folder).mkdir()
        for file in mixed_clips.glob(f"{name}.*"):
            (tmp_path / folder / file.name).write_bytes(file.read_bytes())
    sources = [{"path": str(tmp_path / "heavy"), "weight": 2}, {"path": str(tmp_path / "kept"), "role": "preserve"}]
    with Trainer(new_recipe({"data.sources": sources, "train.batches_per_step": 1})) as trainer:
        report = trainer.step()
    marks = zip((path[-10:] for path in report.samples), report.weights, report.preserved, strict=True)
    assert sorted(marks) == [("still0.png", 2, False), ("still1.png", 1, True)]
