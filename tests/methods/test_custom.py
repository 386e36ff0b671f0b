"""The user's own loss and noise levels, through the Trainer."""

import logging
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import yaml

from finetune import Trainer, UserError
from finetune.engine import start
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import FULL, assert_same_run, metrics, observe

GUIDE = (Path(__file__).parents[2] / "docs/research.md").read_text(encoding="utf-8")
CODE, KEYS = (re.search(rf"```{kind}\n(.*?)```", GUIDE, re.DOTALL)[1] for kind in ("python", "yaml"))
UNEVEN = {"train.batches_per_step": 5}  # so that two ranks run a filler
LAYOUTS = {"fsdp2": {}, "pipeline": {"parallel.pipeline": 2}}
EXPERTS = "wan22-a14b-t2v"


def doubled(prediction, batch):
    errors = (prediction - batch.target).square()
    return 2 * errors, {"plain": errors, "level": batch.levels.mean(1), "seven": 7}


def one_level(frames, generator):
    return torch.rand((), generator=generator)


def frame_levels(frames, generator):
    return torch.rand(frames, generator=generator)


def seen_batches(recipe, steps=1, **options):
    """Each step's report, and the batches that its loss was given."""
    batches = []

    def spy(prediction, batch):
        batches.append(batch)
        return doubled(prediction, batch)

    trainer = Trainer(recipe, loss=spy, **options)
    return [trainer.step() for _ in range(steps)], batches


def assert_doubled(found, plain):
    """The gradient is clipped to one length either way, so the two runs stay in step."""
    for ours, theirs in zip(found.reports, plain.reports, strict=True):
        assert ours.loss == pytest.approx(2 * theirs.loss, rel=1e-4)
        assert ours.grad_norm == pytest.approx(2 * theirs.grad_norm, rel=1e-4)
        assert ours.values == pytest.approx(
            {"plain": theirs.loss, "level": sum(theirs.levels) / len(theirs.levels), "seven": 7}, rel=1e-4
        )


@pytest.fixture(scope="module")
def plain(new_recipe):
    return observe(new_recipe(UNEVEN), 2)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(start, "prepare_model", lambda *_, **__: pytest.fail("weights were loaded before the refusal"))


