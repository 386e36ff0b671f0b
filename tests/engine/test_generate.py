"""`Trainer.generate`."""

import numpy as np
import pytest

from finetune import Trainer, UserError
from finetune.sampling.given import read_extra
from tests.support.media import write_clip, write_still
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import assert_same_reports, observe, randomize_adapters
from tests.support.videos import difference, read_video, stock_frames

pytestmark = pytest.mark.shallow

SMALL = {"frames": 5, "height": 32, "width": 32, "steps": 2}


def test_it_is_the_stock_pipelines_video_and_leaves_the_run_as_it_was(new_recipe, tmp_path):
    keys = {"lora.dropout": 0.1}
    expected = observe(new_recipe(keys), 2).reports
    trainer = Trainer(new_recipe(keys))
    randomize_adapters(trainer)
    first = trainer.step()
    video = trainer.generate("a fox", seed=3, **SMALL)
    assert difference(video.frames, stock_frames(trainer.pipeline(), "a fox", (5, 32, 32), seed=3)) <= 1
    assert_same_reports([first, trainer.step()], expected, 0)
    assert video.frames.dtype == np.uint8 and (video.fps, video.audio) == (16, None)
    assert len(read_video(video.save(tmp_path / "new" / "fox.mp4"))[0]) == 5
    assert trainer.generate("a fox", steps=1).frames.shape == (9, 32, 64, 3)

    for arguments, message in [
        ({"num_frames": 5}, "no argument `num_frames`. It takes: steps, frames"),
        ({"frames": 6}, r"4k\+1"),
        ({"seed": -1}, "`seed`"),
        ({"ema": True}, "no moving average"),
    ]:
        with pytest.raises(UserError, match=message):
            trainer.generate("a fox", **arguments)
    assert trainer.step().step == 3


def test_extras_reach_the_model(new_recipe, tmp_path):
    rows = [{"video": str(write_clip(tmp_path / "a.mp4", 5)), "caption": "a", "actions": np.ones((5, 2)).tolist()}]
    keys = {"model.family": "examples.action_family:ActionWan", "data.extras": {"actions": "per_frame"}}
    trainer = Trainer(new_recipe(keys, {"data.sources": [], "optimizer.lr": 0.1}), dataset=rows)
    trainer.step()
    np.save(tmp_path / "left.npy", np.full((7, 2), -9))
    left, by_file, right = (
        trainer.generate("a", extras={"actions": actions}, **SMALL).frames
        for actions in (np.full((5, 2), -9), tmp_path / "left.npy", [[9, 9]] * 5)
    )
    assert difference(left, by_file) == 0 < difference(left, right)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[1], [2]], "needs a row for each of the video's 3 frames, but it has 2"),
        (1.0, "needs a row for each"),
        ([1, np.nan, 3], "not finite"),
        ("left.csv", r"numbers, or a \.npy file"),
        ("absent.npy", "cannot be read"),
    ],
)
def test_extras_that_do_not_fit_are_refused(value, message):
    with pytest.raises(UserError, match=message):
        read_extra("actions", value, 3, per_frame=True)


def generated(recipe, still):
    trainer = Trainer(recipe)
    randomize_adapters(trainer)
    videos = [trainer.generate("a fox", **SMALL | more).frames for more in ({}, {"last_image": still})]
    report = trainer.step()
    trainer.close()
    return videos, report


@pytest.mark.slow
@pytest.mark.full
def test_sharded_ranks_all_get_the_video_of_one_process(new_recipe, tmp_path):
    still = write_still(tmp_path / "last.png")
    expected, report = generated(new_recipe(), still)
    for videos, own_report in run_ranks(generated, 2, new_recipe(), still, env=FSDP2):
        assert all(difference(*pair) <= 1 for pair in zip(videos, expected, strict=True))
        assert_same_reports([own_report], [report])


@pytest.mark.gpu
def test_it_runs_on_a_gpu(new_recipe, tmp_path):
    (plain, ending), report = generated(new_recipe({"train.precision": "bf16"}), write_still(tmp_path / "last.png"))
    assert plain.shape == (5, 32, 32, 3) and difference(plain, ending) > 0 and np.isfinite(report.loss)
