"""`finetune prepare`, and what training makes of its table."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from finetune.cli import main
from finetune.footage.captioner import CaptionError
from tests.data.kit import cut_short, look, pixels_of
from tests.support.footage import boxed, read_rows, scene, write_edit, write_rows
from tests.support.media import write_clip, write_still


class Narrator:
    """In the captioner's place. `script` holds what happens at each call; after that it counts."""

    def __init__(self):
        self.script, self.seen, self.loads = [], [], 0

    def load(self, name, prompt):
        self.loads += 1
        return self

    def describe(self, frames, fps):
        self.seen.append(frames)
        line = self.script.pop(0) if self.script else f"caption {len(self.seen)}"
        if isinstance(line, BaseException):
            raise line
        return line() if callable(line) else line


@pytest.fixture(autouse=True)
def narrator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_edit("raw/edit.mp4", *(boxed(scene(seed), rows=8) for seed in range(3)))
    write_still("raw/photo.png", 48, 64)
    monkeypatch.setattr("finetune.footage.captioner.Captioner", (narrator := Narrator()).load)
    return narrator


def prepare(*arguments, status=0):
    assert main(["prepare", "raw", "--output", "out", *arguments]) == status
    return read_rows("out") if status == 0 else None


def column(name):
    return [row[name] for row in read_rows("out")]


def trained(**data):
    return look(Path.cwd(), ["out"], buckets=[{"frames": 9, "height": 48, "width": 64}], **data)


def test_each_shot_and_picture_gets_a_row_that_trains(narrator, capsys):
    before = {path: path.read_bytes() for path in Path("raw").iterdir()}
    assert [list(row.values()) for row in prepare()] == [
        ["../raw/edit.mp4", "0.0000", "1.5000", "0:8:64:48", "caption 1", "", ""],
        ["../raw/edit.mp4", "1.5000", "3.0000", "0:8:64:48", "caption 2", "", ""],
        ["../raw/edit.mp4", "3.0000", "4.5000", "0:8:64:48", "caption 3", "", ""],
        ["../raw/photo.png", "", "", "", "caption 4", "", ""],
    ]
    assert "3 shots from 1 video, and 1 picture." in capsys.readouterr().out
    assert {path: path.read_bytes() for path in Path("raw").iterdir()} == before
    for seed in range(3):
        assert np.abs(narrator.seen[seed] - scene(seed)[[6, 18]].astype(int)).mean() < 5
    found = trained(windows=2)
    assert not found.skipped and not found.notices
    windows = [scene(seed)[first : first + 9] for seed in range(3) for first in (0, 15)]
    for pixels, window in zip(pixels_of(found)[:6], windows, strict=True):
        assert np.abs(pixels - window.astype(int)).mean((1, 2, 3)).max() < 5


def test_short_and_repeated_shots_are_left_out_and_still_ones_only_flagged(narrator):
    write_edit("raw/edit.mp4", scene(0), scene(1, 5), scene(2, speed=0), scene(0))
    Image.open("raw/photo.png").resize((48, 36)).save("raw/a smaller copy.jpg", quality=95)
    assert [(row["skip"], row["flags"]) for row in prepare()] == [
        ("yes", "duplicate of photo.png"),
        ("", ""),
        ("yes", "short"),
        ("", "still"),
        ("yes", "duplicate of edit.mp4 at 0.00 s"),
        ("", ""),
    ]
    assert len(narrator.seen) == len(trained().samples) == 3 and not trained().skipped


def test_captions_and_times_that_exist_are_kept(narrator):
    Path("raw/edit.txt").write_text("the whole film")
    write_edit("raw/more/b.mp4", scene(5), scene(6), scene(7))
    write_still("raw/more/matte.png", 48, 64, seed=1)
    write_rows("raw/more", [{"video": "b.mp4", "start": 1, "end": 2.5, "text": '["a", "b"]', "mask": "matte.png"}])
    rows = [row for row in prepare() if "photo" not in row["file_name"]]
    assert sorted((row["caption"], row["start"], row["end"], row["flags"], row["mask"]) for row in rows)[:3] == [
        ('["a", "b"]', "1.0000", "1.5000", "shared caption", "../raw/more/matte.png"),
        ('["a", "b"]', "1.5000", "2.5000", "shared caption", "../raw/more/matte.png"),
        ("the whole film", "0.0000", "1.5000", "shared caption", ""),
    ]
    assert len(narrator.seen) == 1


@pytest.mark.parametrize(
    "saved", [{}, {"delimiter": ";", "encoding": "cp1252"}, {"delimiter": "\t", "encoding": "utf-16"}]
)
def test_a_rerun_keeps_every_edit_and_adds_new_files(narrator, saved):
    first, _, third, _ = ({**row, "my notes": "-1, or so"} for row in prepare())
    edited = [third | {"caption": 'un café, "noir"', "start": "3,25", "crop": ""}, first | {"caption": ""}]
    write_rows("out", edited, **saved)
    write_clip("raw/new.mp4")
    assert main(["prepare", "raw", "--output", "out"]) == 0
    assert [(Path(s.path).name, s.cut.start, s.media.crop, s.captions) for s in trained().samples] == [
        ("edit.mp4", 3.25, None, ('un café, "noir"',)),
        ("edit.mp4", 0, (0, 8, 64, 48), ("caption 5",)),
        ("new.mp4", 0, None, ("caption 6",)),
    ]
    text = Path("out/metadata.csv").read_text(encoding="utf-8-sig")
    assert text.count("-1, or so") == 2 and text.startswith(f"file_name{saved.get('delimiter', ',')}")


