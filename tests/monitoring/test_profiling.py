import gzip
import json
import logging

import pytest

from finetune import Trainer
from tests.support.ranks import run_ranks

CHEAP = {"train.batches_per_step": 2, "lora.targets": ["attn1.to_v"]}


def traces(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.glob("profiles/*/*"))


def names_in(path):
    return {event.get("name") for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]}


def train(recipe, steps, **options):
    trainer = Trainer(recipe, **options)
    return [trainer.step().loss for _ in range(steps)]


def test_only_the_named_step_is_traced(new_recipe, caplog):
    recipe = new_recipe(CHEAP, {"logging.profile": [2]})
    with caplog.at_level(logging.INFO, "finetune"):
        losses = train(recipe, 3)
    assert traces(recipe.output_dir) == ["profiles/step-000002/rank-0.json.gz"]
    assert str(recipe.output_dir / "profiles" / "step-000002") in caplog.text
    names = names_in(recipe.output_dir / traces(recipe.output_dir)[0])
    assert {"aten::addmm", "AddmmBackward0", "Optimizer.step#AdamW.step"} <= names
    assert losses == train(new_recipe(CHEAP), 3)


def test_a_trace_that_cannot_be_written_does_not_end_the_run(new_recipe, caplog):
    recipe = new_recipe(CHEAP, {"logging.profile": [1]})
    (recipe.output_dir / "profiles").touch()
    assert len(train(recipe, 2)) == 2
    assert "The trace of step 1 could not be written" in caplog.text


@pytest.mark.slow
@pytest.mark.full
def test_each_rank_writes_its_own(new_recipe):
    recipe = new_recipe(CHEAP, {"logging.profile": [1]})
    run_ranks(train, 2, recipe, 1)
    assert traces(recipe.output_dir) == [f"profiles/step-000001/rank-{rank}.json.gz" for rank in (0, 1)]


@pytest.mark.gpu
@pytest.mark.hardware("kernels to profile")
def test_a_gpus_kernels_are_in_the_trace(new_recipe):
    recipe = new_recipe(CHEAP, {"logging.profile": [1]})
    train(recipe, 1)
    assert "cudaLaunchKernel" in names_in(recipe.output_dir / traces(recipe.output_dir)[0])
