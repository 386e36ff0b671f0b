import pytest

from finetune.artifacts.run_folder import RunFolder
from finetune.cli import main
from finetune.config.recipe import Recipe
from finetune.demo import lesson
from finetune.demo.folder import prepare
from finetune.engine.trainer import Trainer
from finetune.errors import UserError


@pytest.fixture(autouse=True)
def few_clips(monkeypatch):
    monkeypatch.setattr(lesson, "taught_scenes", lambda: lesson.UNSEEN[:2])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def pretend_trained(recipe):
    run = RunFolder(recipe.output_dir)
    run.write_recipe(recipe, step=0)
    run.metrics.append({"step": 1})


def test_the_starter_is_the_demo_s_recipe_but_trains_elsewhere(tmp_path):
    folder = tmp_path / "it's #1: $demo {é} 🐈"
    recipe = prepare(folder)
    starter = Recipe.load(folder / "starter.yaml")
    assert starter.data.sources[0].path == str(folder / "clips")
    assert starter.output_dir.resolve() != recipe.output_dir == folder
    assert starter.with_overrides({"output_dir": folder}).model_dump() == recipe.model_dump()


def test_a_second_time_restores_what_is_missing_and_keeps_every_edit(tmp_path):
    recipe = prepare(tmp_path)
    pretend_trained(recipe)
    first, second = sorted(tmp_path.glob("clips/*.mp4"))
    for path in (tmp_path / "starter.yaml", first, first.with_suffix(".txt"), tmp_path / "notes.txt"):
        path.write_text("mine")
    before = contents(tmp_path)
    second.unlink()
    assert prepare(tmp_path) == recipe
    assert contents(tmp_path) == before


def test_someone_else_s_folder_is_refused_untouched(tmp_path):
    (tmp_path / "after.mp4").write_text("mine")
    with pytest.raises(UserError, match=r"not empty.*--output"):
        prepare(tmp_path)
    for blocked in (tmp_path / "after.mp4", tmp_path / "after.mp4" / "demo"):
        with pytest.raises(UserError, match=r"Cannot write.*--output"):
            prepare(blocked)
    assert contents(tmp_path) == {tmp_path / "after.mp4": b"mine"}


@pytest.mark.parametrize("change", [{"train.steps": 5000}, {"data.sources": ["my_clips"]}, {"model.path": "other"}])
def test_a_run_that_the_user_took_over_is_refused(tmp_path, change):
    pretend_trained(prepare(tmp_path).with_overrides(change))
    with pytest.raises(UserError, match="other settings"):
        prepare(tmp_path)


def test_the_demo_of_another_release_is_refused(tmp_path):
    (tmp_path / "demo.json").write_text('{"version": 99}\n')
    with pytest.raises(UserError, match="another release"):
        prepare(tmp_path)


@pytest.mark.slow
def test_a_stopped_demo_goes_on_where_it_stopped(tmp_path, monkeypatch):
    text = lesson.recipe_text(tmp_path / "clips").replace("steps: 800", "steps: 3").replace("holdout: 4", "holdout: 0")
    monkeypatch.setattr(lesson, "recipe_text", lambda clips: text.partition("\nvalidation:")[0])
    with Trainer(prepare(tmp_path)) as trainer:
        first = trainer.step()
    assert main(["demo", "--output", str(tmp_path)]) == 0
    lines = list(RunFolder(tmp_path).metrics)
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert lines[0]["seconds"] == first.seconds
    assert (tmp_path / "after.mp4").is_file()
