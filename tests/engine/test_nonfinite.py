"""A NaN or infinity anywhere gives the same decision, and the same next step, on every layout."""

import itertools
import math
from dataclasses import dataclass, replace

import pytest
import torch

from finetune import Trainer, TrainingError
from finetune.artifacts.checkpoint import Checkpoints, damage, trained_weights
from tests.support.ranks import DDP, FSDP2, HSDP, config, run_ranks
from tests.support.runs import (
    FULL,
    LORA,
    assert_same_reports,
    assert_same_run,
    assert_same_tensors,
    metrics,
    observe,
    status,
    weights_of,
)

pytestmark = pytest.mark.shallow

POLICIES = ("drop", "skip", "zero", "raise")
LAYOUTS = {
    "ddp": (2, DDP, LORA),
    "fsdp-lora": (2, FSDP2, LORA),
    "fsdp-full": (2, FSDP2, FULL),
    "pipeline": (2, FSDP2, LORA | {"parallel.pipeline": 2}),
    "context": (2, FSDP2, LORA | {"parallel.context": 2}),
    "tensor": (2, FSDP2, FULL | {"parallel.tensor": 2}),
    "hsdp": (4, HSDP, FULL),
    "pipeline-4": (4, FSDP2, FULL | {"parallel.pipeline": 2}),
}


@dataclass(frozen=True)
class Fault:
    """In step 1, in the micro-batch that runs first or last."""

    place: str  # "loss", or "gradient": only in the backward pass through block 0, which is on the first stage
    which: int  # 0 or -1
    value: float

    def __call__(self, trainer, facts):
        run = trainer._live.run
        plan = run.prefetcher.plan(1, 0, 0)
        by_cost = sorted(plan.slots, key=lambda slot: -len(slot.samples) * math.prod(slot.size) ** 2)
        victim, begin, hit = by_cost[self.which], run.executor._begin, [False]
        facts["victims"], facts["planned"] = [sample.path for sample in victim.samples], plan.paths

        def marking(item):
            hit[0] = run.progress.step == 0 and item.rng.positions == victim.positions and not item.filler
            begin(item)

        def spoil(module, inputs, output):
            if hit[0] and self.place == "loss":
                return output * self.value
            if hit[0] and output.requires_grad:
                output.register_hook(lambda gradient: gradient * self.value)
            return None

        run.executor._begin = marking
        name = "proj_out" if self.place == "loss" else "blocks.0.ffn"
        if module := dict(run.unwrapped()["transformer"].named_modules()).get(name):
            module.register_forward_hook(spoil)


