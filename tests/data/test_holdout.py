"""Which samples are kept out of training."""

import json
import logging
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune import Trainer, UserError
from finetune.data import Bucket, Sample, survey
from finetune.data.file_index import key_of
from finetune.data.holdout import UNRECORDED, split_samples
from finetune.data.media.facts import Cut, Location, Media, Probe
from finetune.data.table import Samples
from tests.data.kit import GEOMETRY, fill, look, recipe_for
from tests.support.media import write_clip, write_still


def names(samples):
    return sorted(Path(sample.path).name for sample in samples)


def stills(folder, seeds):
    for seed in seeds:
        write_still(folder / f"{seed}.png", seed=seed, caption="a still")
    return folder


def table_of(sizes):
    """File `n` has `sizes[n]` windows."""
    samples = []
    for number, size in enumerate(sizes):
        media = Media(Location(""), "", key_of(number), Probe(16, 16))
        common = {"path": str(number), "captions": ("",), "bucket": Bucket(1, 16, 16), "media": media, "source": ""}
        samples += [Sample(cut=Cut(float(start), 1.0, 1, 16, 16), **common) for start in range(size)]
    return Samples.of(samples).table


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), st.integers(1, 5), st.integers(0, 2**63))
def test_the_automatic_holdout_follows_the_seed_and_takes_at_most_half(sizes, count, seed):
    table, size_of = table_of(sizes), {key_of(number): size for number, size in enumerate(sizes)}
    unlimited = sorted(size_of, key=lambda digest: key_of(seed, digest))[:count]
    split = split_samples(table, count, seed, None)
    assert split.held.sum() == sum(map(size_of.get, split.files)) <= sum(sizes) / 2
    assert (split.trained == ~split.held).all()
    if sum(map(size_of.get, unlimited)) <= sum(sizes) / 2:
        assert list(split.files) == unlimited
    assert bool(split.notices) == (len(split.files) < count)
    assert split_samples(table, count, seed, split.files).files == split.files
    # A run from before the limit keeps what it has, whether or not it wrote that down.
    for so_far in (dict.fromkeys(unlimited, "a path"), UNRECORDED):
        assert list(split_samples(table, count, seed, so_far).files) == unlimited


def test_one_long_video_is_never_the_holdout_of_a_few_pictures(tmp_path):
    write_clip(tmp_path / "clips/long.mp4", frames=45, caption="a video")
    stills(tmp_path / "clips", range(2))
    for seed in range(6):
        found = survey(recipe_for(tmp_path, [tmp_path / "clips"], seed, holdout=1, windows="all"), GEOMETRY)
        assert names(found.holdout) in (["0.png"], ["1.png"])
    alone = look(tmp_path, [tmp_path / "clips/long.mp4"], holdout=1, windows="all")
    assert (len(alone.samples), len(alone.holdout)) == (5, 0)
    assert any("0 files can be held out" in line and "`role: holdout`" in line for line in alone.warnings)


def test_a_source_is_the_holdout_and_its_files_train_nowhere_else(tmp_path):
    clips, given = stills(tmp_path / "clips", range(4)), stills(tmp_path / "clips/val", [7, 8])
    for suffix in (".png", ".txt"):
        shutil.copy(given / f"7{suffix}", clips / f"copy{suffix}")
    sources = [clips, {"path": given, "role": "holdout", "repeats": 3}]
    found = look(tmp_path, sources)
    assert names(found.holdout) == ["7.png", "8.png"] and names(found.samples) == [f"{n}.png" for n in range(4)]
    assert any(line.startswith("3 files: also in a source with `role: holdout`") for line in found.warnings)
    assert fill(found).read(found.holdout[0]).mean.shape == (3, 1, 4, 4)
    both = look(tmp_path, sources, holdout=1)
    assert (len(both.holdout), len(both.samples), len(both.held_out)) == (3, 3, 3)
    with pytest.raises(UserError, match="Every usable sample is in a source with `role: holdout`"):
        look(tmp_path, [given, {"path": given, "role": "holdout"}])


def test_other_shots_of_a_held_out_video_train(tmp_path):
    write_clip(tmp_path / "edit.mp4", frames=45)
    (tmp_path / "train.csv").write_text("video,start,text\nedit.mp4,0,before\nedit.mp4,0.75,into\nedit.mp4,1.125,after")
    (tmp_path / "val.csv").write_text("video,start,text\nedit.mp4,0.5625,held\n")
    found = look(tmp_path, [tmp_path / "train.csv", {"path": tmp_path / "val.csv", "role": "holdout"}])
    assert [[s.captions[0] for s in part] for part in (found.samples, found.holdout)] == [["before", "after"], ["held"]]


def test_preserved_samples_are_neither_held_out_nor_counted(tmp_path):
    own, people = stills(tmp_path / "own", range(2)), stills(tmp_path / "people", range(10, 16))
    recipe = recipe_for(tmp_path, [own], holdout=3)
    recipe = recipe.with_overrides({"lora.rank": 4, "data.sources": [own, {"path": people, "role": "preserve"}]})
    assert names(survey(recipe, GEOMETRY).holdout) in (["0.png"], ["1.png"])


def test_a_run_names_its_holdout_scores_it_and_notices_when_it_changes(new_recipe, tmp_path, caplog):
    own, given = stills(tmp_path / "own", range(2)), stills(tmp_path / "val", [7, 8])
    keys = {"data.sources": [own, {"path": given, "role": "holdout"}], "train.steps": 1}
    recipe = new_recipe(keys, {"data.buckets": [{"frames": 1, "height": 32, "width": 32}]})
    caplog.set_level(logging.INFO, "finetune")
    with Trainer(recipe) as trainer:
        trainer.fit()
    files = [str(given / "7.png"), str(given / "8.png")]
    assert f"Held out   2 samples: {', '.join(files)}" in caplog.text
    assert json.loads((recipe.output_dir / "summary.json").read_bytes())["holdout"] == files
    assert json.loads((recipe.output_dir / "validation.jsonl").read_bytes().splitlines()[-1])["loss"] > 0
    write_still(given / "8.png", seed=9)
    Trainer(recipe).close()
    assert f"no longer compares ({files[1]})" in caplog.text
