import ast
import shutil
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import finetune.data
from finetune import UserError
from finetune.data import BatchSampler, survey
from finetune.data.media import tasks
from tests.data.kit import GEOMETRY, look, recipe_for
from tests.support.media import write_clip, write_still


@pytest.fixture
def clips(tmp_path):
    return [
        write_clip(tmp_path / f"clips/{seed}.mp4", frames=18, seed=seed, caption=f"clip {seed}") for seed in range(5)
    ]


def test_sources_mix_each_with_its_own_settings(tmp_path, clips):
    write_still(tmp_path / "photos/a.png")
    (tmp_path / "photos/list.csv").write_text("Bild,Titel\na.png,a photo\n")
    photos = {
        "path": tmp_path / "photos/list.csv",
        "repeats": 3,
        "caption_prefix": "ohwx",
        "columns": {"media": "bild", "caption": "Titel"},
        "buckets": [{"frames": 1, "height": 16, "width": 16, "batch_size": 8}],
    }
    found = look(tmp_path, [tmp_path / "clips", photos])
    assert Counter((s.captions[0][:4], s.bucket.size) for s in found.samples) == {
        ("clip", (9, 32, 32)): 5,
        ("ohwx", (1, 16, 16)): 3,
    }
    assert BatchSampler(found.samples, 0).batches_per_epoch == 6


def test_holdout_takes_whole_files_and_their_copies_by_the_seed(tmp_path, clips):
    shutil.copytree(tmp_path / "clips", tmp_path / "copies")

    def held_out(seed):
        sources = [tmp_path / "clips", tmp_path / "copies"]
        found = survey(recipe_for(tmp_path, sources, seed, holdout=2, windows="all"), GEOMETRY)
        names = frozenset(Path(sample.path).name for sample in found.holdout)
        assert (len(names), len(found.holdout), len(found.samples)) == (2, 8, 12)
        assert not names & {Path(sample.path).name for sample in found.samples}
        return names

    assert held_out(0) == held_out(0) and len({held_out(seed) for seed in range(6)}) > 1
    assert len(look(tmp_path, holdout=5).holdout) == 2


def test_the_fingerprint_follows_the_stream_and_not_the_names(tmp_path, clips):
    def stream(found):
        return [batch.samples[0].captions for batch in BatchSampler(found.samples, 0).batches(0, 10)]

    first = look(tmp_path)
    moved = shutil.copytree(tmp_path / "clips", tmp_path / "elsewhere")
    for suffix in (".mp4", ".txt"):
        (moved / f"0{suffix}").rename(moved / f"z{suffix}")
    assert look(tmp_path, [moved]).fingerprint == first.fingerprint and stream(look(tmp_path, [moved])) == stream(first)
    others = [
        look(tmp_path, buckets=[{"frames": 9, "height": 32, "width": 32, "batch_size": 2}]),
        look(tmp_path, buckets=[{"frames": 5, "height": 32, "width": 32}]),
        look(tmp_path, [{"path": moved, "repeats": 2}]),
        look(tmp_path, [{"path": moved, "caption_prefix": "x"}]),
        look(tmp_path, fps=8),
        look(tmp_path, holdout=1),
    ]
    write_clip(clips[0], frames=18, seed=9)
    assert len({found.fingerprint for found in [first, look(tmp_path), *others]}) == 8


def test_unchanged_files_are_not_read_again(tmp_path, clips, monkeypatch):
    clips[0].write_bytes(b"broken")
    first, read = look(tmp_path), []
    monkeypatch.setattr(
        tasks, "inspect_media", lambda place, real=tasks.inspect_media: read.append(place.file) or real(place)
    )
    assert look(tmp_path) == first and not read
    write_clip(clips[1], seed=7)
    for page in (tmp_path / "run/cache/index").rglob("*.json"):
        page.with_name("0-torn.json").write_text("{")
    look(tmp_path)
    assert read == [str(clips[1])]


def test_too_many_skipped_files_stop_training(tmp_path, clips):
    clips[0].write_bytes(b"")
    assert len(survey(recipe_for(tmp_path, [tmp_path / "clips"]), GEOMETRY).samples) == 4
    clips[1].with_suffix(".txt").unlink()
    with pytest.raises(
        UserError, match=r"(?s)2 of 5 files.*`data\.max_skipped`.*0\.mp4: it is empty.*1\.mp4: it has no"
    ):
        survey(recipe_for(tmp_path, [tmp_path / "clips"]), GEOMETRY)


def test_wrong_sources_are_refused_and_leave_nothing_behind(tmp_path):
    (tmp_path / "clips").mkdir()
    for sources, message in [
        ([], "is empty"),
        ([tmp_path / "clip"], "Did you mean clips"),
        ([tmp_path / "clips"], "no clips"),
    ]:
        with pytest.raises(UserError, match=message):
            survey(recipe_for(tmp_path, sources), GEOMETRY)
    assert not (tmp_path / "run").exists()
    write_clip(tmp_path / "clips/a.mp4")
    with pytest.raises(UserError, match=r"(?s)None of the files.*no caption"):
        look(tmp_path)
    with pytest.raises(UserError, match=r"cannot be written.*`data\.cache_dir`"):
        look(tmp_path, cache_dir=tmp_path / "clips/a.mp4/cache")


def test_upscaling_and_heavy_crops_are_warned_of(tmp_path, clips):
    assert look(tmp_path).warnings == []
    write_clip(tmp_path / "clips/small.mp4", height=16, width=16, caption="x")
    write_clip(tmp_path / "clips/wide.mp4", width=64, caption="x")
    upscaled, cropped = look(tmp_path).warnings
    assert "upscaled" in upscaled and "small.mp4" in upscaled and "cropped" in cropped and "wide.mp4" in cropped


@pytest.mark.slow
def test_a_script_without_a_main_guard_gets_workers_and_needs_no_torch(tmp_path):
    for seed in range(3):
        write_clip(tmp_path / f"мои клипы/{seed}.mp4", seed=seed, caption="x")
    (tmp_path / "script.py").write_text(
        "import sys, finetune, finetune.data\n"
        "from finetune.core.geometry import Geometry\n"
        "data = dict(sources='мои клипы', resolution=32, frames=9, workers=2)\n"
        "recipe = finetune.Recipe.model_validate(dict(output_dir='o', model={'path': 'm'}, data=data))\n"
        f"print(len(finetune.data.survey(recipe, {GEOMETRY!r}).samples), 'torch' in sys.modules)\n",
        encoding="utf-8",
    )
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["3", "False"]


def test_no_imports_of_the_package_go_round_even_for_types():
    root = Path(finetune.data.__file__).parent
    imports = {}
    for path in root.rglob("*.py"):
        name = ".".join(["finetune.data", *path.relative_to(root).with_suffix("").parts]).removesuffix(".__init__")
        imports[name] = {node.module for node in ast.walk(ast.parse(path.read_bytes())) if type(node) is ast.ImportFrom}
    order = list(TopologicalSorter(imports).static_order())  # which names a circle, if there is one
    assert order.index("finetune.data.scan") < order.index("finetune.data.cache")
