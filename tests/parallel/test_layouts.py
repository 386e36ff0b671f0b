"""Every layout gives one process's run. The usual cases of one process count share a launch."""

from functools import cache
from math import ceil

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from finetune.parallel.shards import local
from tests.support.media import write_clip
from tests.support.ranks import DDP, FSDP2, HSDP, config, run_ranks
from tests.support.runs import FULL, LORA, WELL_CONDITIONED, assert_same_run, observe
from tests.support.tiny import SHALLOW

pytestmark = pytest.mark.slow

CONTEXT, TENSOR, PIPELINE = ({f"parallel.{name}": 2} for name in ("context", "tensor", "pipeline"))
# 9, 3 and 1 tokens. The per-frame timesteps of 9 tokens change inside a rank's share.
ODD = {"data.buckets": [{"frames": 9, "height": 16, "width": 48, "batch_size": 2}]}
ODD["data.buckets"] += [{"frames": 9, "height": 16, "width": 16}, {"frames": 1, "height": 16, "width": 16}]
GPIPE = PIPELINE | {"parallel.pipeline_schedule": "gpipe"}
METHODS = {
    "lora": LORA,
    "full": FULL,
    "last-block": FULL | {"model.trainable": ["blocks.3"]},
    "per-frame": FULL | {"objective.frames_per_timestep": 1, "objective.first_frame": 0.5},
    "conditioned": WELL_CONDITIONED,
    "dropout": LORA | {"lora.dropout": 0.3},
}
METHODS |= {f"odd-{name}": METHODS[name] | ODD for name in ("lora", "per-frame")}
BOTH = ("lora", "full")
RECOMPUTE = {"train.activation_checkpointing": "attention"}

# name: processes, launch config, recipe keys, methods, steps
CASES = {
    "ddp-2": (2, DDP, {}, BOTH, 10),
    "ddp-3": (3, DDP, {}, (*BOTH, "dropout"), 3),
    "fsdp-2": (2, FSDP2, {}, BOTH, 10),
    "fsdp-dropout": (2, FSDP2, {}, ("dropout",), 3),
    "fsdp-offload": (2, FSDP2, {"parallel.cpu_offload": True, "parallel.reshard_after_forward": False}, BOTH, 2),
    "fsdp-wrap": (
        2,
        FSDP2,
        {"parallel.wrap": ["WanAtt*", "*Block"], "train.activation_checkpointing": "full"},
        BOTH,
        2,
    ),
    "hsdp-4": (4, HSDP, {}, BOTH, 3),
    "context-2": (2, FSDP2, CONTEXT, (*BOTH, "per-frame", "odd-lora", "odd-per-frame"), 3),
    "context-4": (4, FSDP2, CONTEXT, BOTH, 3),
    "context-by-4": (4, FSDP2, {"parallel.context": 4}, ("odd-lora", "odd-per-frame"), 3),
    "tensor-2": (2, FSDP2, TENSOR, ("full", "last-block"), 3),
    "tensor-4": (4, FSDP2, TENSOR, ("full",), 3),
    "pipeline-2": (2, FSDP2, PIPELINE, (*BOTH, "last-block", "per-frame"), 3),
    "gpipe-2": (2, FSDP2, GPIPE, (*BOTH, "last-block"), 3),
    "pipeline-4": (4, FSDP2, PIPELINE, BOTH, 3),
    "fsdp-1": (1, FSDP2, {"parallel.cpu_offload": True}, BOTH, 3),
    "fsdp-3": (3, FSDP2, {}, BOTH, 10),
    "gpipe-4": (4, FSDP2, GPIPE, BOTH, 5),
    "four-stages": (4, FSDP2, {"parallel.pipeline": 4}, (*BOTH, "last-block"), 5),
    "context-of-4": (4, FSDP2, {"parallel.context": 2, "parallel.tensor": 2}, ("full", "odd-per-frame"), 3),
    "tensor-pipeline": (4, FSDP2, TENSOR | PIPELINE, ("full",), 3),
    "context-recompute": (2, FSDP2, CONTEXT | RECOMPUTE, (*BOTH, "odd-lora"), 3),
    "tensor-recompute": (2, FSDP2, TENSOR | RECOMPUTE, ("full",), 3),
    "pipeline-recompute": (4, FSDP2, PIPELINE | RECOMPUTE | {"parallel.cpu_offload": True}, BOTH, 3),
    "fsdp-compiled": (2, FSDP2, {"train.compile": True, "train.activation_checkpointing": "full"}, ("conditioned",), 2),
}
# `make test` runs each layout with one method, for two steps. `make test-full` runs every case to its end.
USUAL = [
    *[("ddp-2", "lora"), ("ddp-3", "full"), ("hsdp-4", "full")],
    *[("fsdp-2", "lora"), ("fsdp-dropout", "dropout"), ("fsdp-offload", "lora"), ("fsdp-wrap", "full")],
    *[("context-2", "odd-per-frame"), ("tensor-2", "full"), ("pipeline-2", "per-frame"), ("gpipe-2", "last-block")],
]
USUAL_STEPS = 2
# Five micro-batches divide among none of these rank counts, so every case runs fillers.
UNEVEN = {"train.batches_per_step": 5}


