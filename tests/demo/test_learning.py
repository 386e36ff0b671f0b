"""The demo, run once as a newcomer runs it, and judged by pixels."""

import json
import re

import av
import numpy as np
import pytest

from finetune.demo import lesson, scorer, shapes, showing
from finetune.demo.folder import prepare
from finetune.engine.trainer import Trainer
from tests.support.demo import run_demo

pytestmark = [pytest.mark.slow, pytest.mark.full]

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
    return run_demo(tmp_path_factory.mktemp("home"))


@pytest.mark.ci
def test_it_learns_rings_and_keeps_what_it_knew(demo, before):
    taught = {path.read_text(encoding="utf-8").strip() for path in demo.folder.glob("clips/*.txt")}
    assert len(taught) == 36 and not taught & {scene.caption for scene in ASKED["new"]}
    assert min(map(len, ASKED.values())) >= 32
    after = measure(demo.folder / "export")
    print(before, after, sep="\n")
    assert_learned(before, after)


def test_the_same_check_fails_when_the_target_s_sign_is_flipped(tmp_path, before):
    with Trainer(prepare(tmp_path), loss=lambda prediction, batch: (prediction + batch.target) ** 2) as trainer:
        trainer.fit()
    with pytest.raises(AssertionError, match="the new concept was not learned"):
        assert_learned(before, measure(tmp_path / "export"))


@pytest.mark.ci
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


@pytest.mark.ci
def test_the_report_has_every_video_and_a_falling_held_out_loss(demo):
    assert (demo.folder / "report.html").read_text(encoding="utf-8").count("<video") == 5 * 3
    lines = [json.loads(line) for line in (demo.folder / "validation.jsonl").read_text().splitlines()]
    assert lines[-1]["loss"] < 0.8 * lines[0]["loss"]
