"""The example method: several passes of two roles, with a loss that is not a sum of errors."""

import math
import shutil

import pytest
import torch.nn.functional as F
from diffusers import WanTransformer3DModel

from examples import learn_preference
from examples.dpo import DPO
from finetune import Trainer, UserError
from finetune.demo.lesson import MINIATURE
from tests.support.ranks import DDP, FSDP2, config, run_ranks
from tests.support.runs import (
    FULL,
    LORA,
    assert_same_run,
    assert_same_tensors,
    observe,
    randomize_adapters,
    record_gradients,
    weights_of,
)

# A pretrained model, since DPO's gradient is a difference of two, which on a random one magnifies rounding.
KEYS = {"model.path": MINIATURE, "method": {"name": "examples.dpo:DPO", "beta": 20}, "train.max_grad_norm": None}
LN2 = pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("weights", [LORA, FULL, LORA | {"train.precision": "bf16"}])
def test_the_loss_starts_at_ln_2_and_then_moves(new_recipe, pairs, weights):
    with Trainer(new_recipe(pairs, KEYS, weights)) as trainer:
        first, second = trainer.step(), trainer.step()
    assert first.losses == [LN2] * 5 and first.grad_norm > 0 and first.role is None
    assert second.loss != LN2 and 0 <= second.values["accuracy"] <= 1


@pytest.mark.parametrize("checkpointing", ["none", "full"])
def test_its_gradient_is_that_of_a_plain_loop_on_stock_models(new_recipe, pairs, checkpointing):
    keys = {"train.activation_checkpointing": checkpointing, "train.batches_per_step": 1}
    recipe = new_recipe(pairs, KEYS, keys)
    trainer = Trainer(recipe)
    randomize_adapters(trainer)
    run, start, gradients = trainer._live.run, weights_of(trainer), record_gradients(trainer)
    ((item,),) = run.prefetcher.work(run.prefetcher.plan(1, 0, 0))
    report = trainer.step()

    reference, policy = (
        WanTransformer3DModel.from_pretrained(recipe.model.path, subfolder="transformer") for _ in "ab"
    )
    policy.add_adapter(trainer.model.peft_config["default"])
    adapters = {f"transformer/{n.replace('.default', '')}": p for n, p in policy.named_parameters() if "lora_" in n}
    for name, parameter in adapters.items():
        parameter.data.copy_(start[name])

    def gap(model):
        batch, errors = item.batch, []
        level = batch.levels[:, :1, None, None, None]
        for clean in (batch.streams["rejected"].clean, batch.clean):
            noisy = (1 - level) * clean + level * batch.noise
            prediction = model(noisy, 1000 * batch.levels[:, 0], batch.conditions["prompt_embeds"]).sample
            errors.append((prediction - (batch.noise - clean)).square().flatten(1).mean(1))
        return errors[0] - errors[1]

    loss = -F.logsigmoid(20 * (gap(policy) - gap(reference).detach())).mean()
    loss.backward()
    assert report.loss == pytest.approx(loss.item(), rel=1e-4) and report.loss != LN2
    assert_same_tensors(gradients[0], {name: parameter.grad for name, parameter in adapters.items()})


def observe_all(cases):
    results = []
    for launch, recipe in cases:
        with config(launch):
            results.append(observe(recipe, 2))
    return results


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",
    [
        [(FSDP2, LORA), (FSDP2, FULL), (DDP, LORA)],
        pytest.param(
            [
                (DDP, FULL),
                (FSDP2, LORA | {"parallel.context": 2}),
                (FSDP2, FULL | {"parallel.tensor": 2}),
                (FSDP2, LORA | {"train.activation_checkpointing": "none", "parallel.reshard_after_forward": False}),
            ],
            marks=pytest.mark.full,
        ),
    ],
)
def test_two_ranks_equal_one_process(new_recipe, pairs, cases):
    """Three micro-batches, so that one rank runs a filler."""
    ranks = run_ranks(observe_all, 2, [(launch, new_recipe(pairs, KEYS, keys)) for launch, keys in cases])
    for index, (_, keys) in enumerate(cases):
        unsplit = {key: value for key, value in keys.items() if not key.startswith("parallel.")}
        alone = observe(new_recipe(pairs, KEYS, unsplit), 2)
        assert_same_run([results[index] for results in ranks], alone)


@pytest.mark.parametrize(
    "on_gpu", [pytest.param(False, marks=pytest.mark.full), pytest.param(True, marks=pytest.mark.gpu)]
)
def test_streaming_and_offloading_change_nothing(new_recipe, pairs, on_gpu):
    saving = {"memory.stream_blocks": True, "memory.offload_activations": True}
    assert_same_run([observe(new_recipe(pairs, KEYS, saving), 2)], observe(new_recipe(pairs, KEYS), 2))


def test_the_reference_is_the_lora_that_the_run_started_from_even_after_its_file_has_gone(new_recipe, pairs):
    with Trainer(new_recipe(pairs, {"model.path": MINIATURE})) as first_stage:
        randomize_adapters(first_stage)
        first_stage.step()
        export = first_stage.export()
    keys = {"lora.init_from": str(export), "memory.quantize": "int8"}
    straight, stopped = new_recipe(pairs, KEYS, keys), new_recipe(pairs, KEYS, keys)
    with Trainer(straight) as trainer:
        expected = [trainer.step().loss for _ in range(3)]
    with Trainer(stopped) as trainer:
        found = [trainer.step().loss for _ in range(2)]
    shutil.rmtree(export)
    with Trainer(stopped) as trainer:
        found.append(trainer.step().loss)
    assert found == expected and found[0] == LN2 and found[2] != LN2


def test_the_export_is_the_policy_and_the_held_out_loss_the_plain_one(new_recipe, pairs):
    keys = {"data.holdout": 1, "train.steps": 1}
    lines = []
    for method in (DPO(beta=20), None):
        with Trainer(new_recipe(pairs, keys), method=method) as trainer:
            trainer.fit()
            lines.append(next(iter(trainer._live.run.folder.validation)))
            assert (trainer.recipe.output_dir / "export/pytorch_lora_weights.safetensors").is_file()
    assert lines[0] == lines[1] and lines[0]["step"] == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.inputs": None}, r"DPO needs the input `rejected`. Set `data.inputs: \{rejected: aligned\}`"),
        ({"objective.chunks": {"frames": 1, "context": 1}}, "DPO compares whole clips"),
    ],
)
def test_a_recipe_that_does_not_suit_it_is_refused(new_recipe, pairs, keys, message):
    own = {key: value for key, value in (pairs | keys).items() if value is not None}
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(own, KEYS))


@pytest.mark.full
def test_it_learns_a_preference_that_shows_in_the_pixels(tmp_path):
    before, after = learn_preference.main(tmp_path)
    assert before <= 0.5 and after >= 0.85
