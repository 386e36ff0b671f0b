"""Groups and other optimizers than AdamW in whole runs: across stops, layouts and devices."""

from importlib.util import find_spec

import pytest
import torch

from finetune import Recipe, Trainer, UserError
from finetune.parallel.storage import StoredTensors
from tests.support.ranks import DDP, FSDP2, config, run_ranks
from tests.support.runs import FULL, assert_same_tensors, metrics, weights_of

pytestmark = pytest.mark.shallow

SHORT = {"train.steps": 4, "train.batches_per_step": 2, "lora.targets": ["attn1.to_v", "ffn.net.2"]}
PRODIGY = {
    "optimizer": {"name": "prodigy", "lr": None, "args": {"d0": 1e-4, "d_coef": 4}, "warmup_steps": 2},
    "optimizer.groups": [{"match": "lora_B", "weight_decay": 0.3}],
}
# The first pipeline stage holds nothing of the first group.
GROUPS = {
    "optimizer.groups": [{"match": "blocks.1", "lr": 3e-4, "weight_decay": 0.5}, {"match": "lora_B", "lr": 4e-3}],
    "optimizer.schedule": "cosine",
}
SGD = {"optimizer.name": "torch.optim:SGD", "optimizer.args.momentum": 0.9, "train.max_grad_norm": None}


def train(recipe, until=None, environment=DDP):
    with config(environment), Trainer(recipe) as trainer:
        trainer.fit(until)
        return weights_of(trainer)


def train_in_turn(legs):
    return [train(*leg) for leg in legs]


def last_checkpoint(recipe):
    return dict(StoredTensors(recipe.output_dir / f"checkpoints/step-{recipe.train.steps:06d}"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_prodigy_resumes_two_experts_exactly_from_the_stored_recipe(new_recipe, device):
    keys = {"train.batches_per_step": 1, "train.steps": 8, "model.high_noise_share": 0.5, "train.deterministic": True}
    straight, stopped = (new_recipe(SHORT, PRODIGY, keys, variant="wan22-a14b-t2v") for _ in range(2))
    launch = {"ACCELERATE_USE_CPU": str(device == "cpu").lower()}
    train(straight, None, launch)
    train(stopped, 1, launch)  # one expert has no state yet
    train(Recipe.load(stopped.output_dir / "recipe.yaml"), None, launch)
    torch.testing.assert_close(last_checkpoint(stopped), last_checkpoint(straight), rtol=0, atol=0)
    lines = metrics(stopped.output_dir)
    assert len({line["denoiser"] for line in lines}) == 2 and lines[-1]["lr"] == 1
    assert lines[-1]["values"]["effective_lr"] > 1e-4


def test_a_pattern_that_matches_nothing_is_refused_before_caching(new_recipe, tmp_path):
    with pytest.raises(UserError, match=r"'to_q.lora_b' matches no .* blocks\.\*\.attn\d\.to_q\.lora_"):
        Trainer(new_recipe({"optimizer.groups": [{"match": "to_q.lora_b", "lr": 1}], "data.cache_dir": tmp_path}))
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.slow
def test_runs_that_move_to_replicas_shards_and_stages_equal_one_process(new_recipe):
    cases = [(PRODIGY,), (GROUPS,), (GROUPS, SGD)]
    if find_spec("bitsandbytes"):
        cases.append((GROUPS, {"optimizer.name": "adamw8bit"}))
    straight, moved = ([new_recipe(SHORT, *keys) for keys in cases] for _ in range(2))
    prodigy, *grouped = moved
    train(prodigy, 1)
    legs = [(prodigy, 3, DDP)]
    for recipe in grouped:
        legs += [(recipe, 2, FSDP2), (recipe.with_overrides({"parallel.pipeline": 2}), 3, FSDP2)]
    run_ranks(train_in_turn, 2, legs)
    for found, expected in zip(moved, straight, strict=True):
        assert_same_tensors(train(found), train(expected), 1e-3)
    found, expected = ([line["values"]["prodigy_d"] for line in metrics(r.output_dir)] for r in (prodigy, straight[0]))
    assert found == pytest.approx(expected, rel=1e-3) and expected[-1] > 1e-4


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("keys", [{}, SGD], ids=["adamw", "sgd"])
def test_groups_with_tensor_parallelism_and_offloading_equal_one_process(new_recipe, keys):
    trained = {"train.steps": 4, "train.batches_per_step": 2, "model.trainable": ["blocks.1.ffn", "proj_out"]}
    groups = {"optimizer.groups": [{"match": "bias", "lr": 4e-3, "weight_decay": 0}]}
    straight, moved = (new_recipe(FULL, trained, groups, keys) for _ in range(2))
    offloaded, divided = (moved.with_overrides(one) for one in ({"parallel.cpu_offload": True}, {"parallel.tensor": 2}))
    run_ranks(train_in_turn, 2, [(divided, 1, FSDP2), (offloaded, 2, FSDP2), (divided, 3, FSDP2)])
    assert_same_tensors(train(moved), train(straight))
