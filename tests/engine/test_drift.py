"""Drift from the base model, against its equation."""

import pytest
import torch
from diffusers import WanTransformer3DModel

from finetune import Trainer
from finetune.artifacts.run_folder import RunFolder
from finetune.engine import drift
from finetune.engine.plan import build_update
from tests.support.helpers import write_helper
from tests.support.ranks import DDP, FSDP2, config, run_ranks
from tests.support.runs import FULL, LORA, observe

pytestmark = pytest.mark.shallow

EACH_STEP = {"validation.drift": 2, "validation.every": 1, "train.batches_per_step": 1, "optimizer.lr": 1e-2}
KINDS = [pytest.param(LORA, id="lora"), pytest.param(FULL | {"model.trainable": ["ffn"]}, id="full")]


def drifts(recipe):
    return [line.get("drift") for line in RunFolder(recipe.output_dir).validation]


@torch.no_grad()
def by_the_equation(trainer):
    """From the live model as a stock pipeline would call it, and a base model that diffusers loads."""
    run, found = trainer._live.run, []
    base = WanTransformer3DModel.from_pretrained(run.recipe.model.path, subfolder="transformer")
    clips = drift.drift_clips(run.recipe, run.cache.survey)
    update = build_update(0, clips, run.family.denoisers[0], "student", run.family)
    for level in (0.1, 0.5, 0.9):
        for (item,) in run.prefetcher.work(update, level=level):
            inputs = item.batch.noisy, torch.tensor([1000 * level]), item.batch.conditions["prompt_embeds"]
            inputs = [tensor.to(run.runtime.device) for tensor in inputs]
            found.append([model(*inputs).sample.flatten() for model in (trainer.model, base.to(run.runtime.device))])
    assert len(found) == 6
    now, before = map(torch.cat, zip(*found, strict=True))
    return ((now - before).norm() / before.norm()).item()


@pytest.mark.parametrize("kind", KINDS)
def test_drift_equals_its_equation_without_helpers_and_after_a_resume(new_recipe, kind, tmp_path):
    helper, _ = write_helper(new_recipe(), tmp_path)
    recipe = new_recipe(EACH_STEP, kind, {"model.helpers": {"training": helper, "samples": helper}})
    for _ in range(2):
        with Trainer(recipe) as trainer:
            trainer.step()
            expected = by_the_equation(trainer)
        assert expected > 0.01 and drifts(recipe)[-1] == {"video": pytest.approx(expected, rel=1e-4)}
    assert drifts(recipe)[0] == {"video": 0.0}
    assert "Drift from the base model" in (recipe.output_dir / "report.html").read_text(encoding="utf-8")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_on_a_gpu_some_values_stand_for_all(new_recipe, kind, monkeypatch):
    monkeypatch.setattr(drift, "_VALUES", 400)
    trainer = Trainer(new_recipe(EACH_STEP, kind))
    trainer.step()
    assert drifts(trainer.recipe)[-1] == {"video": pytest.approx(by_the_equation(trainer), rel=0.1)}


@pytest.mark.parametrize("kind", [LORA | {"lora.dropout": 0.3}, pytest.param(FULL, marks=pytest.mark.full)])
def test_measuring_changes_no_bit_of_training(new_recipe, kind):
    measured, plain = (
        observe(new_recipe(EACH_STEP, kind, {"validation.drift": clips, "train.ema": 0.9}), 2) for clips in (1, 0)
    )
    torch.testing.assert_close(measured.weights, plain.weights, rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.parametrize(
    ("first", "then", "reason"),
    [({"validation.drift": 0}, {}, "is missing"), ({}, {"validation.drift": 1}, "have changed")],
)
def test_a_full_finetune_that_missed_its_base_model_says_so(new_recipe, first, then, reason, caplog):
    recipe = new_recipe(EACH_STEP, FULL)
    for keys in (first, then):
        with Trainer(recipe.with_overrides(keys)) as trainer:
            trainer.step()
    assert drifts(recipe)[-1] is None
    assert caplog.text.count("No drift is measured") == 1 and reason in caplog.text


def measured(cases):
    for environment, recipe in cases:
        with config(environment):
            observe(recipe, 1)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("kind", [LORA | {"lora.blocks": "0"}, FULL], ids=["lora", "full"])
def test_two_ranks_measure_what_one_process_does(new_recipe, kind):
    keys = EACH_STEP | kind | {"validation.drift": None, "data.holdout": 3}
    layouts = [(DDP, {}), *((FSDP2, {f"parallel.{name}": 2}) for name in ("context", "pipeline"))]
    layouts += [(FSDP2, {"parallel.context": 1})]
    cases = [(environment, new_recipe(keys, own)) for environment, own in layouts]
    run_ranks(measured, 2, cases)
    observe(alone := new_recipe(keys), 1)
    assert drifts(alone)[-1]["video"] > 0.01
    for _, recipe in cases:
        assert drifts(recipe) == [pytest.approx(one, rel=1e-4) for one in drifts(alone)]
