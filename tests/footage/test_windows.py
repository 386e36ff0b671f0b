"""What `finetune plan` says of cuts and bars."""

import numpy as np
from PIL import Image

from finetune.footage.windows import WindowChecks
from tests.data.kit import look
from tests.support.footage import blend, boxed, scene, write_edit, write_rows


def checks(home, *, thorough=True, height=48, **data):
    found = look(home, buckets=[{"frames": 9, "height": height, "width": 64}], default_caption="", **data)
    return found.distinct, WindowChecks(found.distinct, found.cache_dir, 0, thorough=thorough)


def noted(home, words, **data):
    samples, windows = checks(home, **data)
    return [any(words in note for note in windows.notes(sample)) for sample in samples]


def test_only_the_windows_that_hold_a_cut_or_a_fade_are_named(tmp_path):
    last = scene(2, 24)
    write_edit(tmp_path / "clips/a.mp4", scene(0, 9), scene(1, 17), last[:11], blend(last[11:19], 0), last[19:] * 0)
    assert noted(tmp_path, "a cut", windows="all") == [False, False, True, False, True]
    [warning] = checks(tmp_path, windows="all")[1].warnings()
    assert "a.mp4" in warning and "finetune prepare" in warning


def test_bars_count_only_if_they_outlast_both_crops(tmp_path):
    write_edit(tmp_path / "clips/a.mp4", boxed(scene(0, 9, height=32), rows=8))
    Image.fromarray(boxed(scene(1, 1, height=32), rows=8)[0]).save(tmp_path / "clips/b.png")
    assert noted(tmp_path, "black bars") == [True, True]
    assert noted(tmp_path, "black bars", height=32) == [False, False]
    write_rows(tmp_path / "clips", [{"file_name": "a.mp4", "crop": crop} for crop in ("0:8:64:32", "0:8:64:40")])
    assert noted(tmp_path, "black bars") == [False, True]


def test_a_quick_plan_looks_at_a_spread_of_samples_and_no_further_than_it_must(tmp_path, monkeypatch):
    write_edit(tmp_path / "clips/a.mp4", *(scene(seed, 36) for seed in range(3)))
    monkeypatch.setattr("finetune.footage.windows._MAX_SAMPLES", 4)
    starts = [sample.cut.start * 16 for sample in checks(tmp_path, thorough=False, windows="all")[1].checked]
    assert np.round(starts).tolist() == [0, 27, 54, 81]
    monkeypatch.setattr("finetune.footage.windows._MAX_PIXELS", 48 * 64 * 80)
    assert len(checks(tmp_path, thorough=False, windows="all")[1].checked) == 2
    assert len(checks(tmp_path, windows="all")[1].checked) == 12
