"""The statistics of what a sample draws. The seeds are fixed, and each bound is four standard errors."""

from math import sqrt
from types import SimpleNamespace

import pytest
import torch

from finetune import Geometry, Process
from finetune.config.objective import ObjectiveSettings
from finetune.data import CachedSample
from finetune.data.sample import SourceOptions
from finetune.families.base import Denoiser
from finetune.methods.batches import BatchBuilder
from finetune.methods.custom import Functions
from finetune.objectives import build_objective

STEPS, POSITIONS, SHAPE = 250, 8, (2, 2, 4, 4)
CAPTIONS = ("", "one", "two")
MEAN, STD = 3.0, 0.5


@pytest.fixture(scope="module")
def draws():
    posterior = (torch.full(SHAPE, MEAN), torch.full(SHAPE, STD))
    cached = CachedSample(
        mean=posterior[0], std=posterior[1], conditions={}, mask=None, inputs={"control": posterior}, extras={}
    )
    geometry = Geometry(channels=2, time=4, space=8, patch=(1, 2, 2), frame_step=4, fps=16)
    settings = ObjectiveSettings(timesteps="uniform", first_frame=0.3)
    builder = BatchBuilder(
        seed=0,
        settings=settings,
        caption_dropout=0.2,
        inputs={"control": "aligned"},
        family=SimpleNamespace(
            geometry=geometry, streams={}, restore_text=dict, text_pictures=((),), appends_keyframes=False
        ),
        objective=build_objective(settings, Process()),
        cache=SimpleNamespace(read=lambda _: cached, text=lambda text: {"text": torch.tensor(CAPTIONS.index(text))}),
        functions=Functions(),
        per_frame=True,
        counts_text=False,
    )
    sample = SimpleNamespace(captions=CAPTIONS[1:], options=SourceOptions())
    return [builder.draw(sample, step, at, Denoiser()) for step in range(1, STEPS + 1) for at in range(POSITIONS)]


def assert_uncorrelated(variables):
    values = torch.stack([one.flatten().double() for one in variables])
    assert (values.corrcoef() - torch.eye(len(values))).abs().max() < 4 / sqrt(values.shape[1])


def assert_rate(events, rate):
    assert abs(sum(map(bool, events)) / len(events) - rate) < 4 * sqrt(rate * (1 - rate) / len(events))


def test_posteriors_and_noise_are_standard_normal_and_independent(draws):
    posteriors = [(torch.stack([one.clean[name] for one in draws]) - MEAN) / STD for name in ("video", "control")]
    noise = torch.stack([one.noise["video"] for one in draws])
    for values in (*posteriors, noise):
        assert values.mean().abs() < 4 / sqrt(values.numel())
        assert (values.var() - 1).abs() < 4 * sqrt(2 / values.numel())
    # And none is that of the next position, or of the next step.
    shifts = (0, 1, POSITIONS)
    assert_uncorrelated([values.roll(shift, 0) for values in (*posteriors, noise) for shift in shifts])


def test_captions_drop_at_their_rate_whatever_else_is_drawn(draws):
    captions = torch.stack([one.conditions["text"] for one in draws])
    first_frames, levels = torch.stack([one.given[0] for one in draws]), torch.stack([one.levels[1] for one in draws])
    assert_rate(captions == 0, 0.2)
    assert_rate(captions[captions > 0] == 1, 0.5)
    assert_rate(first_frames, 0.3)
    assert_uncorrelated([captions == 0, (captions == 0).roll(1), (captions == 0).roll(POSITIONS), first_frames, levels])
