"""The example family learns, and the modules that a family adds are sharded, checkpointed and exported."""

from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from examples import learn_actions, walks
from examples.action_family import ActionEncoder, ActionTransformer, ActionWan
from finetune import Recipe, Trainer, UserError, fit
from finetune.families.wan.family import Wan
from tests.support.media import write_clip
from tests.support.ranks import DDP, FSDP2, config, run_ranks
from tests.support.runs import FULL, LORA, assert_same_reports, assert_same_tensors, weights_of

pytestmark = pytest.mark.shallow

ADDED = "transformer/action_encoder."
# One step on each, after one on a single process. Every start resumes what another layout saved.
LAYOUTS = [(FSDP2, {}), (FSDP2, {"parallel.pipeline": 2}), (DDP, {}), (FSDP2, {"parallel.context": 2})]
STEPS = len(LAYOUTS) + 2


@pytest.fixture(scope="module")
def action_recipe(new_recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("actions")
    for index in range(3):
        write_clip(folder / f"{index}.mp4", seed=index, caption=f"waves {index}")
        (folder / f"{index}.json").write_text(f'{{"actions": {[[index, n / 8] for n in range(9)]}}}', encoding="utf-8")
    keys = {
        "model.family": "examples.action_family:ActionWan",
        "data.sources": [folder],
        "data.buckets": [{"frames": 9, "height": 32, "width": 32}],
        "data.extras": {"actions": "per_frame"},
        "train.steps": STEPS,
    }
    return lambda *overrides: new_recipe(keys, *overrides)


def added(weights):
    return {name.removeprefix(ADDED): value for name, value in weights.items() if name.startswith(ADDED)}


def on_each_layout(recipe):
    """The reports, and the share of an added weight that this rank holds under plain FSDP2."""
    reports, share = [], None
    for launch, keys in LAYOUTS:
        with config(launch), Trainer(recipe.with_overrides(keys)) as trainer:
            if (launch, keys) == (FSDP2, {}):
                weight = trainer.model.action_encoder.hidden.weight
                share = isinstance(weight, DTensor) and weight.to_local().numel() / weight.numel()
            reports.append(trainer.step())
    return reports, share


def predict(model, actions):
    source = torch.Generator().manual_seed(0)
    with torch.no_grad():
        return model(
            hidden_states=torch.randn(1, model.config.in_channels, 3, 4, 4, generator=source),
            timestep=torch.tensor([500.0]),
            encoder_hidden_states=torch.randn(1, 16, model.config.text_dim, generator=source),
            attention_kwargs={"actions": torch.full((1, 9, 2), actions)},
        ).sample


def reloaded(recipe):
    export = recipe.output_dir / "export"
    model = ActionTransformer.from_pretrained(recipe.model.path if recipe.lora else export, subfolder="transformer")
    if recipe.lora:
        pipeline = WanPipeline.from_pretrained(recipe.model.path, transformer=model)
        pipeline.load_lora_weights(export, weight_name="pytorch_lora_weights.safetensors")
    model.action_encoder = ActionEncoder(model.config.text_dim)
    (file,) = export.rglob("added_modules.safetensors")
    assert not model.load_state_dict(load_file(file), strict=False).unexpected_keys
    return model


@pytest.mark.slow
@pytest.mark.parametrize("keys", [LORA, pytest.param(FULL, marks=pytest.mark.full)], ids=["lora", "full"])
def test_added_modules_are_sharded_resumed_on_any_layout_and_exported(action_recipe, keys):
    recipe = action_recipe(keys)
    with Trainer(recipe) as trainer:
        first = trainer.step()
    (reports, share), (_, other_share) = run_ranks(on_each_layout, 2, recipe)
    assert share == other_share == 0.5

    with Trainer(action_recipe(keys)) as straight:
        start = added(weights_of(straight))
        expected, weights = [straight.step() for _ in range(STEPS)], added(weights_of(straight))
    assert len(weights) == 3
    assert all((weights[key] - start[key]).abs().max() > 1e-3 for key in start)
    with Trainer(recipe) as trainer:
        assert_same_reports([first, *reports, trainer.step()], expected)
        assert_same_tensors(added(weights_of(trainer)), weights)
        trainer.fit()
        model = reloaded(recipe)
        assert_close(model.action_encoder.state_dict(), added(weights_of(trainer)), rtol=0, atol=0)
        assert_close(predict(model, 1.0), predict(trainer.model, 1.0))
        assert not predict(model, 1.0).equal(predict(model, -1.0))


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.ci
def test_the_example_learns_to_move_a_shape_as_the_action_says(tmp_path):
    steered, unsteered = learn_actions.main(tmp_path)
    assert steered >= 0.9
    assert unsteered <= 0.4


def test_the_example_starts_as_the_pretrained_model_and_samples_without_actions(action_recipe):
    stock = Trainer(action_recipe({"model.family": "auto", "train.tuning": False})).step()
    recipe = action_recipe({"validation": {"prompts": ["waves"], "steps": 1}, "train.tuning": False})
    assert Trainer(recipe).step().losses == stock.losses
    assert (recipe.output_dir / "samples/step-000000/prompt-00.mp4").is_file()


def test_added_modules_train_in_fp32_beside_a_bf16_model(action_recipe):
    trainer = Trainer(action_recipe({"train.precision": "bf16", "train.batches_per_step": 1}))
    assert not trainer.step().skipped
    assert trainer.model.action_encoder.out.weight.dtype == torch.float32
    assert trainer.model.action_encoder.out.weight.any()


def test_the_example_asks_for_its_column(new_recipe):
    with pytest.raises(UserError, match="needs actions"):
        Trainer(new_recipe({"model.family": "examples.action_family:ActionWan"}))


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"proj_out": nn.Linear(2, 2)}, "needs a name that is free"),
        ({"blocks.0.gate": nn.Linear(2, 2)}, "has no dots"),
        ({"norm": nn.BatchNorm1d(2)}, "has a buffer or a tied weight, `num_batches_tracked`"),
        ({"twice": nn.Sequential(*2 * [nn.Linear(2, 2)])}, "has a buffer or a tied weight, `1.bias`"),
    ],
)
def test_a_module_that_could_not_be_saved_is_refused(action_recipe, monkeypatch, modules, message):
    monkeypatch.setattr(ActionWan, "added_modules", lambda *_: modules)
    with pytest.raises(UserError, match=message):
        Trainer(action_recipe())


