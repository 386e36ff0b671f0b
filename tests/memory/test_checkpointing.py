"""`activation_checkpointing: auto`, and the error when memory runs out."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch

from finetune import Trainer
from finetune.cli import main
from finetune.core.memory import host_budget
from finetune.data import Bucket
from finetune.engine.resolve import resolve
from finetune.errors import TrainingError
from finetune.memory import checkpointing
from finetune.memory.estimate import Estimator
from finetune.memory.out_of_memory import remedies
from finetune.models.memory_plan import MemoryPlan
from finetune.parallel.layout import Layout
from tests.support.ranks import run_ranks
from tests.support.runs import FULL

TWO_BUCKETS = {
    "data.buckets": [
        {"frames": 9, "height": 32, "width": 64, "batch_size": 3},
        {"frames": 1, "height": 32, "width": 32},
    ]
}


def block_calls(recipe):
    """How often the first block's feed-forward layer runs in a pass, by batch size and frames: 2 if recomputed."""
    trainer, calls = Trainer(recipe), {}
    run = trainer._live.run

    def count(*_):
        calls.setdefault(id(item := run.executor.current), [item, 0])[1] += 1

    run.unwrapped()["transformer"].blocks[0].ffn.register_forward_pre_hook(count)
    for _ in range(3):
        trainer.step()
    trainer._failed = True
    trainer.close()
    return {(len(item.batch.noisy), item.batch.noisy.shape[2]): times for item, times in calls.values()}


@pytest.fixture
def messages(caplog):
    logger = logging.getLogger("finetune")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "finetune"):
        yield caplog
    logger.removeHandler(caplog.handler)


def test_auto_recomputes_only_the_bucket_that_needs_it(new_recipe, messages):
    calls = block_calls(new_recipe(TWO_BUCKETS, {"memory.device_gb": 0.008}))
    assert calls[3, 3] == calls[2, 3] == 2 and calls[1, 1] == 1
    lines = {line.split()[1]: line for line in messages.text.splitlines() if line.startswith("Bucket")}
    assert lines["9"].count("checkpointing attention") and "checkpointing none, an estimated" in lines["1"]
    assert "Even with" not in messages.text


@pytest.mark.full
def test_where_nothing_fits_auto_warns_and_recomputes_all(new_recipe, messages):
    assert set(block_calls(new_recipe(TWO_BUCKETS, {"memory.device_gb": 0.001})).values()) == {2}
    assert "Even with full checkpointing, bucket 9 x 32 x 64 (batch size 3)" in messages.text
    assert "a smaller `batch_size`" in messages.text and "checkpointing: full`" not in messages.text


@pytest.mark.parametrize(("mode", "times"), [("auto", 1), ("full", 2)])
def test_nothing_is_traced_for_a_small_model_or_a_given_mode(new_recipe, monkeypatch, mode, times):
    monkeypatch.setattr(checkpointing, "Estimator", lambda *_, **__: pytest.fail("it was traced"))
    assert set(block_calls(new_recipe({"train.activation_checkpointing": mode})).values()) == {times}


def test_a_model_that_cannot_be_estimated_is_recomputed_with_a_warning(new_recipe, monkeypatch, messages):
    monkeypatch.setattr(Estimator, "_model", lambda *_: 1 / 0)
    assert set(block_calls(new_recipe({"memory.device_gb": 0.05})).values()) == {2}
    assert "Memory cannot be estimated" in messages.text and "ZeroDivisionError" in messages.text


def calls_with_one_poor_rank(recipe):
    checkpointing.device_budget = lambda device: 8e6 if torch.distributed.get_rank() else 1e12
    return block_calls(recipe)


@pytest.mark.slow
@pytest.mark.full
def test_the_rank_with_least_memory_decides_for_all(new_recipe):
    ranks = run_ranks(calls_with_one_poor_rank, 2, new_recipe(TWO_BUCKETS))
    for calls in ranks:
        assert {times for (_, frames), times in calls.items() if frames == 3} == {2}
    assert {calls.get((1, 1), 1) for calls in ranks} == {1}


