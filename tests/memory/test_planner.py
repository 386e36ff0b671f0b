"""Filling a budget block by block, and training by the plan that results."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from finetune.data import Bucket
from finetune.memory.planner import Budget, Planner
from finetune.memory.policy import CheckpointingPolicy
from finetune.models.memory_plan import MemoryPlan
from finetune.parallel.layout import Layout
from tests.parallel.test_memory import widened
from tests.support.low_memory import planned
from tests.support.runs import assert_same_run, observe

BLOCKS = 12
CLIP = Bucket(33, 256, 256)
MOVING = {"memory.stream_blocks": True, "memory.offload_activations": "auto"}


@pytest.fixture
def deep(new_recipe, tiny_model, tmp_path):
    """An estimator for twelve blocks, and a function that plans with it."""
    widened(tiny_model(), tmp_path / "deep", num_layers=BLOCKS, ffn_dim=256)

    def deep(keys, layout=None):
        recipe, layout = new_recipe(keys, {"model.path": tmp_path / "deep"}), layout or Layout()
        estimator = planned(recipe, CLIP, layout=layout)[0]

        def plan(*budget, mode=None):
            return Planner(recipe, layout, estimator, Budget(*budget), mode, gpu=True).plans()[CLIP]

        return lambda plan: estimator.footprint(CLIP, plan), plan

    return deep


def budgets(need, count=300):
    return np.geomspace(need("full").device, 1.1 * need(MemoryPlan("none", 0, BLOCKS, BLOCKS)).device, count)


def test_every_budget_is_filled_to_within_one_block(deep):
    need, plan = deep({})
    plans = {budget: plan(budget) for budget in budgets(need)}
    for budget, chosen in plans.items():
        assert need(chosen).device <= budget
        if chosen.mode != "none":
            assert need(replace(chosen, faster=chosen.faster + 1)).device > budget
    assert all(slow.speed() <= fast.speed() for slow, fast in pairwise(plans.values()))
    assert {one.mode for one in plans.values() if one.faster} == {"full", "attention"}
    assert (plan(1), plan(1e12)) == (MemoryPlan("full"), MemoryPlan("none"))


def test_attention_comes_first_then_staying_on_the_device_and_then_the_rest(deep):
    need, plan = deep(MOVING)
    plans = {budget: plan(budget) for budget in budgets(need)}
    for budget, chosen in plans.items():
        assert need(chosen).device <= budget
        if budget >= need("attention").device:
            assert chosen.mode != "full"
        if chosen.fastest == "none":
            assert chosen.resident_activations == BLOCKS
    assert len({one.resident_activations for one in plans.values()}) > BLOCKS / 2
    assert plan(1e12) == MemoryPlan("none", 0, BLOCKS, BLOCKS)
    assert plan(1e12, mode="full") == MemoryPlan("full", 0, BLOCKS, BLOCKS)

    # A host that cannot take every block's attention takes that of some.
    device, host = need("attention").device, (need("full").host + need("attention").host) / 2
    chosen = plan(device, host)
    assert chosen.mode == "full" and chosen.faster and need(chosen).host <= host


@pytest.mark.full
def test_what_the_recipe_says_is_not_planned(deep):
    _, plan = deep(MOVING | {"memory.offload_activations": True, "memory.resident_blocks": 0})
    assert plan(1e12) == MemoryPlan("attention")


@pytest.mark.full
def test_the_stages_of_a_pipeline_have_one_mode(deep):
    need, plan = deep({"parallel.pipeline": 2}, Layout(fsdp=True, pipeline=2))
    assert {plan(budget) for budget in budgets(need)} == {MemoryPlan(mode) for mode in ("full", "attention", "none")}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_plan_gives_the_same_gradients_and_recomputes_the_blocks_it_says(new_recipe, device):
    keys = {"lora.dropout": 0.2, "train.batches_per_step": 1, "train.activation_checkpointing": "none"}
    expected = observe(new_recipe(keys), 1)
    for plan, runs in (
        (MemoryPlan("attention", faster=2, resident_activations=2, resident_weights=1), [2, 2, 1, 1]),
        (MemoryPlan("full", faster=2, resident_activations=1), [2, 2, 2, 2]),
    ):

        def follow(trainer, facts, plan=plan):
            run, calls = trainer._live.run, facts.setdefault("calls", [])
            run.executor.checkpointing = CheckpointingPolicy(plan)
            for index, block in enumerate(run.unwrapped()["transformer"].blocks):
                block.ffn.register_forward_pre_hook(lambda *_, index=index: calls.append(index))

        found = observe(new_recipe(keys, MOVING, {"memory.offload_activations": True}), 1, follow)
        assert_same_run([found], expected, 1e-6)
        assert [found.facts["calls"].count(index) for index in range(4)] == runs