def test_a_rerun_with_nothing_new_decodes_and_writes_nothing(narrator, monkeypatch):
    prepare()
    written = Path("out/metadata.csv").stat().st_mtime_ns
    monkeypatch.setattr("finetune.data.workers.perform", None)
    prepare()
    assert (Path("out/metadata.csv").stat().st_mtime_ns, narrator.loads) == (written, 1)


def test_rows_follow_a_file_that_moved_and_stay_with_one_that_changed(caplog):
    prepare()
    os.rename("raw/edit.mp4", "raw/film.mp4")
    write_still("raw/photo.png", 48, 64, seed=9)
    rows = prepare()
    assert [row["file_name"] for row in rows] == ["../raw/film.mp4"] * 3 + ["../raw/photo.png"]
    assert column("caption") == [f"caption {number}" for number in (1, 2, 3, 4)]
    assert "changed since its rows were written" in caplog.text
    write_rows("out", rows[:3])
    assert prepare()[3]["caption"] == "caption 5"


def test_an_interrupted_run_continues(narrator):
    narrator.script = ["one", "two", KeyboardInterrupt()]
    prepare(status=75)
    assert column("caption") == ["one", "two", "", ""] and Path("out/index.html").exists()
    assert [row["caption"] for row in prepare()] == ["one", "two", "caption 4", "caption 5"]


def test_captions_are_saved_as_they_come_and_spare_an_edit_made_meanwhile(narrator, monkeypatch):
    def edit():
        rows = read_rows("out")
        assert rows[0]["caption"] == "one"
        write_rows("out", [rows[0], rows[1] | {"caption": "mine"}, rows[3]])
        return "two"

    monkeypatch.setattr("finetune.footage.preparing._SAVE_EVERY_SECONDS", 0)
    narrator.script = ["one", edit]
    assert [row["caption"] for row in prepare()] == ["one", "mine", "caption 4"]


def test_a_failure_costs_only_its_file(narrator, caplog):
    Path("raw/empty.mp4").touch()
    cut_short(write_clip("raw/rotten.mp4", frames=20), keep=5)
    narrator.script = [CaptionError("out of memory")]
    assert [row["caption"] for row in prepare()] == ["", "caption 2", "caption 3", "caption 4"]
    for said in ("not in the table, since it is empty", "rotten.mp4", "the captioner failed: out of memory"):
        assert said in caplog.text
    assert prepare()[0]["caption"] == "caption 5"


def test_text_that_a_spreadsheet_would_run_stays_text_and_trains_as_written(narrator):
    captions = ['=HYPERLINK("x")', "'=quoted", "-5 degrees", '["not", "a list"]']
    os.rename("raw/photo.png", "=photo.png")
    narrator.script = list(captions)
    assert main(["prepare", "raw", "=photo.png", "--output", "."]) == 0
    assert not [cell for row in read_rows(".") for cell in row.values() if cell.startswith(tuple("=+-@"))]
    found = look(Path.cwd(), ["metadata.csv"])
    assert [sample.captions for sample in found.samples] == [(caption,) for caption in captions]


def test_without_a_captioner_the_cells_stay_empty_until_a_caption_is_written(narrator, capsys):
    assert not any(row["caption"] for row in prepare("--no-captions"))
    assert "Without a caption: 4 rows" in capsys.readouterr().out
    Path("raw/photo.txt").write_text("mine")
    assert prepare("--no-captions")[3]["caption"] == "mine" and not narrator.loads


def test_the_output_may_lie_among_the_footage_and_move_with_it():
    for _ in range(2):
        assert main(["prepare", "raw", "--output", "raw/out"]) == 0
    os.rename("raw", "moved")
    assert len(look(Path.cwd(), ["moved/out"]).samples) == len(look(Path.cwd(), ["moved"]).samples) == 4


def test_a_row_that_cannot_be_read_is_named_and_kept(caplog):
    rows = prepare()
    rows[0]["start"], rows[1]["crop"], rows[2]["crop"] = "soon", "0:0:999:48", "64x48"
    write_rows("out", rows)
    write_clip("raw/new.mp4")
    assert prepare()[:4] == rows
    assert all(words in caplog.text for words in ("'soon'", "reaches outside", "x:y:width:height"))


def test_what_would_lose_something_is_refused(capsys):
    def refusal(*arguments):
        assert main(["prepare", *arguments]) == 2
        return capsys.readouterr().err

    assert "originals are never changed" in refusal("raw", "--output", "raw")
    assert "rwa does not exist" in refusal("rwa", "--output", "out")
    prepare()
    with FileLock("out/.prepare/lock"):
        assert "Another `finetune prepare`" in refusal("raw", "--output", "out")
    table = Path("out/metadata.csv")
    table.write_text(spilt := table.read_text().replace("caption 2", "a, b, c, d"))
    assert "line 3, has more cells" in refusal("raw", "--output", "out") and table.read_text() == spilt
    shutil.rmtree("out")
    Path("out").mkdir()
    Path("out/index.html").write_text("mine")
    assert "would be lost" in refusal("raw", "--output", "out")
