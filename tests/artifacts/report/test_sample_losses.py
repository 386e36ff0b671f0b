"""The files with the highest loss for their noise level, and the loss by level."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.artifacts.report import sample_losses
from finetune.artifacts.report.journal import MetricsLine
from finetune.artifacts.report.sample_losses import FileScores, LossByLevel, draws


def usual(level):
    """Steep at both ends, and twenty times as high there as in the middle."""
    return 0.05 + 0.02 / (level + 0.02) + level**8


def line(step, files, levels, factors=1.0, **fields):
    losses = usual(np.array(levels)) * factors
    return MetricsLine(step=step, samples=list(files), levels=list(levels), losses=losses.tolist(), **fields)


def hardest(lines):
    scores = FileScores()
    for one in lines:
        scores.add(draws(one))
    return scores.hardest(15)


@pytest.mark.parametrize("steps", [60, 3000])
def test_a_hard_file_comes_first_though_another_has_a_higher_loss(steps):
    rng, lines = np.random.default_rng(0), []
    for step in range(steps):
        files = ["hard", "unlucky", *map(str, rng.integers(0, 20, 6))]
        levels = [rng.uniform(0.25, 0.75), rng.uniform(0.01, 0.05), *rng.random(6)]
        falling = 0.5 + 0.5 * (1 - step / steps)
        lines.append(line(step, files, levels, falling * rng.lognormal(0, 0.05, 8) * [2, 1, 1, 1, 1, 1, 1, 1]))
    assert np.mean([one.losses[1] for one in lines]) > 2 * np.mean([one.losses[0] for one in lines])
    first, *others = hardest(lines)
    assert (first.path, first.draws) == ("hard", steps)
    assert first.ratio > 1.6 and all(file.ratio < 1.15 for file in others)


def test_each_expert_has_a_usual_loss_of_its_own():
    rng = np.random.default_rng(0)
    lines = [line(step, "ab", rng.random(2), 1, denoiser="one") for step in range(100)]
    lines += [line(step, "cd", rng.random(2), 9, denoiser="other") for step in range(100)]
    assert all(file.ratio < 1.05 for file in hardest(lines))


def test_a_source_s_weight_and_its_role_make_no_file_hard():
    rng, marks = np.random.default_rng(0), {"weights": [3, 1, 1, 1], "preserved": [False, False, False, True]}
    lines = [line(step, "abcd", rng.random(4), np.array([3, 1, 1, 50]), **marks) for step in range(100)]
    assert all(file.ratio < 1.05 for file in hardest(lines))


def test_among_more_files_than_are_remembered_the_hard_one_stays(monkeypatch):
    monkeypatch.setattr(sample_losses, "BLOCK", 100)
    monkeypatch.setattr(sample_losses, "MAX_FILES", 200)
    rng, scores = np.random.default_rng(0), FileScores()
    for step in range(2000):
        scores.add(draws(line(step, [str(step)], rng.random(1), 3 if step == 17 else 1)))
    assert scores.hardest(1)[0].path == "17" and len(scores._settled.counts) <= 200


number = st.none() | st.floats(width=32)


@given(st.lists(st.tuples(st.sampled_from("abc"), number, number), max_size=40))
def test_any_numbers_give_finite_results(samples):
    scores, by_level = FileScores(), LossByLevel()
    for step, (file, level, loss) in enumerate(samples):
        drawn = draws(MetricsLine(step=step, samples=[file], levels=[level], losses=[loss]))
        scores.add(drawn)
        by_level.add(step, drawn)
    assert all(1 < file.ratio < np.inf for file in scores.hardest(3))
    assert all(np.isfinite(span.losses).all() for span in by_level.early_and_late())


@pytest.mark.parametrize("steps", [20, 511, 513, 5000])
def test_early_and_late_are_the_means_of_the_steps_that_they_name(steps):
    by_level = LossByLevel()
    for step in range(1, steps + 1):
        by_level.add(step, draws(MetricsLine(step=step, levels=[0.25, 1.0], losses=[step, 2 * step])))
    early, late = by_level.early_and_late()
    assert (early.first, late.last) == (1, steps)
    for span in (early, late):
        assert span.last - span.first + 1 == pytest.approx(steps / 4, rel=0.02)
        assert span.levels.tolist() == [0.25, 1.0]
        assert span.losses.tolist() == [(span.first + span.last) / 2, span.first + span.last]
