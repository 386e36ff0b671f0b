"""The moving average of the weights equals a plain calculation, whatever happens to the run."""

import pytest
import torch
from diffusers import WanPipeline

from finetune import Trainer
from finetune.artifacts.checkpoint import trained_weights
from finetune.cli import main
from finetune.engine import sample_videos as sampling
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import FULL, LORA, assert_same_tensors, state_of, weights_of, whole
from tests.support.videos import difference, exact_frames, stock_frames, validations

pytestmark = [pytest.mark.slow, pytest.mark.shallow]

DECAY = 0.7
KEYS = {"train.ema": DECAY, "train.batches_per_step": 1, "train.on_nonfinite": "skip", "optimizer.lr": 0.02}


def history(recipe, steps, bad_step=None):
    """The weights before the first step and after each one that was applied, and the average at the end."""

    def loss(prediction, batch):
        return (prediction - batch.target).square() * (torch.nan if trainer.completed_steps + 1 == bad_step else 1)

    with Trainer(recipe, loss=loss) as trainer:
        weights = [weights_of(trainer)]
        for _ in range(steps):
            report = trainer.step()
            assert report.skipped == (report.step == bad_step)
            weights += [] if report.skipped else [weights_of(trainer)]
        return weights, {name: whole(value) for name, value in state_of(trainer).ema.items()}


def histories(recipes, steps, bad_step):
    return [history(recipe, steps, bad_step) for recipe in recipes]


def assert_plain_average(found, weights):
    """Compared as changes from the start, which the weights themselves would dwarf."""
    average = start = {name: value.double() for name, value in weights[0].items()}
    for step in weights[1:]:
        average = {name: DECAY * average[name] + (1 - DECAY) * step[name].double() for name in average}
    assert_same_tensors(*({name: one[name] - start[name] for name in start} for one in (found, average)))


def test_it_is_a_plain_average_across_a_skip_and_resumes_on_other_layouts(new_recipe):
    recipes = [new_recipe(KEYS, method) for method in (LORA, FULL)]
    alone = histories(recipes, 1, None)
    sharded = run_ranks(histories, 2, recipes, 3, 3, env=FSDP2)[1]
    again = histories(recipes, 1, None)
    for (first, _), (second, on_shards), (third, at_the_end) in zip(alone, sharded, again, strict=True):
        assert len(second) == 3
        assert_plain_average(on_shards, first + second[1:])
        assert_plain_average(at_the_end, first + second[1:] + third[1:])


def test_each_expert_averages_its_own_updates(new_recipe):
    weights, average = history(new_recipe(KEYS, variant="wan22-a14b-t2v"), 4)
    for expert, steps in (("transformer/", (0, 1, 3)), ("transformer_2/", (0, 2, 4))):
        own = [{name: value for name, value in weights[step].items() if name.startswith(expert)} for step in steps]
        assert_plain_average(average, own)


def test_validation_sees_the_average_that_is_exported(new_recipe, tmp_path):
    size = {"frames": 5, "height": 32, "width": 32}
    keys = {"train.steps": 2, "data.holdout": 1, "optimizer.lr": 0.1, "validation": size | {"steps": 2, "prompts": "a"}}
    recipe = new_recipe(KEYS, keys)
    with exact_frames(sampling) as written, Trainer(recipe) as trainer:
        trainer.fit()
        weights = weights_of(trainer)
    stored = trained_weights(recipe.output_dir / "checkpoints/step-000002")["transformer"]
    assert all(torch.equal(weights[f"transformer/{name}"], stored[name]) for name in stored)
    assert main(["export", str(recipe.output_dir), "--ema", "--output", str(tmp_path / "ema")]) == 0

    stock, differences = WanPipeline.from_pretrained(recipe.model.path), []
    for export in (tmp_path / "ema", recipe.output_dir / "export"):
        stock.load_lora_weights(export, weight_name="pytorch_lora_weights.safetensors")
        differences.append(difference(stock_frames(stock, "a", (5, 32, 32)), list(written.values())[-1]))
        stock.unload_lora_weights()
    assert differences[0] <= 1 < differences[1]

    restarted = new_recipe(keys, {"lora.init_from": str(tmp_path / "ema"), "validation.prompts": []})
    Trainer(restarted).fit(until=0)
    assert validations(restarted.output_dir)[0]["loss"] == pytest.approx(validations(recipe.output_dir)[-1]["loss"])
