"""Held-out clips are generated from their own conditions and scored, and any score can choose the best step."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from examples.world_family import WorldWan
from finetune import Trainer, UserError, fit
from finetune.artifacts.checkpoint import Checkpoints
from finetune.artifacts.export.run import choose_step
from finetune.artifacts.report.history import History
from finetune.artifacts.report.page import write_comparison
from finetune.core.batch import StreamSpec
from finetune.engine import held_out_rollouts, start
from finetune.families.base import Family
from finetune.sampling.scores import psnr
from tests.support.media import pattern, write_clip, write_frames
from tests.support.ranks import DDP, FSDP2, config, run_ranks
from tests.support.runs import assert_same_run, observe
from tests.support.variants import EXACT, Variant
from tests.support.videos import difference, exact_frames, validations

pytestmark = pytest.mark.shallow

QUICK = {"train.steps": 1, "train.batches_per_step": 1, "validation.steps": 2, "validation.every": 1}
ROLLED = QUICK | {"data.holdout": 4, "validation.rollouts": 3, "objective.first_frame": 0.5}
NAMED = {"validation.metrics": {"end": f"{__name__}:end_error"}}


def end_error(generated, real):
    return np.abs(generated[-1].astype(float) - real[-1]).mean()


class Controlled(WorldWan):
    streams = {"control": StreamSpec()}  # noqa: RUF012

    def pack(self, batch, dtype):
        return super().pack(replace(batch, noisy=batch.noisy + batch.streams["control"].clean), dtype)


@given(st.integers(0, 255), st.integers(0, 255))
def test_psnr_of_flat_clips(one, other):
    expected = 20 * np.log10(255 / abs(one - other)) if one != other else 100
    assert psnr(*(np.full((2, 3, 3, 3), level, np.uint8) for level in (one, other))) == pytest.approx(expected)


def test_a_rollout_is_what_generate_makes_from_the_clips_own_frame_actions_and_inputs(new_recipe, tmp_path):
    real, actions = pattern(9, 32, 32, 5), np.random.default_rng(0).normal(size=(9, 2))
    write_clip(tmp_path / "train/a.mp4", caption="a ball")
    np.save(tmp_path / "train/a.actions.npy", np.ones((9, 2)))
    write_frames(tmp_path / "held/b.mkv", real, **EXACT, options={"crf": "0"}).with_suffix(".txt").write_text(
        "a <b>cube"
    )
    np.save(tmp_path / "held/b.actions.npy", actions)
    control = write_clip(tmp_path / "held/b.control.mp4", seed=7)
    write_clip(tmp_path / "train/a.control.mp4", seed=8)
    Image.fromarray(real[0]).save(tmp_path / "first.png")
    sources = [tmp_path / "train", {"path": tmp_path / "held", "role": "holdout"}]
    keys = {
        "model.family": f"{__name__}:Controlled",
        "data": {"sources": sources, "extras": {"actions": "per_frame"}, "inputs": {"control": "aligned"}},
        "data.buckets": [{"frames": 9, "height": 32, "width": 32}],
        "objective.causal": {"frames": 1},
        "optimizer.lr": 0.05,
        "validation": {"rollouts": 1, "seed": 3},
    }
    with exact_frames(held_out_rollouts) as written, Trainer(new_recipe(keys, QUICK, NAMED)) as trainer:
        trainer.fit()
        own = {"keyframes": {0: tmp_path / "first.png"}, "inputs": {"control": control}}
        ours, other = (trainer.generate("a <b>cube", extras={"actions": a}, **own).frames for a in (actions, -actions))
    folder = trainer.recipe.output_dir
    line = validations(folder)[-1]
    (entry,) = line["rollouts"]
    assert difference(written[folder / entry["truth"]], real) == 0
    assert difference(written[folder / entry["file"]], ours) == 0 < difference(other, ours)
    expected = 10 * np.log10(255**2 / np.square(ours[1:].astype(float) - real[1:]).mean())
    assert line["scores"] == entry["scores"] == pytest.approx({"psnr": expected, "end": end_error(ours, real)})
    for page in (folder / "report.html", write_comparison([folder], tmp_path / "runs.html")):
        text = page.read_text(encoding="utf-8")
        assert all(
            part in text
            for part in (entry["truth"], entry["file"], entry["inputs"]["control"], "Rollouts: PSNR", "Rollouts: end")
        )
        assert "Held out, b.mkv: a &lt;b&gt;cube" in text


@pytest.mark.parametrize(("higher", "best"), [(True, 2), pytest.param(False, 1, marks=pytest.mark.full)])
def test_a_metric_chooses_the_best_step_everywhere(new_recipe, caplog, higher, best):
    results = iter([9, 1, 7, "broken", 3, 4])
    keys = {"validation": {"rollouts": 1, "best": "mine", "higher_is_better": higher, "steps": 1}}
    recipe = new_recipe(ROLLED, keys, {"data.holdout": 3, "train.steps": 5, "checkpoint": {"every": 1, "keep": 1}})
    fit(recipe, metrics={"mine": lambda generated, real: next(results)})
    folder = recipe.output_dir
    assert [line["scores"]["mine"] for line in validations(folder)] == [9, 1, 7, None, 3, 4]
    assert "The metric `mine` failed on" in caplog.text and validations(folder)[3]["scores"]["psnr"] > 0
    assert Checkpoints(folder / "checkpoints").steps() == [best, 5]
    assert choose_step(folder, "best", [best, 5], ema=False) == History(folder).best.step == best


def test_a_mean_over_only_some_clips_is_no_score():
    entries = [{"scores": {"psnr": 30.0}}, {"error": "Out of memory."}]
    assert np.isnan(held_out_rollouts.mean_scores(entries, [], 1)["psnr"])


@pytest.mark.parametrize(
    ("keys", "metrics", "message"),
    [
        ({"data.holdout": 0}, None, "needs held-out clips"),
        ({"validation.rollouts": 0}, {"a": end_error}, "makes none"),
        ({"validation": {"rollouts": 0, "best": "psnr"}}, None, "scores rollouts"),
        ({"validation.best": "ssim"}, None, "scores are: loss, psnr"),
        ({"validation.best": "a"}, {"a": end_error}, "higher_is_better"),
        ({"validation": {"best": "psnr", "higher_is_better": False}}, None, "A higher psnr is better"),
        ({}, {"psnr": end_error}, "cannot be named"),
        ({}, {"a": lambda clip: 0}, r"must take \(generated, real\)"),
        (NAMED, {"end": end_error}, "Remove one"),
    ],
)
def test_refusals_come_before_weights_load(new_recipe, monkeypatch, keys, metrics, message):
    monkeypatch.setattr(start, "fill_cache", None)
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(ROLLED, keys), metrics=metrics)


def test_a_model_that_takes_no_first_frame_is_refused(new_recipe, monkeypatch):
    monkeypatch.setattr(start, "fill_cache", None)
    monkeypatch.setattr(Family, "takes_frames_anywhere", False)
    with pytest.raises(UserError, match="first frame, which this wan model cannot be given"):
        Trainer(new_recipe(ROLLED))


@pytest.mark.full
def test_rollouts_leave_the_training_as_it_is(new_recipe):
    assert_same_run([observe(new_recipe(ROLLED), 1)], observe(new_recipe(ROLLED, {"validation.rollouts": 0}), 1), 0)


def fit_each(cases):
    for environment, recipe in cases:
        with config(environment):
            fit(recipe)


@pytest.mark.full
@pytest.mark.parametrize("name", ["wan21-i2v", "wan21-flf2v", "ltx-i2v"])
def test_image_to_video_is_scored_without_the_frames_that_it_was_given(name, tiny_model, tmp_path):
    variant = Variant(name, tiny_model(name))
    recipe = variant.training_recipe(tmp_path, {"validation": {"steps": 2, "rollouts": 1}})
    held = variant.write_data(tmp_path / "held")
    write_clip(tmp_path / "train/a.mp4", 4 * variant.size[0], *variant.size[1:], caption="a ball")
    recipe = recipe.with_overrides({"data.sources": [tmp_path / "train", {"path": held, "role": "holdout"}]})
    with exact_frames(held_out_rollouts) as written, variant.contract.sampling():
        Trainer(recipe).fit(until=0)
    (entry,) = validations(recipe.output_dir)[0]["rollouts"]
    made = slice(1, -1 if name == "wan21-flf2v" else None)
    assert entry["scores"]["psnr"] == psnr(
        *(written[recipe.output_dir / entry[key]][made] for key in ("file", "truth"))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "layouts", [[(FSDP2, {})], pytest.param([(DDP, {}), (FSDP2, {"parallel.context": 2})], marks=pytest.mark.full)]
)
def test_every_layout_scores_as_one_process_does(new_recipe, layouts):
    keys = ROLLED | NAMED | {"validation.prompts": ["a fox"], "parallel.timeout_seconds": 120}
    fit(alone := new_recipe(keys))
    cases = [(environment, new_recipe(keys, layout)) for environment, layout in layouts]
    run_ranks(fit_each, 2, cases)
    for _, recipe in cases:
        for ours, theirs in zip(validations(recipe.output_dir), validations(alone.output_dir), strict=True):
            assert ours["samples"] == theirs["samples"] and len(ours["rollouts"]) == 3
            for one, other in zip(ours["rollouts"], theirs["rollouts"], strict=True):
                assert one == other | {"scores": pytest.approx(other["scores"], rel=1e-4)}


@pytest.mark.gpu
def test_rollouts_on_gpus(new_recipe):
    recipe = new_recipe(ROLLED, NAMED, {"train.precision": "bf16"})
    run_ranks(fit, min(2, torch.cuda.device_count()), recipe, env=FSDP2, gpu=True)
    assert all(line["scores"]["psnr"] > 0 and line["scores"]["end"] > 0 for line in validations(recipe.output_dir))