def without_a_stage(recipe):
    ActionWan.pipeline_split = Wan.pipeline_split
    with pytest.raises(UserError) as refusal:
        Trainer(recipe)
    return str(refusal.value)


@pytest.mark.slow
def test_a_module_that_no_pipeline_stage_calls_is_refused(action_recipe):
    messages = run_ranks(without_a_stage, 2, action_recipe({"parallel.pipeline": 2}), env=FSDP2)
    assert all("belongs to no pipeline stage" in message for message in messages)


@pytest.mark.slow
@pytest.mark.full
def test_the_causal_miniature_follows_changing_actions_for_three_times_its_length(tmp_path):
    root = Path(__file__).parents[1]
    walks.write_walks(tmp_path / "clips")
    places = {"model.path": root / "finetune/demo/miniature", "data.sources": [tmp_path / "clips"]}
    places["data.cache_dir"] = tmp_path / "cache"
    for stage, start in (("teacher", None), ("causal", tmp_path / "teacher/export")):
        keys = places | {"output_dir": tmp_path / stage, "lora.init_from": start}
        fit(Recipe.load(root / f"examples/world/{stage}.yaml", keys))
    assert walks.score(tmp_path / "causal")[0] > 0.8
    assert walks.score(tmp_path / "causal", 4, extras={"actions": np.zeros((29, 2))})[0] == 0
