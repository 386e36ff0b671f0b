"""`objective.guidance`, against its equation."""

import pytest
import torch

from finetune import Method, Trainer, UserError
from finetune.engine.resolve import resolve
from finetune.methods.registry import configure_method
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import (
    assert_same_run,
    assert_same_tensors,
    observe,
    randomize_adapters,
    record_gradients,
    state_of,
)

pytestmark = pytest.mark.shallow

G = 3.5
GUIDED = {"objective.guidance": G, "train.max_grad_norm": None, "optimizer.lr": 0}


def first_items(trainer):
    prefetcher = trainer._live.run.prefetcher
    return [item for (item,) in prefetcher.work(prefetcher.plan(1, 0, 0))]


def by_the_equation(trainer):
    """The first update's losses and gradients, from the stock model's forward pass and a text encoder of our own."""
    family, model, losses = trainer._live.run.family, trainer.model, {}
    empty = family.restore_text(family.text_encoder(torch.device("cpu"))(""))["prompt_embeds"]
    for item in first_items(trainer):
        batch = item.batch
        text, timestep = batch.conditions["prompt_embeds"], 1000 * batch.levels[:, 0]
        p = model(batch.noisy, timestep, text).sample
        u = model(batch.noisy, timestep, empty.expand_as(text)).sample.detach()
        target = u + G * (batch.noise - batch.clean - u)
        losses.update(zip(item.rng.positions, (p - target).square().flatten(1).mean(1) / G**2, strict=True))
    parameters = state_of(trainer).parameters
    gradients = torch.autograd.grad(sum(losses.values()) / len(losses), list(parameters.values()))
    return [losses[at].item() for at in sorted(losses)], dict(zip(parameters, gradients, strict=True))


def test_the_target_equals_its_equation(new_recipe):
    trainer = Trainer(new_recipe(GUIDED, {"train.tuning": False}))
    randomize_adapters(trainer)
    losses, expected = by_the_equation(trainer)
    gradients = record_gradients(trainer)
    assert trainer.step().losses == pytest.approx(losses, rel=1e-5)
    assert_same_tensors(gradients[0], expected)


class Own(Method):
    def loss(self, item, models, rng):
        return super().loss(item, models, rng)


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [(Own(), {}, "Own has a loss of its own"), (Method(), {"parallel.pipeline": 2}, "two")],
)
def test_what_would_ignore_it_is_refused(method, keys, message, new_recipe):
    recipe, family = resolve(new_recipe(GUIDED, keys))
    with pytest.raises(UserError, match=f"`objective.guidance` is 3.5.*{message}"):
        configure_method(method, recipe, family)
    configure_method(method, recipe.with_overrides({"objective.guidance": 1}), family)


@pytest.mark.slow
@pytest.mark.full
def test_two_sharded_ranks_equal_one_process_though_one_runs_a_filler(new_recipe):
    keys = {"objective.guidance": G}
    assert_same_run(run_ranks(observe, 2, new_recipe(keys), 3, env=FSDP2), observe(new_recipe(keys), 3))
