"""Each file trains with its own caption, times and mask, and whatever was assumed is said."""

import json

import pytest

from finetune import UserError
from tests.data.kit import captions, look, reasons
from tests.data.test_formats import parquet, write
from tests.support.media import write_clip, write_still

REMEDY = 'columns: {start: "", end: ""}'
CAPTIONED_BY = {
    "B/train.csv": "video,text\nb.mp4,mine",
    "B/captions.txt": "video,text\nb.mp4,mine",
    "train.csv": "video,text\nB/b.mp4,mine\nA/a.mp4,other",
    "notes/train.csv": "video,text\n../B/b.mp4,mine",
    "notes/metadata.csv": "video,text\n../B/b.mp4,mine",
    "B/b.json": json.dumps({"Caption": "mine"}),
}


@pytest.mark.parametrize("name", CAPTIONED_BY)
def test_the_default_caption_replaces_none_that_can_be_read(tmp_path, name):
    write_clip(tmp_path / "clips/A/a.mp4", caption="a")
    write_clip(tmp_path / "clips/B/b.mp4", seed=1)
    write(tmp_path / "clips" / name, CAPTIONED_BY[name])
    found = look(tmp_path, default_caption="default")
    assert sorted(sample.captions for sample in found.samples) == [("a",), ("mine",)] and not found.warnings


def test_the_default_caption_and_unpaired_prompts_are_announced(tmp_path):
    for seed in range(2):
        write_clip(tmp_path / f"clips/{seed}.mp4", seed=seed)
    write(tmp_path / "clips/prompts.txt", "one\ntwo")
    unpaired, default = look(tmp_path, default_caption="x").warnings
    assert "prompts.txt" in unpaired and default.startswith("2 files") and "`data.default_caption`" in default
    with pytest.raises(UserError, match=r"prompts\.txt.*Put a videos\.txt"):
        look(tmp_path)


def test_times_that_tell_where_a_clip_was_cut_from_name_the_remedy(tmp_path):
    for seed, name in enumerate("abc"):
        write_clip(tmp_path / f"clips/{name}.mp4", frames=48, fps=16, seed=seed)
    write(tmp_path / "clips/metadata.csv", "video,text,start,end\na.mp4,x,2.5,5.5\nb.mp4,x,7,10\nc.mp4,x,1,3.1")
    found = look(tmp_path)
    (warning,) = found.warnings
    assert warning.startswith("1 file") and "a.mp4" in warning and REMEDY in warning
    assert REMEDY in reasons(found)["b.mp4"]
    found = look(tmp_path, [{"path": tmp_path / "clips", "columns": {"start": "", "end": ""}}])
    assert [sample.bucket.frames for sample in found.samples] == [9] * 3 and not found.warnings


@pytest.mark.parametrize("place", ["sets", "launched"])
def test_a_namesake_elsewhere_is_announced_and_never_mixed_in(tmp_path, monkeypatch, place):
    write_clip(tmp_path / place / "videos/1.mp4")
    write_still(tmp_path / place / "drawn/3.png")
    (tmp_path / "launched").mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / "launched")
    manifest = write(tmp_path / "sets/two/metadata.csv", "video,text,mask\nvideos/1.mp4,x\n")
    (notice,) = look(tmp_path, [manifest]).notices
    assert f"taken from {tmp_path / place}" in notice
    for seed in (2, 3):
        write_clip(manifest.parent / f"own/{seed}.mp4", seed=seed)
    write(manifest, "video,text,mask\nvideos/1.mp4,x\nown/2.mp4,y\nown/3.mp4,z,drawn/3.png")
    found = look(tmp_path, [manifest])
    assert list(captions(found)) == ["2.mp4"] and not found.notices
    assert "namesake" in reasons(found)["1.mp4"] and "namesake" in reasons(found)["3.mp4"]


@pytest.mark.parametrize(
    ("still", "caption", "text"),
    [
        ("videos/a.jpg", "videos/a.txt", "x"),
        ("images/a.jpg", "captions/a.txt", "x"),
        ("videos/a.jpg", "captions.json", '{"a.mp4": "x"}'),
    ],
)
def test_a_thumbnail_is_no_sample(tmp_path, still, caption, text):
    write_clip(tmp_path / "clips/videos/a.mp4")
    write_still(tmp_path / "clips" / still)
    write(tmp_path / "clips" / caption, text)
    found = look(tmp_path, max_skipped=0)
    assert captions(found) == {"a.mp4": ("x",)} and "thumbnail" in found.notices[0]
    write(tmp_path / "clips" / f"{still}.txt", "its own")
    assert captions(look(tmp_path))["a.jpg"] == ("its own",)


def test_a_picture_in_a_hub_repository_does_not_hide_its_subsets(tmp_path, monkeypatch):
    rows = [{"video": write_clip(tmp_path / "a.mp4"), "text": "x"}]
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *a, **k: ["assets/teaser.png", "en/0.parquet"])
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: str(tmp_path))
    monkeypatch.setattr("finetune.data.sources.loading._load", lambda source: rows)
    assert captions(look(tmp_path, [{"path": "someone/clips", "subset": "en"}])) == {"a.mp4": ("x",)}


@pytest.mark.parametrize("form", ["csv", "parquet", "json"])
def test_a_captioned_file_is_not_inferred_to_be_a_mask(tmp_path, form):
    folder, names = tmp_path / "clips", ["face.png", "face_mask.png"]
    for seed, name in enumerate(names):
        write_still(folder / name, seed=seed)
        if form == "json":
            write((folder / name).with_suffix(".json"), '{"caption": "x"}')
    if form == "csv":
        write(folder / "metadata.csv", "image,text\nface.png,x\nface_mask.png,y")
    elif form == "parquet":
        parquet(folder / "metadata.parquet", [{"image": name, "text": "x"} for name in names])
    assert [sample.mask for sample in look(tmp_path).samples] == [None, None]
    real = write_still(folder / "face.mask.png", seed=2)
    assert [sample.mask and sample.mask.media.location.file for sample in look(tmp_path).samples] == [str(real), None]
