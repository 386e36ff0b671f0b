"""Ranks on GPUs, forked and launched."""

import json
import sys

import pytest
import torch
import torch.distributed as dist

from finetune import Trainer
from tests.support.launches import finish, start
from tests.support.ranks import DDP, FSDP2, run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.shallow]


@pytest.fixture
def two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


def cuda_is_lost():
    return torch.cuda._is_in_bad_fork() or "bitsandbytes" in sys.modules


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_forked_ranks_can_still_use_cuda():
    assert run_ranks(cuda_is_lost, 1) == [False]


def place_and_timeout(recipe):
    trainer = Trainer(recipe)
    trainer.step()
    (device,) = {str(parameter.device) for parameter in trainer.model.parameters()}
    runtime = trainer._live.run.runtime
    groups = [dist.group.WORLD, runtime.update_comm.group, *(runtime.mesh.get_all_groups() if runtime.mesh else ())]
    timeouts = {group._get_backend(kind).options._timeout.seconds for group in groups for kind in group._device_types}
    return device, dist.get_backend(), timeouts


@pytest.mark.gpu
@pytest.mark.parametrize("env", [DDP, FSDP2], ids=["ddp", "fsdp2"])
def test_each_rank_has_its_own_gpu_and_the_recipes_timeout(new_recipe, two_gpus, env):
    found = run_ranks(place_and_timeout, 2, new_recipe({"parallel.timeout_seconds": 123}), env=env, gpu=True)
    assert found == [("cuda:0", "nccl", {123}), ("cuda:1", "nccl", {123})]


@pytest.mark.gpu
def test_accelerate_launch_trains_on_two_gpus(new_recipe, two_gpus):
    recipe = new_recipe({"train.steps": 2, "train.precision": "bf16"})
    status, output = finish(start("fsdp2", recipe, "--num_processes", 2, gpu=True))
    assert status == 0, output
    assert "cuda, bf16" in output
    lines = (recipe.output_dir / "metrics.jsonl").read_text().splitlines()
    assert {json.loads(line)["step"] for line in lines} == {1, 2}
