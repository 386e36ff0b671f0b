"""A start on unchanged data does next to nothing for each sample, and still notices every change."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from finetune import Trainer
from finetune.data import build_cache, file_index, inventory, probing, survey, surveying, table
from finetune.data.media.tasks import Reply
from finetune.errors import TrainingError
from finetune.families.base import Family
from finetune.parallel.communicator import GlooCommunicator
from tests.data.kit import CPU, GEOMETRY, PoolingFamily, captions, cut_short, fill, look, reasons, recipe_for
from tests.support.media import write_clip, write_still
from tests.support.ranks import run_ranks


@pytest.fixture
def calls(monkeypatch):
    """Counts the scans, the samples that are made of rows, the files that are looked at, and the tokenised captions."""
    counts = Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([name]) or real(*args))

    count(surveying, "scan")
    count(table.Table, "sample")
    count(file_index, "stamp_of")
    count(inventory, "stamp_of")
    count(Family, "tokens_cut")
    return counts


def stills(folder, count=3):
    return [write_still(folder / f"{seed}.png", seed=seed, caption=f"still {seed}") for seed in range(count)]


def facts(found):
    return [(s.path, s.fingerprint) for s in found.samples], found.skipped, found.warnings


def replace_keeping_time(path, text):
    status = path.stat()
    path.write_text(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


FOLDER_CHANGES = {
    "caption": lambda home: replace_keeping_time(home / "clips/0.txt", "STILL 0"),
    "content": lambda home: write_still(home / "clips/0.png", seed=9),
    "new file": lambda home: write_still(home / "clips/deep/er/new.png", seed=9, caption="new"),
    "new folder": lambda home: write_still(home / "clips/more/new.png", seed=9, caption="new"),
    "deleted": lambda home: (home / "clips/deep/er/1.txt").unlink(),
    "renamed": lambda home: (home / "clips/deep").rename(home / "clips/shallow"),
    "mask beside the source": lambda home: write_still(home / "masks/0.png", seed=9),
}
MANIFEST_CHANGES = {
    "row": lambda home: (home / "lists/all.csv").write_text("image,speed\n../clips/0.png,../speeds/0.npy\n"),
    "caption elsewhere": FOLDER_CHANGES["caption"],
    "content elsewhere": FOLDER_CHANGES["content"],
    "array elsewhere": lambda home: np.save(home / "speeds/0.npy", np.zeros((1, 2))),
    "missing file appears": lambda home: write_still(home / "later/on/0.png", seed=9, caption="late"),
}


@pytest.mark.parametrize("change", [*FOLDER_CHANGES, *MANIFEST_CHANGES])
def test_only_a_change_causes_a_scan(tmp_path, calls, change):
    if change.startswith("caption") and os.name != "posix":
        pytest.skip("Windows has no change time")
    stills(tmp_path / "clips")
    stills(tmp_path / "clips/deep/er")
    for folder in ("lists", "speeds", "run"):
        (tmp_path / folder).mkdir()
    np.save(tmp_path / "speeds/0.npy", np.ones((1, 2)))
    rows = [f"../{name}.png,../speeds/0.npy\n" for name in ("clips/0", "clips/1", "later/on/0")]
    (tmp_path / "lists/all.csv").write_text("image,speed\n" + "".join(rows))
    keys = (
        {} if change in FOLDER_CHANGES else {"sources": [tmp_path / "lists/all.csv"], "extras": {"speed": "per_frame"}}
    )

    before = facts(look(tmp_path, **keys))
    (tmp_path / "slurm-1.out").write_text("a log beside the data")
    assert facts(look(tmp_path, **keys)) == before and calls["scan"] == 1
    (FOLDER_CHANGES | MANIFEST_CHANGES)[change](tmp_path)
    assert before != facts(look(tmp_path, **keys)) == facts(look(tmp_path, cache_dir=tmp_path / "run/new", **keys))


def test_runs_share_a_scan_unless_their_settings_or_the_code_differ(tmp_path, calls, monkeypatch):
    stills(tmp_path / "data/stills")

    def scans(run="one", **keys):
        calls.clear()
        look(tmp_path / run, [tmp_path / "data/stills"], cache_dir=tmp_path / "cache", **keys)
        return calls["scan"]

    assert [scans(), scans("two", holdout=1, workers=0), scans(fps=8), scans(), scans("data/stills")] == [1, 0, 1, 0, 1]
    monkeypatch.setattr("finetune.data.last_scan.code_digest", lambda: "another release")
    assert scans() == 1


def test_a_file_that_could_not_be_read_is_tried_again(tmp_path, monkeypatch):
    stills(tmp_path / "clips")
    real = probing.run_jobs
    with monkeypatch.context() as patch:
        busy = Reply(trouble="it cannot be read: Input/output error")
        patch.setattr(probing, "run_jobs", lambda *args: ((at, reply if at else busy) for at, reply in real(*args)))
        assert list(reasons(look(tmp_path, frozen=True))) == ["0.png"]
    assert not look(tmp_path, frozen=True).skipped


def test_a_caption_that_could_not_be_read_is_tried_again(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(5, "Input/output error")

    stills(tmp_path / "clips")
    write_still(tmp_path / "clips/bare.png", seed=9)
    with monkeypatch.context() as patch:
        patch.setattr("finetune.data.sources.source.open", fail, raising=False)
        assert len(look(tmp_path, default_caption="", frozen=True).skipped) == 3
    assert not look(tmp_path, default_caption="", frozen=True).skipped


@pytest.mark.parametrize("frozen", [False, True])
def test_deleting_the_failures_tries_them_again(tmp_path, frozen):
    stills(tmp_path / "clips")
    cut_short(write_clip(tmp_path / "clips/rotten.mp4", frames=40, caption="rotten"), keep=20)
    fill(look(tmp_path, windows="all", frozen=frozen))
    assert list(reasons(look(tmp_path, windows="all", frozen=frozen))) == ["rotten.mp4"]
    shutil.rmtree(tmp_path / "run/cache/index/failures")
    assert not look(tmp_path, windows="all", frozen=frozen).skipped


@pytest.mark.parametrize("kind", ["tables", "scans", "filled"])
def test_a_damaged_index_is_made_again(tmp_path, kind):
    stills(tmp_path / "clips")
    before = facts(fill(look(tmp_path)).survey)
    for file in tmp_path.glob(f"run/cache/index/{kind}/*"):
        file.write_bytes(file.read_bytes().replace(b"still 0", b"STILL 0") if kind == "tables" else b"\xff{")
    again = fill(look(tmp_path))
    assert facts(again.survey) == before and again.encoded == 0


def test_a_full_cache_that_cannot_be_written_still_serves(tmp_path, caplog):
    stills(tmp_path / "clips")
    before = facts(fill(look(tmp_path)).survey)
    for name in ("tables", "scans", "filled"):
        shutil.rmtree(folder := tmp_path / "run/cache/index" / name)
        folder.touch()  # permissions would not stop root
    again = fill(look(tmp_path))
    assert facts(again.survey) == before and again.encoded == 0 and "cannot be written" in caplog.text


def test_frozen_counts_from_its_first_start_and_ends_with_the_key(tmp_path):
    stills(tmp_path / "clips")
    look(tmp_path)
    (tmp_path / "clips/0.txt").write_text("before the promise")
    assert captions(look(tmp_path, frozen=True))["0.png"] == ("before the promise",)
    (tmp_path / "clips/0.txt").write_text("after it")
    assert captions(look(tmp_path, frozen=True))["0.png"] == ("before the promise",)
    assert captions(look(tmp_path))["0.png"] == captions(look(tmp_path, frozen=True))["0.png"] == ("after it",)


def test_a_frozen_cache_is_still_repaired(tmp_path):
    rows = [f"{still.name},{number}.npy\n" for number, still in enumerate(stills(tmp_path / "clips"))]
    for number in range(3):
        np.save(tmp_path / f"clips/{number}.npy", np.full((1, 2), number))
    (tmp_path / "clips/metadata.csv").write_text("image,speed\n" + "".join(rows))

    def start():
        return fill(look(tmp_path, frozen=True, extras={"speed": "per_frame"}))

    cache = start()
    last = cache.survey.samples[-1]
    for damage in (cache.media_entry(last).unlink, lambda: shutil.rmtree(cache.folder / "unpacked")):
        damage()
        with pytest.raises(TrainingError, match="same command"):
            start().read(last)
        assert start().read(last).extras["speed"].tolist() == [[2, 2]]
    shutil.rmtree(cache.folder / "media")
    assert start().encoded == 3


def test_a_new_prompt_is_encoded_without_a_look_at_the_samples(tmp_path, calls):
    stills(tmp_path / "clips")
    fill(look(tmp_path), prompts=["one", "", "still 0"])
    calls.clear()
    cache = fill(look(tmp_path), family := PoolingFamily(), prompts=["one", "two"])
    assert (family.captions, cache.encoded, calls["sample"]) == (["two"], 1, 0)


def test_a_trainers_warm_start_does_no_more_for_more_samples(new_recipe, tmp_path, calls, caplog):
    """Any loop over the samples at start-up fails this."""
    made = []
    for count in (6, 12):
        stills(tmp_path / f"data/{count}", count)
        (tmp_path / f"data/{count}/0.txt").write_text("a long caption " * 400)
        keys = {"data.sources": [tmp_path / f"data/{count}"], "data.cache_dir": tmp_path / "cache", "data.holdout": 1}
        keys |= {"data.buckets": [{"frames": 1, "height": 32, "width": 32}], "validation.prompts": ["a"]}
        keys |= {"train.activation_checkpointing": "auto", "data.frozen": True}
        for _ in range(2):
            calls.clear()
            caplog.clear()
            Trainer(new_recipe(keys)).close()
        assert "the tokenizer cuts the caption" in caplog.text
        assert calls["scan"] == calls["tokens_cut"] == 0
        made.append(dict(calls))
    assert made[0] == made[1]


def start_twice(home):
    torch.distributed.init_process_group("gloo")
    recipe, comm = recipe_for(home, [home / "clips"]), GlooCommunicator(torch.distributed.group.WORLD)
    table._SMALL, real, made = 0, table.Table.sample, []
    table.Table.sample = lambda *args: made.append(args[1]) or real(*args)

    def start():
        return build_cache(
            survey(recipe, GEOMETRY, comm=comm), PoolingFamily(), recipe.cache_dir, device=CPU, comm=comm
        )

    start()
    made.clear()
    cache, warm = start(), len(made)
    indexed = comm.first(lambda: entries_in_index(home))
    # Each rank looks at a share of the entries, and any of them must be able to raise the alarm.
    repaired = []
    for sample in cache.survey.samples[:2]:
        comm.first(lambda sample=sample: cache.media_entry(sample).write_bytes(b"damaged") and None)
        repaired.append(start().encoded)
    return cache.survey.table.file, cache.survey.fingerprint, warm, indexed, repaired


def entries_in_index(home):
    return sum(len(json.loads(page.read_bytes())["items"]) for page in home.glob("run/cache/index/entries/*"))


@pytest.mark.slow
def test_ranks_map_one_table_and_keep_one_index(tmp_path):
    stills(tmp_path / "clips", 4)
    found = fill(look(tmp_path)).survey
    page = min(tmp_path.glob("run/cache/index/entries/*"))
    for number in range(70):  # as a long build leaves it, due to be merged
        shutil.copy(page, Path(page.parent, f"{number}.json"))
    for name in ("scans", "filled"):
        shutil.rmtree(tmp_path / "run/cache/index" / name)
    assert run_ranks(start_twice, 2, tmp_path) == [(found.table.file, found.fingerprint, 0, 4 + 5, [1, 1])] * 2
