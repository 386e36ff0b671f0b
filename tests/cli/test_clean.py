"""`finetune clean` on real runs."""

import shutil
from pathlib import Path

import pytest

from finetune import Recipe, Trainer
from finetune.artifacts.run_folder import RunFolder
from finetune.cli import main
from tests.support.media import write_clip, write_still
from tests.support.runs import small_recipe
from tests.support.tiny import SHALLOW

SMALL = {
    "data": {"buckets": [{"frames": 5, "height": 32, "width": 32}], "workers": 0, "holdout": 1},
    "train": {"steps": 1, "batches_per_step": 1},
    "lora.targets": ["attn1.to_q"],
    "validation": {"prompts": ["a fox"], "negative_prompt": "blur", "steps": 1},
    "export.formats": ["comfyui"],
}


@pytest.fixture(scope="module")
def made(tiny_model, tmp_path_factory):
    """A run on relative paths. Between its two steps it lost a masked clip, and one caption was rewritten."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        for index in range(4):
            write_clip(Path(f"clips/{index}.mp4"), 5, 32, 32, seed=index, caption=f"waves {index}")
            write_still(Path(f"clips/masks/{index}.png"), 32, 32, seed=index)
        recipe = small_recipe(tiny_model(SHALLOW), "clips", "runs/fox", SMALL)
        with Trainer(recipe) as trainer:
            trainer.fit()
            cache = trainer._live.run.cache
            gone, edited, _ = cache.survey.samples
            stale = {cache.media_entry(gone), cache.attachment_entry(gone, gone.mask)}
            stale |= {cache.text_entry(sample.captions[0]) for sample in (gone, edited)}
        for file in Path("clips").rglob(f"{Path(gone.path).stem}.*"):
            file.unlink()
        Path("clips", Path(edited.path).stem + ".txt").write_text("another caption")
        with Trainer(recipe.with_overrides({"train.steps": 2})) as trainer:
            trainer.fit()
    return home, stale


@pytest.fixture
def run(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made[0], tmp_path / "copy"))
    return Path("runs/fox")


def files(folder=Path()):
    """But for the lock, and the cache's index, which any scan may extend."""
    return {path for path in folder.rglob("*") if path.is_file() and not {"index", ".lock"} & set(path.parts)}


def clean(capsys, run, *flags):
    capsys.readouterr()
    assert main(["clean", str(run), *flags]) == 0
    return capsys.readouterr().out


def test_it_removes_what_it_showed_only_when_told_to_and_the_run_misses_nothing(made, run, capsys):
    before = files()
    shown = clean(capsys, run)
    assert files() == before
    assert "export-step-000001: an old export" in shown and "Add --yes to free" in shown
    assert "Freed " + shown.split("to free ")[1] in clean(capsys, run, "--yes")
    old_export = {path for path in before if "export-step-000001" in path.parts}
    assert old_export and before - files() == made[1] | old_export
    assert len(list(run.glob("cache/index/tables/*"))) == 1
    assert "nothing to free" in clean(capsys, run, "--yes")
    with Trainer(Recipe.load(run / "recipe.yaml", {"train.steps": 3})) as trainer:
        assert trainer._live.run.cache.encoded == 0


def test_a_live_run_is_refused(run, capsys):
    before, live = files(), RunFolder(run)
    live.claim()
    assert main(["clean", str(run), "--yes"]) == 2
    live.release()
    assert "is training" in capsys.readouterr().err and files() == before
    assert main(["clean", "clips", "--yes"]) == 2
    assert "is not a run" in capsys.readouterr().err and not Path("clips/.lock").exists()


def set_key(folder, key, value):
    recipe = Recipe.load(folder / "recipe.yaml", {key: value})
    (folder / "recipe.yaml").write_text(recipe.to_yaml(), encoding="utf-8")


def cache_elsewhere(run):
    set_key(run, "data.cache_dir", (run / "cache").rename("shared"))


def cache_behind_a_link(run):
    (run / "cache").symlink_to((run / "cache").rename("shared").absolute(), target_is_directory=True)


def cache_shared_with_a_neighbour(run):
    other = shutil.copytree(run, run.with_name("wolf"), ignore=shutil.ignore_patterns("cache"))
    set_key(other, "data.cache_dir", run / "cache")


def sources_gone(run):
    Path("clips").rename("moved")


def other_clips_under_that_path(run):
    sources_gone(run)
    for index in range(2):
        write_clip(Path(f"clips/{index}.mp4"), 5, 32, 32, seed=10 + index, caption="a stranger")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (cache_elsewhere, "outside the run's folder"),
        (cache_behind_a_link, "outside the run's folder"),
        (cache_shared_with_a_neighbour, "wolf uses it too"),
        (sources_gone, "cannot be told"),
        (other_clips_under_that_path, "none of the clips"),
    ],
)
def test_a_cache_that_may_be_needed_is_kept(run, capsys, change, words):
    change(run)
    before = files()
    assert words in clean(capsys, run, "--yes")
    assert {path.parts[2] for path in before - files()} == {"export-step-000001"}


def test_an_export_that_cannot_be_made_again_is_kept(run, capsys):
    old = run / "export-step-000001"
    shutil.copytree(old, run / "for-a-friend")
    shutil.copytree(old, run / "export-step-000001-2").joinpath("notes.txt").write_text("the good one")
    for kind in ("checkpoints", "snapshots"):
        shutil.rmtree(run / kind / "step-000001")
    before = files()
    said = clean(capsys, run, "--yes")
    assert "their only copy" in said and "have been changed" in said
    assert {path.parts[2] for path in before - files()} == {"cache"}
