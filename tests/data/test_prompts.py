"""Samples that are a caption alone, which distillation can train on."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from finetune import Trainer, UserError
from finetune.cli import main
from finetune.data import survey
from finetune.engine.resolve import resolve
from tests.support.launches import recipe_file

pytestmark = pytest.mark.shallow

PROMPTS = ["a fox, video, 4k", 'the sign says "café"', "007"]
DMD = {"method": {"name": "dmd", "student_every": 2}, "objective.student_steps": 1, "train.batches_per_step": 1}
FILES = {
    "prompts.txt": "\n\n".join(PROMPTS) + "\n",
    "mine.csv": 'id,Prompt\n1,"a fox, video, 4k"\n2,"the sign says ""café"""\n3,007\n',
    "one.csv": 'caption\n"a fox, video, 4k"\n"the sign says ""café"""\n007\n',
    "mine.jsonl": "\n".join(json.dumps({"text": prompt}) for prompt in PROMPTS),
}


def surveyed(recipe, **options):
    recipe, family = resolve(recipe)
    return survey(recipe, family.geometry, **options)


@pytest.fixture
def prompts(tmp_path):
    (file := tmp_path / "prompts.txt").write_text(FILES["prompts.txt"], encoding="utf-8")
    return {"data.sources": [file]}


def test_every_form_gives_the_same_samples(new_recipe, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    parquet.write_table(pyarrow.table({"prompt": PROMPTS}), tmp_path / "mine.parquet")
    found = [surveyed(new_recipe(DMD, {"data.sources": [tmp_path / name]})) for name in (*FILES, "mine.parquet")]
    found.append(surveyed(new_recipe(DMD), dataset=[{"prompt": prompt} for prompt in PROMPTS]))
    for one in found:
        assert [(sample.captions[0], sample.bucket.size) for sample in one.samples] == [
            (p, (9, 32, 64)) for p in PROMPTS
        ]
        assert (one.fingerprint, one.warnings, one.skipped) == (found[0].fingerprint, [], [])


@pytest.mark.parametrize(("resolution", "size"), [("832x480", (480, 832)), ("480x832", (832, 480)), (384, (288, 512))])
def test_automatic_buckets_give_the_shape_that_is_asked_for_or_a_wide_one(new_recipe, prompts, resolution, size):
    found = surveyed(new_recipe(DMD, prompts, {"data.resolution": resolution, "data.frames": [5, 17]}))
    assert {sample.bucket.size for sample in found.samples} == {(17, *size)}


def test_a_manifest_whose_files_are_missing_or_unnamed_is_not_taken_for_prompts(new_recipe, tmp_path):
    for name, text, message in (
        ("list.txt", "video,caption\na.mp4,a fox\n", "None of the files"),
        ("list.csv", "footage,caption\na.mp4,a fox\n", "no column of files"),
    ):
        (tmp_path / name).write_text(text, encoding="utf-8")
        with pytest.raises(UserError, match=message):
            surveyed(new_recipe(DMD, {"data.sources": [tmp_path / name]}))


def test_prompts_are_planned_and_train_with_no_vae(new_recipe, prompts, tmp_path, monkeypatch, capsys):
    recipe = new_recipe(DMD, prompts)
    assert main(["plan", "--recipe", str(recipe_file(recipe)), "--preview", str(tmp_path / "preview")]) == 0
    assert "Estimated peak memory" in capsys.readouterr().out
    monkeypatch.setattr(type(resolve(recipe)[1]), "media_encoder", lambda *_: pytest.fail("The VAE was loaded."))
    with Trainer(recipe) as trainer:
        assert all(trainer.step().grad_norm > 0 for _ in range(2))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (DMD | {"method.from_clips": True}, "`method.from_clips` needs clips"),
        (DMD | {"objective.first_frame": 0.5}, "`objective.first_frame` needs clips"),
        (DMD | {"data.inputs": {"control": "aligned"}}, "`data.inputs` needs clips"),
        ({"objective.student_steps": 4}, "finetune needs clips"),
    ],
)
def test_whatever_would_read_their_video_is_refused(new_recipe, prompts, keys, message):
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(keys, prompts))