def look_inside(trainer, facts):
    model = trainer._live.run.unwrapped()["transformer"]
    blocks = [module for module in model.modules() if type(module).__name__.endswith("WanTransformerBlock")]
    facts["ddp"] = isinstance(trainer.model, DistributedDataParallel)
    facts["units"] = {type(m).__name__.removeprefix("FSDP") for m in model.modules() if isinstance(m, FSDPModule)}
    facts["blocks"] = len(blocks)
    weight = blocks[0].ffn.net[2].weight
    facts["held"] = local(weight).numel() / weight.numel()
    facts["heads"] = blocks[0].attn1.heads
    tokens, seeds = facts["tokens"], facts["seeds"] = set(), []
    blocks[0].register_forward_pre_hook(lambda *_: seeds.append(torch.initial_seed()))
    if trainer.recipe.train.compile is not True:
        blocks[-1].ffn.register_forward_pre_hook(lambda _, inputs: tokens.add(inputs[0].shape[1]))


def run_cases(cases):
    results = {}
    for key, (environment, recipe, steps) in cases.items():
        with config(environment):
            results[key] = observe(recipe, steps, look_inside)
    return results


@pytest.fixture(scope="module")
def one_process(new_recipe):
    return cache(lambda method, steps: observe(new_recipe(UNEVEN, METHODS[method]), steps, look_inside))


@pytest.fixture(scope="module")
def launched(new_recipe):
    @cache
    def launch(processes, together, steps):
        cases = {
            (name, method): (CASES[name][1], new_recipe(UNEVEN, METHODS[method], CASES[name][2]), steps)
            for name, method in together
            if CASES[name][0] == processes
        }
        return run_ranks(run_cases, processes, cases, env=FSDP2 if processes == 1 else DDP, timeout=800)

    def results(name, method, steps):
        usual = (name, method) in USUAL and steps == USUAL_STEPS
        together = USUAL if usual else [(name, one) for one in CASES[name][3]]
        return [rank[name, method] for rank in launch(CASES[name][0], tuple(together), steps)]

    return results


@pytest.mark.parametrize(
    ("name", "method", "steps"),
    [(name, method, USUAL_STEPS) for name, method in USUAL]
    + [
        pytest.param(name, method, steps, marks=pytest.mark.full)
        for name, (*_, methods, steps) in CASES.items()
        for method in methods
        if (name, method) not in USUAL or steps > USUAL_STEPS
    ],
)
def test_layout_gives_the_run_of_one_process(name, method, steps, launched, one_process):
    processes, environment, keys, *_ = CASES[name]
    ranks, expected = launched(name, method, steps), one_process(method, steps)

    assert all(report.grad_norm > 0.01 for report in expected.reports), "clipping must be active"
    assert_same_run(ranks, expected)
    assert all(rank.reports == ranks[0].reports for rank in ranks)

    context, tensor, stages = (keys.get(f"parallel.{split}", 1) for split in ("context", "tensor", "pipeline"))
    sharing = 1 if environment is DDP else 2 if environment is HSDP else processes // stages
    for facts in (rank.facts for rank in ranks):
        assert facts["ddp"] == (environment is DDP)
        assert ("WanTransformerBlock" in facts["units"]) == (environment is not DDP)
        assert ("WanAttention" in facts["units"]) == ("parallel.wrap" in keys)
        assert facts["held"] == pytest.approx(1 / sharing)
        assert facts["blocks"] == 4 // stages
        assert facts["heads"] == 4 // tensor
    if "train.compile" not in keys:
        shares = {ceil(count / context) for count in expected.facts["tokens"]}
        assert set().union(*(rank.facts["tokens"] for rank in ranks)) == shares


def test_buckets_of_one_two_and_seven_clips_on_three_ranks_train_each_clip_once_per_epoch(new_recipe, tmp_path):
    sizes = [(32, 32)] + [(64, 32)] * 2 + [(32, 64)] * 7
    clips = [write_clip(tmp_path / f"{n}.mp4", 5, *size, seed=n, caption="waves") for n, size in enumerate(sizes)]
    buckets = [{"frames": 5, "height": height, "width": width, "batch_size": 2} for height, width in sorted(set(sizes))]
    # Six micro-batches to an epoch, so two updates.
    keys = {"data.sources": [str(tmp_path)], "data.buckets": buckets, "train.batches_per_step": "auto"}
    recipe = new_recipe(keys, variant=SHALLOW)
    reports = run_ranks(observe, 3, recipe, 4, env=FSDP2)[0].reports
    for first, second in (reports[:2], reports[2:]):
        assert sorted(first.samples + second.samples) == sorted(map(str, clips))


@pytest.mark.parametrize(("name", "alike"), [("tensor-2", True), ("pipeline-2", False), ("context-2", False)])
def test_dropout_agrees_inside_a_tensor_group_and_differs_between_stages_and_tokens(launched, name, alike):
    first, second = (rank.facts["seeds"] for rank in launched(name, dict(USUAL)[name], USUAL_STEPS))
    assert len(set(first)) == len(first) == 5 * USUAL_STEPS
    assert first == second if alike else set(first).isdisjoint(second)