@pytest.fixture
def guide(new_recipe, tmp_path, monkeypatch):
    """`guide(overrides)` saves a recipe as my.yaml, beside the guide's code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_maths.py").write_text(CODE, encoding="utf-8")

    def save(overrides=()):
        recipe = new_recipe({"train.steps": 2}, dict(overrides))
        Path("my.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
        return recipe

    yield save
    sys.modules.pop("my_maths", None)


def test_twice_the_loss_gives_twice_the_loss_and_norm(new_recipe, plain):
    assert_doubled(observe(new_recipe(UNEVEN), 2, loss=doubled), plain)


def on_two_ranks(recipes, mixed):
    runs = {name: observe(recipe, 2, loss=doubled) for name, recipe in recipes.items()}
    runpy.run_path("my_maths.py", run_name="__main__")
    return runs, observe(mixed, 2, loss=doubled, noise_levels=frame_levels)


@pytest.mark.slow
def test_two_ranks_train_the_same_custom_run(new_recipe, plain, guide):
    alone = guide()
    runpy.run_path("my_maths.py", run_name="__main__")
    shared = guide()
    recipes = {name: new_recipe(UNEVEN, keys) for name, keys in LAYOUTS.items()}
    ranks = run_ranks(on_two_ranks, 2, recipes, new_recipe(FULL, LAYOUTS["pipeline"]), env=FSDP2)
    for runs, _ in ranks:
        for name in LAYOUTS:
            assert_doubled(runs[name], plain)
    expected = observe(new_recipe(FULL), 2, loss=doubled, noise_levels=frame_levels)
    assert_same_run([mixed for _, mixed in ranks], expected)
    for ours, theirs in zip(metrics(shared.output_dir), metrics(alone.output_dir), strict=True):
        for name in ("loss", "grad_norm", "levels", "values"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4)


@pytest.mark.slow
def test_the_guides_functions_train_alike_from_main_and_from_a_recipe(guide):
    scripted = guide()
    runpy.run_path("my_maths.py", run_name="__main__")
    lines = metrics(scripted.output_dir)
    assert len(lines) == 2
    assert all(line["values"]["largest_error"] > line["loss"] for line in lines)
    assert "largest_error" in (scripted.output_dir / "report.html").read_text(encoding="utf-8")

    report = Trainer(guide(yaml.safe_load(KEYS))).step()
    assert (report.loss, report.levels, report.values) == (lines[0]["loss"], lines[0]["levels"], lines[0]["values"])


def test_a_recipe_can_name_a_function_of_a_notebook(new_recipe, plain, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "from_a_cell", doubled, raising=False)
    assert_doubled(observe(new_recipe(UNEVEN, {"objective.loss": "__main__:from_a_cell"}), 2), plain)


def test_a_resume_notices_another_function(new_recipe, caplog):
    recipe = new_recipe()
    Trainer(recipe, loss=doubled).step()
    Trainer(recipe)
    assert "the custom functions were {'loss': 'doubled'} and are None" in caplog.text


def test_a_wrong_result_of_the_loss_is_explained_and_costs_no_step(new_recipe, plain):
    wrong = {
        r"returned shape \[\]. It must return one loss per element, \[\d, \d+, \d, \d, \d\]": lambda e: e.mean(),
        r"returned shape \[\d, 1, \d, \d, \d\]": lambda e: e.mean(1, keepdim=True),
        "returned a float": lambda e: 1.0,
        "returned a NoneType": lambda e: None,
        "does not depend on the prediction": lambda e: e.detach(),
        "returned a Tensor as its second result": lambda e: (e, e),
        "named a str as 'mood'": lambda e: (e, {"mood": "good"}),
    }
    current = []
    trainer = Trainer(new_recipe(UNEVEN), loss=lambda prediction, batch: current[-1]((prediction - batch.target) ** 2))
    for message, spoil in wrong.items():
        current.append(spoil)
        with pytest.raises(UserError, match=message):
            trainer.step()
    current.append(lambda errors: errors)
    assert trainer.step().samples == plain.reports[0].samples


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"objective.loss": f"{__name__}:doubled"}, {"loss": doubled}, "Both `objective.loss` and"),
        ({"objective.loss": "doubled"}, {}, "Write it as package.module:name"),
        ({"objective.loss": "nowhere.at_all:loss"}, {}, "No module named 'nowhere'"),
        ({"objective.noise_levels": "math:levels"}, {}, "math has no `levels`"),
        ({"objective.loss": "math:pi"}, {}, r"must be a function of \(prediction, batch\)"),
        ({}, {"loss": lambda prediction, target, mask: 0}, r"must take \(prediction, batch\)"),
        ({}, {"noise_levels": lambda frames: 0.5}, r"must take \(latent_frames, generator\)"),
        ({}, {"noise_levels": lambda frames, _: torch.zeros(frames + 1)}, r"shape \[4\] for 3 latent frames"),
        ({}, {"noise_levels": lambda frames, _: torch.zeros(1, frames)}, r"shape \[1, 3\]"),
        ({}, {"noise_levels": lambda *_: 500}, "returned 500.0. Levels run from 0 to 1"),
        ({}, {"noise_levels": lambda *_: torch.nan}, "returned nan"),
        ({}, {"noise_levels": lambda *_: None}, "returned None"),
    ],
)
def test_a_wrong_function_is_refused_before_weights_load(new_recipe, no_weights, keys, options, message):
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(keys), **options)


def test_one_level_is_final_and_noises_every_frame(new_recipe):
    recipe = new_recipe({"objective.shift": 9, "train.batches_per_step": 7})
    (report,), batches = seen_batches(recipe, noise_levels=lambda *_: 0.25)
    assert set(report.levels) == {0.25}
    for batch in batches:
        assert not batch.per_frame
        torch.testing.assert_close(batch.noisy, 0.75 * batch.clean + 0.25 * batch.noise)


def test_a_level_per_frame_reaches_the_denoiser(new_recipe):
    recipe, timesteps = new_recipe({"train.batches_per_step": 7}), []
    trainer = Trainer(recipe, noise_levels=lambda frames, _: torch.tensor([0.25, 0.5, 0.75])[:frames])
    trainer.model.register_forward_pre_hook(lambda _, __, given: timesteps.append(given["timestep"]), with_kwargs=True)
    trainer.step()
    seen = {tuple(row.unique_consecutive().tolist()) for rows in timesteps for row in rows}
    assert seen == {(250,), (250, 500), (250, 500, 750)}


def test_each_sample_has_a_generator_of_its_own_that_a_resume_repeats(new_recipe, caplog):
    straight = observe(new_recipe(), 2, noise_levels=one_level).reports
    levels = [level for report in straight for level in report.levels]
    assert len(set(levels)) == len(levels)
    recipe = new_recipe()
    first = Trainer(recipe, noise_levels=one_level).step()
    resumed = Trainer(recipe, noise_levels=one_level).step()
    assert [*first.levels, *resumed.levels] == levels
    assert not [record for record in caplog.records if "unlike levels" in record.message]


def test_levels_that_ignore_the_generator_get_a_warning(new_recipe, caplog):
    with caplog.at_level(logging.WARNING):
        Trainer(new_recipe(), noise_levels=lambda *_: torch.rand(()))
    assert "gives unlike levels for the same generator" in caplog.text


def test_levels_may_not_turn_per_frame_after_the_start(new_recipe):
    trainer = Trainer(
        new_recipe({"train.batches_per_step": 7}),
        noise_levels=lambda frames, _: torch.tensor([0.2, 0.4]) if frames == 2 else 0.5,
    )
    with pytest.raises(UserError, match="now one level and now one per frame"):
        trainer.step()


def test_each_expert_gets_the_levels_that_it_serves(new_recipe):
    recipe = new_recipe(variant=EXPERTS)
    boundary = yaml.safe_load(Path(recipe.model.path, "model_index.json").read_bytes())["boundary_ratio"]
    choices = torch.tensor([0.1, boundary, 1.0])
    reports, _ = seen_batches(recipe, 4, noise_levels=lambda _, source: choices[torch.randint(3, (), generator=source)])
    levels = {name: set() for name in ("transformer", "transformer_2")}
    for report in reports:
        levels[report.denoiser] |= {round(level, 4) for level in report.levels}
    assert levels == {"transformer": {boundary, 1.0}, "transformer_2": {0.1}}


@pytest.mark.parametrize(
    ("levels", "message"),
    [(frame_levels, "cannot take a level per frame"), (lambda *_: 0.1, "`transformer` serves levels from .* to 1")],
)
def test_levels_that_two_experts_cannot_take_are_refused(new_recipe, no_weights, levels, message):
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(variant=EXPERTS), noise_levels=levels)