def test_the_hosts_budget_is_shared_and_keeps_to_a_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    monkeypatch.setattr("finetune.core.memory._CGROUP", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    (tmp_path / "memory.stat").write_text("anon 100\nfile 300\n")
    for limit, expected in (("max", 450), ("500", 180)):
        (tmp_path / "memory.max").write_text(limit + "\n")
        assert host_budget() == expected


def too_much():
    torch.empty(2**60, dtype=torch.uint8)


def no_room():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("fail", [too_much, no_room])
def test_running_out_of_memory_saves_and_names_the_bucket_and_what_to_try(new_recipe, fail):
    recipe = new_recipe({"train.batches_per_step": 7, "train.activation_checkpointing": "none"})
    with pytest.raises(torch.OutOfMemoryError) as caught, Trainer(recipe) as trainer:
        trainer.step()
        trainer._live.run.unwrapped()["transformer"].register_forward_pre_hook(
            lambda _, args, given: fail() if given["hidden_states"].shape[2] == 2 else None, with_kwargs=True
        )
        trainer.step()
    text = str(caught.value)
    assert isinstance(caught.value, TrainingError) and "Step 2 ran out of" in text
    assert "bucket 5 x 32 x 32 (batch size 1)" in text and "`train.activation_checkpointing: full`" in text
    assert "`batch_size`" not in text and "adamw8bit" not in text
    assert len(list((recipe.output_dir / "checkpoints").glob("*1"))) == 1
    assert "ran out of" in json.dumps(json.loads((recipe.output_dir / "status.json").read_text()))


@pytest.mark.parametrize("fail", [too_much, no_room])
def test_a_model_too_large_to_load_is_offered_only_what_shrinks_its_weights(new_recipe, monkeypatch, fail):
    monkeypatch.setattr("finetune.models.prepare.load_weights", lambda *_: fail())
    with pytest.raises(TrainingError, match="Loading the model ran out of") as caught:
        Trainer(new_recipe())
    assert "`memory.quantize: int8`" in str(caught.value) and "checkpointing" not in str(caught.value)


@pytest.mark.parametrize("stage", ["_encode", "SavedModel", "generate"])
def test_sampling_that_runs_out_of_memory_says_what_to_do(new_recipe, monkeypatch, capsys, stage):
    with Trainer(new_recipe({"train.batches_per_step": 1})) as trainer:
        trainer.step()
    monkeypatch.setattr(f"finetune.sampling.compare.{stage}", lambda *_: no_room())
    assert main(["sample", str(trainer.recipe.output_dir), "--prompt", "waves"]) == 1
    assert "such as the run itself, or lower --frames" in capsys.readouterr().err


def test_only_settings_that_are_unused_and_valid_are_offered(new_recipe):
    def offered(overrides, layout=None, on_cpu=False):
        recipe, family = resolve(new_recipe(overrides))
        return " ".join(remedies(recipe, family, layout or Layout(), Bucket(9, 32, 32, 2), on_cpu=on_cpu))

    words = ("checkpointing", "offload_activations", "stream_blocks", "int8", "nf4", "cpu_offload", "adamw8bit")
    used = {"train.activation_checkpointing": "full", "memory": {"stream_blocks": True, "quantize": "fp8"}}
    for text, expected in (
        (offered({}), "checkpointing offload_activations stream_blocks int8"),
        (offered({}, on_cpu=True), "checkpointing int8"),
        (offered(used), "offload_activations nf4"),
        (offered({}, Layout(fsdp=True)), "checkpointing offload_activations int8 cpu_offload"),
        (offered(FULL), "checkpointing offload_activations adamw8bit"),
    ):
        assert [word for word in words if word in text] == expected.split()


@pytest.mark.parametrize(
    ("variant", "expected"), [("wan21-t2v", "`batch_size` chunks"), ("ltx25", "`batch_size`"), ("h3", "")]
)
def test_only_settings_that_the_model_gains_from_are_offered(new_recipe, variant, expected):
    text = " ".join(remedies(*resolve(new_recipe(variant=variant)), Layout(), Bucket(9, 32, 32, 2), on_cpu=True))
    assert [word for word in ("`batch_size`", "chunks") if word in text] == expected.split()


def test_a_deterministic_run_does_not_look_at_free_memory(new_recipe, monkeypatch):
    monkeypatch.setattr(checkpointing, "device_budget", lambda device: 1)
    run = Trainer(new_recipe({"train.deterministic": True}))._live.run
    assert checkpointing.choose_checkpointing(
        run.recipe, run.family, run.runtime, run.cache.survey
    ) == checkpointing.CheckpointingPolicy(MemoryPlan("none"))
