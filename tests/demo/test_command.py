"""`finetune demo` with few clips and steps: all that it does but learn."""

import re

import numpy as np
import pytest
from PIL import Image

from finetune.artifacts.video import write_video
from finetune.cli import main
from finetune.demo import shapes
from finetune.demo.picture import write_picture
from tests.support.demo import run_demo, shorten

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return run_demo(tmp_path_factory.mktemp("home"), short=True)


def test_it_needs_no_network_and_the_files_that_it_names_exist(demo):
    assert re.search(r"show a ring +[01] +\d\n", demo.printed)
    named = re.findall(r"outputs.demo.\S+", demo.printed)
    assert len(named) == 4 and all((demo.home / name).is_file() for name in named)


def test_the_report_has_every_video(demo):
    page = (demo.folder / "report.html").read_text(encoding="utf-8")
    links = re.findall(r'<(?:a href|video src)="([^"]+)"', page)
    assert page.count("<video") == 2 * 3
    assert all((demo.folder / link).is_file() for link in links)


def test_a_second_run_trains_nothing_and_keeps_the_user_s_edits(demo, monkeypatch, capsys):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in demo.folder.rglob("*.*") if path.name != "report.html"}

    with (demo.folder / "starter.yaml").open("a", encoding="utf-8") as file:
        file.write("seed: 7\n")
    earlier = stamps()
    shorten(monkeypatch.setattr)
    monkeypatch.chdir(demo.home)
    assert main(["demo"]) == 0
    assert capsys.readouterr().out == demo.printed
    assert stamps() == earlier


def test_the_starter_trains_on_other_clips_into_another_folder(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for index in range(8):
        write_video(f"my_clips/{index}.mp4", rng.integers(0, 256, (20, 72, 128, 3), np.uint8), 12)
        (tmp_path / f"my_clips/{index}.txt").write_text(f"Zoë's dog, take {index}", encoding="utf-8")
    starter = str(demo.folder / "starter.yaml")
    assert main(["train", "--recipe", starter, "data.sources=my_clips", "train.steps=2"]) == 0
    assert (tmp_path / "outputs/my-lora/export/pytorch_lora_weights.safetensors").is_file()


def test_the_readme_s_picture_is_a_small_animation(demo, tmp_path):
    write_picture(demo.folder, tmp_path / "demo.gif")
    with Image.open(tmp_path / "demo.gif") as picture:
        assert picture.n_frames == shapes.FRAMES
    assert (tmp_path / "demo.gif").stat().st_size < 500_000
