"""The demo, run once as a newcomer runs it, and judged by pixels."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from finetune.artifacts.video import write_video
from finetune.cli import main
from finetune.demo import lesson, scorer, shapes, showing
from finetune.demo.folder import prepare
from finetune.demo.picture import write_picture
from finetune.engine.trainer import Trainer

pytestmark = pytest.mark.slow

# Any look-up or connection ends the process, so that no library can catch the failure and carry on.
OFFLINE = """
import os, sys

def forbid(event, details):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("Used the network:", event, details, file=sys.stderr, flush=True)
        os._exit(99)

sys.addaudithook(forbid)
from finetune.cli import main
sys.exit(main(["demo"]))
"""
ASKED = {"new": 8 * lesson.UNSEEN, "known": shapes.scenes(*shapes.KNOWN_SHAPES)}
SEED = 5000


def measure(lora=None):
    pipeline = showing.stock_pipeline(lora)
    return {kind: scorer.score(showing.generate(pipeline, scenes, SEED), scenes) for kind, scenes in ASKED.items()}


def assert_learned(before, after):
    assert before["new"].ring < 0.2
    assert after["new"].ring > 0.8, "the new concept was not learned"
    assert after["known"].ring < 0.2
    for kind in ASKED:
        assert min(before[kind].colour, before[kind].direction) >= 0.9
        assert after[kind].colour >= before[kind].colour - 0.1
        assert after[kind].direction >= before[kind].direction - 0.1


@pytest.fixture(scope="module")
def before():
    return measure()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    environment = {
        name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "OMP_NUM_THREADS")
    }
    started = os.times()
    done = subprocess.run([sys.executable, "-c", OFFLINE], cwd=home, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    seconds = sum(os.times()[2:4]) - sum(started[2:4])
    return SimpleNamespace(home=home, folder=home / "outputs" / "demo", printed=done.stdout, cpu_seconds=seconds)


def test_it_learns_rings_and_keeps_what_it_knew(demo, before):
    taught = {path.read_text(encoding="utf-8").strip() for path in demo.folder.glob("clips/*.txt")}
    assert len(taught) == 36 and not taught & {scene.caption for scene in ASKED["new"]}
    assert min(map(len, ASKED.values())) >= 32
    after = measure(demo.folder / "export")
    print(before, after, f"{demo.cpu_seconds:.0f} s of CPU time", sep="\n")
    assert_learned(before, after)


@pytest.mark.full
def test_the_same_check_fails_when_the_target_s_sign_is_flipped(tmp_path, before):
    with Trainer(prepare(tmp_path), loss=lambda prediction, batch: (prediction + batch.target) ** 2) as trainer:
        trainer.fit()
    with pytest.raises(AssertionError, match="the new concept was not learned"):
        assert_learned(before, measure(tmp_path / "export"))


@pytest.mark.skipif(os.name == "nt", reason="Windows does not report a child's CPU time")
def test_it_needs_under_three_minutes_of_one_core(demo):
    assert 0 < demo.cpu_seconds < 180


def test_the_two_videos_show_what_was_printed(demo):
    rings = []
    for name in ("before.mp4", "after.mp4"):
        with av.open(str(demo.folder / name)) as container:
            frames = [frame.to_image() for frame in container.decode(video=0)][: shapes.FRAMES]
        # The top left tile, at its first size, less the prompt that is written along its foot.
        box = (showing.GAP, showing.HEADER, showing.GAP + showing.TILE, showing.HEADER + showing.TILE)
        video = np.stack([frame.crop(box).resize((shapes.SIDE, shapes.SIDE)) for frame in frames])
        rings.append(scorer.read(video[:, :56]))
    assert rings == [scorer.Reading("red", "left", ring=False), scorer.Reading("red", "left", ring=True)]
    assert re.search(r"show a ring +[01] +[78]\n", demo.printed)
    named = re.findall(r"outputs.demo.\S+", demo.printed)
    assert len(named) == 4 and all((demo.home / name).is_file() for name in named)


def test_the_report_has_every_video_and_a_falling_held_out_loss(demo):
    page = (demo.folder / "report.html").read_text(encoding="utf-8")
    links = re.findall(r'<(?:a href|video src)="([^"]+)"', page)
    assert page.count("<video") == 5 * 3
    assert all((demo.folder / link).is_file() for link in links)
    lines = [json.loads(line) for line in (demo.folder / "validation.jsonl").read_text().splitlines()]
    assert lines[-1]["loss"] < 0.8 * lines[0]["loss"]


def test_a_second_run_trains_nothing_and_keeps_the_user_s_edits(demo, monkeypatch, capsys):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in demo.folder.rglob("*.*") if path.name != "report.html"}

    with (demo.folder / "starter.yaml").open("a", encoding="utf-8") as file:
        file.write("seed: 7\n")
    earlier = stamps()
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