FAULTS = [Fault(*spec) for spec in itertools.product(("loss", "gradient"), (0, -1), (math.nan, math.inf))]
EVERY_CASE = list(itertools.product(LAYOUTS, POLICIES, FAULTS))
# Every two-process layout, every policy, and both places and micro-batches.
USUAL = [
    ("ddp", "drop", FAULTS[0]),
    ("ddp", "raise", FAULTS[7]),
    ("fsdp-lora", "drop", FAULTS[3]),
    ("fsdp-lora", "zero", FAULTS[5]),
    ("fsdp-full", "drop", FAULTS[6]),
    ("fsdp-full", "skip", FAULTS[3]),
    ("pipeline", "drop", FAULTS[2]),
    ("pipeline", "skip", FAULTS[6]),
    ("context", "drop", FAULTS[2]),
    ("tensor", "zero", FAULTS[5]),
]
# Beyond those, every policy, place and micro-batch on every layout, with NaN and infinity in turn.
MORE = [case for index, case in enumerate(EVERY_CASE) if index % 2 == index // 8 % 2 and case not in USUAL]


def suffer(recipe, fault):
    try:
        return observe(recipe, 2, fault)
    except TrainingError as error:
        Trainer._open.close()
        return str(error)


def suffer_all(cases):
    results = {}
    for key, (environment, recipe, fault) in cases.items():
        with config(environment):
            results[key] = suffer(recipe, fault)
    return results


def name_of(case):
    layout, policy, fault = case
    return f"{layout}-{policy}-{fault.place}-{'last' if fault.which else 'first'}-{fault.value}"


@pytest.fixture(scope="module")
def launched(new_recipe):
    results = {}

    def launch(case):
        if name_of(case) not in results:
            together = USUAL if case in USUAL else [other for other in MORE if other[0] == case[0]]
            cases = {
                name_of(one): (
                    LAYOUTS[one[0]][1],
                    new_recipe(LAYOUTS[one[0]][2], {"train.on_nonfinite": one[1]}),
                    one[2],
                )
                for one in together
            }
            ranks = run_ranks(suffer_all, LAYOUTS[case[0]][0], cases, timeout=800)
            results.update({name: [rank[name] for rank in ranks] for name in cases})
        return results[name_of(case)]

    return launch


@pytest.mark.slow
@pytest.mark.parametrize("case", [*USUAL, *(pytest.param(c, marks=pytest.mark.full) for c in MORE)], ids=name_of)
def test_every_layout_does_what_one_process_does(case, launched, new_recipe):
    layout, policy, fault = case
    expected = suffer(new_recipe({"lora": LAYOUTS[layout][2]["lora"], "train.on_nonfinite": policy}), fault)
    ranks = launched(case)
    if policy == "raise":
        assert "not finite" in expected
        assert ranks == [expected] * len(ranks)
    else:
        assert_same_run(ranks, expected)
        assert all(rank.reports[0].zeroed == expected.reports[0].zeroed for rank in ranks)
        assert all(value.isfinite().all() for value in ranks[0].weights.values())


def test_drop_trains_the_mean_over_the_survivors_with_their_draws(new_recipe, caplog):
    unclipped = {"train.max_grad_norm": None}
    healthy = observe(new_recipe(unclipped), 1).reports[0]
    faulty = observe(new_recipe(unclipped), 1, FAULTS[0])
    report, victims = faulty.reports[0], faulty.facts["victims"]
    survivors = [loss for path, loss in zip(healthy.samples, healthy.losses, strict=True) if path not in victims]

    assert (report.skipped, report.dropped) == (False, victims)
    assert report.samples == [path for path in healthy.samples if path not in victims]
    assert report.losses == pytest.approx(survivors)
    assert report.loss == pytest.approx(sum(survivors) / len(survivors))
    assert victims[0] in caplog.text

    def without_victims(trainer, facts):
        prefetcher = trainer._live.run.prefetcher
        plan = prefetcher.plan(1, 0, 0)
        plan = replace(plan, slots=tuple(slot for slot in plan.slots if slot.samples[0].path not in victims))
        prefetcher.next = lambda progress: (plan, prefetcher.work(plan))

    assert_same_tensors(faulty.gradients[0], observe(new_recipe(unclipped), 1, without_victims).gradients[0], 1e-6)


@pytest.mark.parametrize(("policy", "fault"), [("skip", FAULTS[0]), ("drop", FAULTS[4])])
def test_a_skipped_update_moves_no_weight_moment_or_schedule(new_recipe, policy, fault, caplog):
    recipe = new_recipe({"train.on_nonfinite": policy, "optimizer.warmup_steps": 4})
    trainer, facts = Trainer(recipe), {}
    fault(trainer, facts)
    before = {name: tensor.clone() for name, tensor in trainer._live.run.state.tensors().items()}
    first = trainer.step()
    assert all(tensor.equal(before[name]) for name, tensor in trainer._live.run.state.tensors().items())
    second = trainer.step()

    assert (first.skipped, first.dropped, first.samples) == (True, [], facts["planned"])
    assert facts["victims"][0] in caplog.text
    assert (second.skipped, second.lr) == (False, first.lr)
    assert metrics(recipe.output_dir)[0]["grad_norm"] is None


def test_zero_counts_the_bad_values_and_steps_with_the_rest(new_recipe):
    faulty = observe(new_recipe({"train.on_nonfinite": "zero"}), 1, FAULTS[4])
    report, gradients = faulty.reports[0], faulty.gradients[0]
    assert not report.skipped
    assert report.zeroed == sum(int((gradient == 0).sum()) for gradient in gradients.values()) > 0
    assert torch.stack([gradient.norm() for gradient in gradients.values()]).norm() == pytest.approx(0.01, rel=1e-3)


def test_a_streak_of_skips_stops_the_run_and_leaves_the_last_good_checkpoint(new_recipe):
    recipe = new_recipe({"train.max_skips": 3, "checkpoint.every": 1, "checkpoint.keep": 1})
    with pytest.raises(TrainingError, match=r"3 updates in a row.*\.(mp4|png)"), Trainer(recipe) as trainer:
        trainer.fit(until=2)
        good = weights_of(trainer)
        trainer.model.proj_out.register_forward_hook(lambda module, inputs, output: output * math.nan)
        trainer.fit()

    checkpoints = Checkpoints(recipe.output_dir / "checkpoints")
    assert (checkpoints.steps(), damage(checkpoints.path(2))) == ([2], None)
    saved = trained_weights(checkpoints.path(2))["transformer"]
    assert all(saved[name.removeprefix("transformer/")].equal(value) for name, value in good.items())
    assert [line["skipped"] for line in metrics(recipe.output_dir)] == [False, False, True, True, True]
    assert status(recipe.output_dir)["state"] == "failed"


def near_overflow(trainer, facts):
    trainer._live.run.progress.loss_scale = 2.0**24


@pytest.mark.slow
def test_fp16_overflows_at_the_same_steps_on_two_ranks(new_recipe):
    keys = {"train.precision": "fp16", "train.batches_per_step": 2}
    expected = [report.loss_scale for report in observe(new_recipe(keys), 8, near_overflow).reports]
    found = run_ranks(observe, 2, new_recipe(keys), 8, near_overflow)[0].reports
    assert expected[0] > expected[-1] == expected[-2]
    assert [report.loss_scale for report in found] == expected


def test_fp16_overflow_lowers_the_scale_and_is_no_fault(new_recipe):
    recipe = new_recipe({"train.precision": "fp16", "train.max_skips": 1, "train.on_nonfinite": "raise"})

    def too_high(trainer, facts):
        trainer._live.run.progress.loss_scale = 2.0**26

    reports = observe(recipe, 10, too_high).reports
    skips = sum(report.skipped for report in reports)
    assert reports[0].skipped and not reports[-1].skipped
    assert reports[1].loss_scale == 2.0**25
    assert reports[-1].loss_scale == 2.0 ** (26 - skips)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_low_precision_follows_fp32(new_recipe, precision):
    exact, rounded = (observe(new_recipe({"train.precision": name}), 2) for name in ("fp32", precision))
    assert_same_reports(rounded.reports, exact.reports, 0.02)
    assert rounded.reports[0].loss != exact.reports[0].loss
