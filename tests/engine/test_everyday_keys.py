"""Epochs, chosen blocks, a range of levels, and each source's weight, caption dropout and role."""

import logging
import shutil

import pytest
import torch

from finetune import Recipe, Trainer, UserError
from finetune.engine.resolve import resolve
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import (
    FULL,
    assert_same_run,
    assert_same_tensors,
    metrics,
    observe,
    randomize_adapters,
    record_gradients,
    weights_of,
)

pytestmark = pytest.mark.shallow

UNCLIPPED = {"train.max_grad_norm": None}


@pytest.fixture(scope="module")
def two_sources(mixed_clips, tmp_path_factory):
    """The wide clips, and all the others."""
    wide, rest = tmp_path_factory.mktemp("wide"), tmp_path_factory.mktemp("rest")
    for file in mixed_clips.iterdir():
        shutil.copy(file, wide if file.name.startswith("wide") else rest)
    return lambda **options: {"data.sources": [str(wide), {"path": str(rest), **options}]}


def test_epochs_end_the_run_and_a_resume_may_add_more(new_recipe, caplog):
    recipe = new_recipe({"train.epochs": 1, "optimizer.schedule": "linear"})  # of 7 micro-batches, 3 to a step
    with Trainer(recipe) as trainer:
        trainer.fit()
    assert trainer.completed_steps == 3 and (trainer.recipe.train.epochs, trainer.recipe.train.steps) == (1, 3)
    in_steps = observe(new_recipe({"train.steps": 3, "optimizer.schedule": "linear"}), 3)
    assert [line["lr"] for line in metrics(recipe.output_dir)] == [report.lr for report in in_steps.reports]
    caplog.clear()
    for same in (recipe, Recipe.load(recipe.output_dir / "recipe.yaml")):
        with Trainer(same) as trainer:
            assert trainer.recipe.train.steps == 3
    assert not [record for record in caplog.records if "train." in record.getMessage()]
    with Trainer(recipe.with_overrides({"train.epochs": 1.5})) as trainer:
        assert trainer.recipe.train.steps == 4 and "`train.epochs` was 1.0 and is now 1.5" in caplog.text
    with Trainer(recipe.with_overrides({"train.steps": 9})) as trainer:
        assert (trainer.recipe.train.epochs, trainer.recipe.train.steps) == (None, 9)


def test_steps_beside_epochs_get_a_word(new_recipe, caplog):
    trainer = Trainer(new_recipe({"train": {"epochs": 3, "steps": 99}}))
    assert trainer.recipe.train.steps == 7 and "`train.steps: 99` is not used" in caplog.text


def test_only_the_chosen_blocks_get_adapters(new_recipe, caplog):
    caplog.set_level(logging.INFO, "finetune")
    keys = {"lora.blocks": "3, 0 - 1", "lora.targets": ["attn1.to_q", "proj_out"]}
    chosen = weights_of(Trainer(new_recipe(keys, variant="wan21-t2v")))
    assert "in blocks 0-1,3 of its 4" in caplog.text
    everywhere = weights_of(Trainer(new_recipe(keys, {"lora.blocks": None}, variant="wan21-t2v")))
    assert_same_tensors(chosen, {name: value for name, value in everywhere.items() if "blocks.2." not in name}, 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora.blocks": "1-2"}, "names block 2, but this model has blocks 0 to 1"),
        ({"lora.blocks": "5-3"}, "not a block or a rising range"),
        ({"lora.blocks": "1 2"}, "not a block or a rising range"),
        ({"lora.blocks": [0], "lora.targets": ["proj_out"]}, "no layer inside the blocks"),
        ({"objective.level_range": [0.5, 0.5]}, "is empty"),
        ({"objective.level_range": [0, 875]}, "level_range"),
    ],
)
def test_a_wrong_choice_is_refused(keys, message, new_recipe):
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(keys))


def test_levels_stay_in_their_range_and_no_expert_is_left_without_one(new_recipe):
    keys = {"objective.level_range": [0.8, 0.95], "train.batches_per_step": 7}
    high, low = observe(new_recipe(keys, variant="wan22-a14b-t2v"), 2).reports
    assert 0.875 < min(high.levels) < max(high.levels) < 0.95 and 0.8 < min(low.levels) < max(low.levels) < 0.875
    with pytest.raises(UserError, match=r"nothing to the high_noise expert.*model\.experts"):
        resolve(new_recipe({"objective.level_range": [0, 0.875]}, variant="wan22-a14b-t2v"))
    with pytest.raises(UserError, match=r"remove `objective\.level_range`"):
        Trainer(new_recipe(keys), noise_levels=lambda frames, generator: 0.5)


