import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from hypothesis import given
from hypothesis import strategies as st

from finetune.config.objective import ObjectiveSettings
from finetune.core.objective import Process
from finetune.core.seeding import generator
from finetune.objectives import build_objective

COUNT = 20_000


def draw(count=COUNT, bounds=(0.0, 1.0), tokens=1, process=None, seed=0, **settings):
    objective = build_objective(ObjectiveSettings(**settings), process or Process())
    return objective.draw_levels(count, generator(seed), tokens=tokens, bounds=bounds)


@pytest.mark.parametrize("bounds", [(0.0, 1.0), (0.875, 1.0), (0.0, 0.875)])
@pytest.mark.parametrize("timesteps", ["uniform", "logit_normal"])
def test_draws_are_distributed_like_shifting_and_then_rejecting(timesteps, bounds):
    source = generator("plain")
    plain = torch.rand(20 * COUNT, generator=source)
    if timesteps == "logit_normal":
        plain = torch.sigmoid(0.4 + 1.3 * torch.randn(20 * COUNT, generator=source))
    plain = 5 * plain / (1 + 4 * plain)
    plain = plain[(plain >= bounds[0]) & (plain <= bounds[1])].sort().values
    ours = draw(bounds=bounds, timesteps=timesteps, shift=5, logit_mean=0.4, logit_std=1.3).sort().values
    distance = torch.searchsorted(plain, ours) / len(plain) - torch.arange(COUNT) / COUNT
    assert distance.abs().max() < 0.015


@given(
    timesteps=st.sampled_from(["uniform", "logit_normal"]),
    shift=st.floats(0.01, 1000),
    mean=st.floats(-20, 20),
    std=st.floats(0.001, 50),
    boundary=st.floats(0.01, 0.99),
)
def test_no_setting_lets_a_level_cross_the_boundary(timesteps, shift, mean, std, boundary):
    settings = {"timesteps": timesteps, "shift": shift, "logit_mean": mean, "logit_std": std}
    low, high = draw(64, (0.0, boundary), **settings), draw(64, (boundary, 1.0), **settings)
    assert low.dtype == high.dtype == torch.float32
    assert 0 <= low.min().item() <= low.max().item() < boundary <= high.min().item() <= high.max().item() <= 1


def test_the_shift_is_the_stock_schedulers():
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(sigmas=draw(8, timesteps="uniform").tolist())
    torch.testing.assert_close(draw(8, timesteps="uniform", shift=3), scheduler.sigmas[:-1])


def test_the_models_shift_follows_the_token_count_unless_the_recipe_sets_one():
    process = Process(shift=lambda tokens: tokens / 100)
    assert torch.equal(draw(8, tokens=700, process=process), draw(8, shift=7))
    assert torch.equal(draw(8, tokens=700, process=process, shift=2), draw(8, shift=2))


def test_a_limit_holds_the_models_shift_and_not_the_recipes():
    process = Process(shift=lambda tokens: tokens / 100)
    assert torch.equal(draw(8, tokens=700, process=process, max_shift=4), draw(8, shift=4))
    assert torch.equal(draw(8, tokens=300, process=process, max_shift=4), draw(8, shift=3))
    assert torch.equal(draw(8, process=process, shift=9, max_shift=4), draw(8, shift=9))


def test_draws_depend_on_the_generator_alone():
    state = torch.get_rng_state()
    assert torch.equal(draw(8), draw(8))
    assert not torch.equal(draw(8), draw(8, seed=1))
    assert torch.equal(state, torch.get_rng_state())
