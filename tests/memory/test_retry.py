"""`activation_checkpointing: auto` after running out of memory, and the allocator's settings."""

import errno
import os

import pytest
import torch

from finetune import Trainer
from finetune.memory import budget, retry
from finetune.memory.policy import CheckpointingPolicy, OomRecord, Shape
from finetune.models.memory_plan import MemoryPlan
from finetune.parallel import workarounds
from tests.support.low_memory import STREAM
from tests.support.ranks import DDP, FSDP2, rank, run_ranks
from tests.support.runs import assert_same_run, observe

pytestmark = pytest.mark.shallow

EPOCH = {"train.batches_per_step": 7}
LARGEST = (2, 3)  # batch size and latent frames
DEVICE = {"memory.device_gb": 1000}  # so that `auto` plans to keep everything


def short_of_memory(trainer, facts, *, fits=("full",), backward=False, on_rank=0):
    """The largest passes run out of memory in the middle, but for the modes that fit. `facts` gains the modes run."""
    run = trainer._live.run

    def no_room(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def check(block, args, output):
        batch = run.executor.current.batch
        shape, mode = (len(batch.noisy), batch.noisy.shape[2]), run.executor.checkpointing(batch).fastest
        if mode not in facts.setdefault(shape, []):
            facts[shape].append(mode)
        if shape == LARGEST and mode not in fits and rank() == on_rank:
            output.register_hook(no_room) if backward else no_room()

    run.unwrapped()["transformer"].blocks[0].register_forward_hook(check)


def modes_run(recipe):
    return observe(recipe, 1, lambda *given: short_of_memory(*given, on_rank=None)).facts


@pytest.mark.parametrize(
    ("backward", "keys"),
    [
        (False, {}),
        (True, {"lora.dropout": 0.2}),
        pytest.param(True, STREAM, marks=pytest.mark.gpu),
    ],
)
def test_one_process_makes_the_same_update_again_and_remembers(new_recipe, caplog, backward, keys):
    recipe = new_recipe(EPOCH, keys, DEVICE)
    found = observe(recipe, 2, lambda *given: short_of_memory(*given, backward=backward))
    assert found.facts[LARGEST] == ["none", "attention", "full"] and "full" not in found.facts[1, 2]
    assert "with checkpointing `attention`. It is made again with `full`" in caplog.text
    assert_same_run([found], observe(new_recipe(EPOCH, keys, DEVICE), 2), 1e-6)

    assert modes_run(recipe)[LARGEST] == ["full"]
    assert "checkpointing full, as none ran out of memory" in caplog.text


def plans_until(recipe, fits):
    """The plans that an update tries, when it runs out of memory under each that `fits` refuses."""

    def setup(trainer, facts):
        run, tried = trainer._live.run, facts.setdefault("plans", [])

        def check(*_):
            if (plan := run.forwards.plan) not in tried:
                tried.append(plan)
            if not fits(plan):
                raise torch.OutOfMemoryError("CUDA out of memory")

        run.unwrapped()["transformer"].blocks[2].register_forward_hook(check)

    return observe(recipe, 1, setup)


@pytest.mark.parametrize("weights", [0, pytest.param(4, marks=pytest.mark.gpu)])
def test_what_stayed_on_the_device_leaves_before_attention_is_recomputed(new_recipe, weights):
    keys = {"train.batches_per_step": 1, "data.buckets": [{"frames": 9, "height": 32, "width": 64}]}
    moving = {"memory.offload_activations": "auto", "memory.stream_blocks": bool(weights)}
    recipe = new_recipe(keys, DEVICE, moving, variant="wan21-t2v")
    found = plans_until(recipe, lambda plan: plan.mode == "full")
    assert found.facts["plans"] == [
        MemoryPlan("none", 0, 4, weights),
        MemoryPlan("attention", 0, 4, weights),
        *(MemoryPlan("attention", 0, count) for count in (2, 1, 0)),
        MemoryPlan("full"),
    ]
    assert_same_run([found], observe(new_recipe(keys, variant="wan21-t2v"), 1), 1e-6)
    assert plans_until(recipe, lambda plan: True).facts["plans"] == [MemoryPlan("full")]


@pytest.mark.gpu
def test_a_mode_that_was_asked_for_gives_up_its_resident_blocks_but_not_a_number_of_them(new_recipe):
    keys = {"train.activation_checkpointing": "attention", "memory.stream_blocks": True, "train.deterministic": True}
    found = plans_until(new_recipe(keys, variant="wan21-t2v"), lambda plan: not plan.resident_weights)
    assert found.facts["plans"] == [MemoryPlan("attention", resident_weights=4), MemoryPlan("attention")]
    with pytest.raises(torch.OutOfMemoryError, match=r"a lower `memory\.resident_blocks`"):
        plans_until(new_recipe(keys, {"memory.resident_blocks": 1}, variant="wan21-t2v"), lambda plan: False)


@pytest.mark.parametrize("mode", ["attention", "full"])
def test_a_mix_falls_back_to_its_slower_mode(mode):
    mix, shape = MemoryPlan(mode, faster=3), Shape(1, 2, 4, 4)
    policy = CheckpointingPolicy(mix).after(OomRecord(mode=mix.fastest, cells=shape.cells))
    assert (policy.of(shape), policy.of(shape._replace(frames=1))) == (MemoryPlan(mode), mix)


def test_other_settings_and_a_damaged_record_start_afresh(new_recipe):
    recipe = new_recipe(EPOCH, DEVICE)
    observe(recipe, 1, lambda *given: short_of_memory(*given, fits=["attention"]))
    assert modes_run(recipe.with_overrides({"train.steps": 20}))[LARGEST] == ["attention"]
    assert modes_run(recipe.with_overrides({"train.tuning": False}))[LARGEST] == ["none"]
    (record,) = (recipe.output_dir / "out-of-memory").iterdir()
    record.write_text('{"mode": "full", "cells": 0}')
    assert modes_run(recipe)[LARGEST] == ["none"]


@pytest.mark.parametrize("keys", [{"train.activation_checkpointing": "none"}, {"train.deterministic": True}])
def test_a_mode_that_was_asked_for_is_kept(new_recipe, keys):
    with pytest.raises(torch.OutOfMemoryError, match=r"`train\.activation_checkpointing: full`"):
        observe(new_recipe(EPOCH, DEVICE, keys), 1, short_of_memory)


def test_where_nothing_fits_more_checkpointing_is_not_offered(new_recipe):
    with pytest.raises(torch.OutOfMemoryError, match="a smaller `batch_size`") as caught:
        observe(new_recipe(EPOCH, DEVICE), 1, lambda *given: short_of_memory(*given, fits=()))
    assert "activation_checkpointing" not in str(caught.value)


def test_a_full_disk_does_not_stop_the_retry(new_recipe, monkeypatch, caplog):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(retry, "write_text", full_disk)
    assert observe(new_recipe(EPOCH, DEVICE), 1, short_of_memory).facts[LARGEST] == ["none", "attention", "full"]
    assert "The next start will not know" in caplog.text


def with_a_small_second_rank(recipe):
    return observe(recipe, 1, lambda *given: short_of_memory(*given, fits=["attention"], on_rank=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "gpu"),
    [pytest.param(DDP, False, marks=pytest.mark.full), pytest.param(FSDP2, True, marks=pytest.mark.gpu)],
    ids=["ddp", "fsdp2"],
)
def test_after_one_rank_ran_out_the_same_command_goes_on(new_recipe, env, gpu):
    if gpu and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    recipe = new_recipe({"train.batches_per_step": 14}, DEVICE)
    with pytest.raises(AssertionError, match="Run the same command again: it goes on with `attention`"):
        run_ranks(with_a_small_second_rank, 2, recipe, env=env, gpu=gpu)
    ranks = run_ranks(with_a_small_second_rank, 2, recipe, env=env, gpu=gpu)
    assert [(one.facts[LARGEST], one.reports[0].step) for one in ranks] == [(["attention"], 1)] * 2


def allocator_after_a_start(recipe, told):
    if told:
        workarounds.set_allocator_settings(told)
    Trainer(recipe)
    return workarounds.allocator_settings()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch cannot tell its allocator's settings")
def test_segments_expand_unless_the_user_configured_the_allocator(new_recipe, monkeypatch):
    def settings(told=""):
        return run_ranks(allocator_after_a_start, 1, new_recipe(), told, gpu=True)[0]

    for name in budget._ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert settings() == "expandable_segments:True"
    assert settings("max_split_size_mb:128") == "max_split_size_mb:128"
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128")
    assert "expandable" not in settings()