def test_an_override_reaches_into_a_source_or_a_prompt_that_is_text(tmp_path):
    file = tmp_path / "my.yaml"
    for sources in ("clips", "[clips]"):
        file.write_text(f"{{extends: wan21-t2v-1.3b-lora, data: {{sources: {sources}}}, validation: {{prompts: [a]}}}}")
        recipe = Recipe.load(file, ["data.sources.0.repeats=3", "validation.prompts[0].seed=7"])
        assert [(source.path, source.repeats) for source in recipe.data.sources] == [("clips", 3)]
        assert [(one.prompt, one.seed) for one in recipe.validation.prompts] == [("a", 7)]


def test_weight_multiplies_losses_and_gradients_and_leaves_the_denominator(new_recipe, two_sources):
    whole_epoch = UNCLIPPED | {"train.batches_per_step": 7}
    one, two, four = (observe(new_recipe(whole_epoch, two_sources(weight=weight)), 1) for weight in (1, 2, 4))
    (plain,), (weighted,) = one.reports, four.reports
    factors = [1 if "wide" in path.rpartition("/")[2] else 4 for path in plain.samples]
    assert weighted.losses == pytest.approx([loss * factor for loss, factor in zip(plain.losses, factors, strict=True)])
    assert weighted.loss == pytest.approx(sum(weighted.losses) / 10)
    (g1,), (g2,), (g4,) = one.gradients, two.gradients, four.gradients
    assert_same_tensors(g4, {name: g1[name] + 3 * (g2[name] - g1[name]) for name in g1}, 1e-3)
    assert weighted.grad_norm > 1.5 * plain.grad_norm


def test_a_source_has_its_own_caption_dropout(new_recipe, two_sources):
    trainer = Trainer(new_recipe({"data.caption_dropout": 0}, two_sources(caption_dropout=1)))
    run = trainer._live.run
    empty = run.family.restore_text(run.cache.text(""))["prompt_embeds"]
    for sample in run.cache.survey.samples:
        drawn = run.prefetcher._builder.draw(sample, 1, 0, run.family.denoisers[0])
        assert drawn.conditions["prompt_embeds"].equal(empty) == (not sample.captions[0].startswith("wide"))


def test_a_preserved_sample_is_scored_against_the_base_model(new_recipe, two_sources):
    recipe = new_recipe(UNCLIPPED, two_sources(role="preserve"), {"train.batches_per_step": 7, "optimizer.lr": 0})
    trainer = Trainer(recipe)
    fresh = trainer.step()
    assert [loss == 0 for loss in fresh.losses] == ["wide" not in path.rpartition("/")[2] for path in fresh.samples]

    randomize_adapters(trainer)
    gradients, outputs, run = record_gradients(trainer), [], trainer._live.run
    hook = trainer.model.register_forward_hook(lambda *call: outputs.append(call[2][0].detach()))
    report = trainer.step()
    hook.remove()
    items = [item for group in run.prefetcher.work(run.prefetcher.plan(2, 7, 0)) for item in group]
    for item, base, adapted in zip(items, outputs[::2], outputs[1::2], strict=True):
        for row, position in enumerate(item.rng.positions):
            target = base if item.preserved[row] else item.batch.target
            assert report.losses[position] == pytest.approx((adapted - target)[row].square().mean().item(), rel=1e-4)
    assert min(report.losses) > 0 and all(gradient.any() for gradient in gradients[0].values())


@pytest.mark.parametrize(
    ("keys", "message"), [(FULL, "full finetune"), ({"data.sources.0.role": "preserve"}, "no source teaches")]
)
def test_preserving_needs_a_lora_and_a_lesson(keys, message, new_recipe, two_sources):
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(two_sources(role="preserve"), keys))


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.ci
def test_two_sharded_ranks_equal_one_process_when_only_one_holds_a_preserved_sample(new_recipe, two_sources):
    keys = two_sources(role="preserve", weight=0.5) | {"objective": {"last_frame": 0.5, "leading_frames": 0.5}}
    expected = observe(new_recipe(keys), 4)
    assert_same_run(run_ranks(observe, 2, new_recipe(keys), 4, env=FSDP2), expected)


@pytest.mark.gpu
def test_they_train_on_a_gpu(new_recipe, two_sources):
    keys = {"lora.blocks": 1, "objective": {"last_frame": 0.5, "keyframes": 0.5}, "train.precision": "bf16"}
    reports = observe(new_recipe(keys, two_sources(role="preserve", weight=0.5)), 3).reports
    assert all(torch.tensor(report.losses).isfinite().all() and report.grad_norm > 0 for report in reports)
