"""`objective.guidance`, against its equation."""

from dataclasses import replace

import pytest
import torch

from finetune import Method, Trainer, UserError
from finetune.artifacts.run_folder import RunFolder
from finetune.engine.resolve import resolve
from finetune.methods.registry import configure_method
from tests.support.helpers import write_helper
from tests.support.media import write_clip
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import (
    assert_same_reports,
    assert_same_run,
    assert_same_tensors,
    observe,
    randomize_adapters,
    record_gradients,
    state_of,
)
from tests.support.sounds import write_sounding_clip

pytestmark = pytest.mark.shallow

G, CPU = 3.5, torch.device("cpu")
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


@pytest.fixture(scope="module")
def with_sound(new_recipe, tmp_path_factory):
    """A recipe whose every update has a clip with sound and a silent one."""
    folder = tmp_path_factory.mktemp("sounding")
    write_sounding_clip(folder / "tone.mp4", 25, caption="a tone")
    write_clip(folder / "silent.mp4", 25, fps=24, seed=1, caption="silent waves")

    def recipe(variant, *keys):
        bucket = {"frames": 22 if variant == "h3" else 9, "height": 32, "width": 64}
        data = {"data.sources": [folder], "data.buckets": [bucket], "data.caption_dropout": 0}
        return new_recipe(data, {"train.batches_per_step": 2}, *keys, variant=variant)

    return recipe


@pytest.mark.parametrize("variant", ["h3", pytest.param("ltx25", marks=pytest.mark.full)])
def test_the_sound_has_the_same_target_and_silence_has_none(with_sound, variant):
    trainer = Trainer(with_sound(variant, GUIDED))
    randomize_adapters(trainer)
    family, expected = trainer._live.run.family, {}
    empty = {name: one[None] for name, one in family.restore_text(family.text_encoder(CPU)("")).items()}
    for item in first_items(trainer):
        batch = item.batch
        null = replace(batch, conditions=batch.conditions | empty)
        p, u = (family.unpack(trainer.model(**family.pack(one, torch.float32)), one) for one in (batch, null))
        scored = {"video": batch} | ({} if batch.silent[0] else {"audio": batch.streams["audio"]})
        errors = [p[name] - (u[name] + G * (one.noise - one.clean - u[name])) for name, one in scored.items()]
        expected[item.rng.positions] = [error.square().mean().item() / G**2 for error in errors]
    assert sorted(map(len, expected.values())) == [1, 2]
    assert trainer.step().losses == pytest.approx([sum(expected[at]) for at in sorted(expected)], rel=1e-5)


def test_it_is_on_for_h3_unless_a_helper_de_distils_it(with_sound, tmp_path):
    assert resolve(with_sound("h3"))[0].objective.guidance == 3.5
    helped = with_sound("h3", {"model.helpers.training": write_helper(with_sound("h3"), tmp_path)[0]})
    assert not resolve(helped)[0].objective.guided
    assert resolve(helped.with_overrides({"objective.guidance": 2}))[0].objective.guidance == 2


@pytest.mark.gpu
def test_on_a_gpu_it_trains_as_on_a_cpu(with_sound):
    (expected,) = run_ranks(observe, 1, with_sound("h3"), 2)
    assert_same_reports(observe(with_sound("h3"), 2).reports, expected.reports, 1e-3)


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


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("context", [1, 2])
def test_two_sharded_ranks_equal_one_process_with_sound_on_one(with_sound, context):
    ours, theirs = (with_sound("h3", {"validation.drift": 2, "parallel.context": size}) for size in (context, 1))
    assert_same_run(run_ranks(observe, 2, ours, 2, env=FSDP2), observe(theirs, 2))
    found, expected = (next(iter(RunFolder(one.output_dir).validation))["drift"] for one in (ours, theirs))
    assert list(found) == ["video", "audio"] and found == pytest.approx(expected, rel=1e-3)
