"""Groups and other optimizers than AdamW in whole runs: across stops, layouts and devices."""

import pytest
import torch

from finetune import Recipe, Trainer, UserError
from finetune.parallel.storage import StoredTensors
from tests.support.ranks import DDP, FSDP2, config, run_ranks
from tests.support.runs import FULL, assert_same_tensors, metrics, weights_of

SHORT = {"train.steps": 6, "train.batches_per_step": 2, "lora.targets": ["attn1.to_v", "ffn.net.2"]}
PRODIGY = {
    "optimizer": {"name": "prodigy", "lr": None, "args": {"d0": 1e-4}, "warmup_steps": 2},
    "optimizer.groups": [{"match": "lora_B", "weight_decay": 0.3}],
}
# The first pipeline stage holds nothing of the first group.
GROUPS = {
    "optimizer.groups": [{"match": "blocks.3", "lr": 3e-4, "weight_decay": 0.5}, {"match": "lora_B", "lr": 4e-3}],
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
def test_prodigy_moves_between_one_process_and_replicas(new_recipe):
    straight, moved = new_recipe(SHORT, PRODIGY), new_recipe(SHORT, PRODIGY)
    expected = train(straight)
    train(moved, 2)
    run_ranks(train, 2, moved, 4)
    assert_same_tensors(train(moved), expected, 1e-3)
    found, rates = ([line["values"]["effective_lr"] for line in metrics(run.output_dir)] for run in (moved, straight))
    assert found == pytest.approx(rates, rel=1e-3) and rates[-1] > rates[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        pytest.param({}, id="adamw"),
        pytest.param(SGD, id="sgd"),
        pytest.param({"optimizer.name": "adamw8bit"}, id="adamw8bit", marks=pytest.mark.full),
    ],
)
def test_groups_on_two_shards_and_two_stages_equal_one_process(new_recipe, keys):
    straight, moved = new_recipe(SHORT, GROUPS, keys), new_recipe(SHORT, GROUPS, keys)
    staged = moved.with_overrides({"parallel.pipeline": 2})
    run_ranks(train_in_turn, 2, [(moved, 2, FSDP2), (staged, 4, FSDP2)])
    assert_same_tensors(train(moved), train(straight), 1e-3)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("keys", [{}, SGD], ids=["adamw", "sgd"])
def test_groups_with_tensor_parallelism_and_offloading_equal_one_process(new_recipe, keys):
    trained = {"train.steps": 4, "train.batches_per_step": 2, "model.trainable": ["blocks.3.ffn", "proj_out"]}
    groups = {"optimizer.groups": [{"match": "bias", "lr": 4e-3, "weight_decay": 0}]}
    straight, moved = (new_recipe(FULL, trained, groups, keys) for _ in range(2))
    offloaded, divided = (moved.with_overrides(one) for one in ({"parallel.cpu_offload": True}, {"parallel.tensor": 2}))
    run_ranks(train_in_turn, 2, [(divided, 1, FSDP2), (offloaded, 2, FSDP2), (divided, 3, FSDP2)])
    assert_same_tensors(train(moved), train(straight))
