"""`model.helpers`, against a base model into which they have been merged."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune import Trainer, UserError, save_pipeline
from finetune.cli import main
from finetune.cli.plan_start import plan_start
from finetune.cli.plan_text import Plan
from finetune.engine.resolve import resolve
from finetune.models import compiling
from finetune.sampling import compare
from tests.support.compilers import as_traced, compile_with
from tests.support.exports import assert_same, true_deltas
from tests.support.helpers import merged_model, write_helper
from tests.support.ranks import DDP, FSDP2, config, run_ranks
from tests.support.runs import (
    FULL,
    MIXED_BUCKETS,
    WELL_CONDITIONED,
    assert_same_reports,
    assert_same_run,
    observe,
    randomize_adapters,
    weights_of,
)

pytestmark = pytest.mark.shallow

TRAINING, SAMPLES = "model.helpers.training", "model.helpers.samples"
QUICK = WELL_CONDITIONED | {"train.batches_per_step": 1}
VIDEO = {"validation.steps": 2, "validation.frames": 5, "validation.height": 32, "validation.width": 32}
EXPERTS = "wan22-a14b-t2v"
FAMILIES = [EXPERTS, "skyreels-df", "ltx-t2v", "ltx25", "h3", "hunyuan-video", "hunyuan-video15", "cogvideox-5b"]
FAMILIES += ["cosmos1-t2v", "cosmos2-i2v", "cosmos25-t2v", "flux"]


def full(*values, **options):
    return pytest.param(*values, marks=pytest.mark.full, **options)


@pytest.fixture(scope="module")
def helper(new_recipe, tmp_path_factory):
    """Of every linear layer but those of the first block, so that the blocks differ."""
    return write_helper(new_recipe(), tmp_path_factory.mktemp("helper"), lambda name: "blocks.0." not in name)


@pytest.fixture(scope="module")
def helped(helper):
    return {"path": helper[0], "strength": 0.5}


@pytest.fixture(scope="module")
def merged(new_recipe, helper, tmp_path_factory):
    return {"model.path": merged_model(new_recipe(), tmp_path_factory.mktemp("merged") / "model", (helper[1], 0.5))}


def same_frames(found, expected):
    return np.abs(np.asarray(found, int) - np.asarray(expected, int)).max() <= 1


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param({"train.activation_checkpointing": "attention"}, id="lora"),
        full(FULL | {"model.trainable": ["ffn"], "train.activation_checkpointing": "full"}, id="full"),
        full({"train.tuning": False}, id="stock"),
        full({"memory.stream_blocks": True, "memory.offload_activations": True}, id="offloaded"),
        full({"method": {"name": "dmd", "student_every": 2}}, id="dmd"),
    ],
)
def test_training_through_a_helper_is_training_the_merged_model(new_recipe, helped, merged, keys):
    keys = keys if "lora" in keys else QUICK | keys
    assert_same_run([observe(new_recipe(keys, {TRAINING: helped}), 2)], observe(new_recipe(keys, merged), 2))


@pytest.mark.full
@pytest.mark.parametrize("variant", FAMILIES)
def test_every_family_takes_helpers(new_recipe, variant, tmp_path):
    family = resolve(new_recipe({"data.buckets": None}, variant=variant))[1]
    frames = family.geometry.longest_length(9)
    keys = {"data.buckets": [{"frames": frames, "height": 32, "width": 32}], "objective.guidance": 1}
    plain = new_recipe(keys, {"train.batches_per_step": 1, "data.max_skipped": 1.0}, variant=variant)
    one, first = write_helper(plain, tmp_path / "one")
    other, second = write_helper(plain, tmp_path / "other", lambda name: "1." in name, seed=1)
    model = merged_model(plain, tmp_path / "model", (first, 0.2), (second, -0.1))
    helpers = [{"path": one, "strength": 0.2}, {"path": other, "strength": -0.1}]
    found = observe(plain.with_overrides({TRAINING: helpers}), 2).reports
    expected = observe(plain.with_overrides({"model.path": model, "output_dir": tmp_path / "run"}), 2).reports
    assert_same_reports(found, expected)


@pytest.mark.full
def test_compiled_blocks_keep_each_its_own_helper(new_recipe, helped, merged, monkeypatch):
    monkeypatch.setattr(compiling, "compiler_fault", lambda device: None)
    monkeypatch.setattr(torch, "compile", compile_with(as_traced, as_traced))
    keys = QUICK | {"data.buckets": MIXED_BUCKETS[1:2], "train.activation_checkpointing": "full"}
    found = observe(new_recipe(keys, {TRAINING: helped, "train.compile": True}), 2)
    assert_same_run([found], observe(new_recipe(keys, merged), 2))


@pytest.mark.full
def test_a_quantised_model_takes_helpers(new_recipe, helped, merged):
    """The helper is not quantised, so the match is only as near as int8 leaves it."""
    keys = QUICK | {"memory.quantize": "int8"}
    found, exact, plain = (
        observe(new_recipe(*layers), 1).reports[0].loss
        for layers in ([keys, {TRAINING: helped}], [QUICK, merged], [keys])
    )
    assert abs(found - exact) < 0.1 * abs(plain - exact)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{}, {"memory.stream_blocks": True, "memory.offload_activations": True}])
def test_on_a_gpu_only_the_training_helper_lies_on_the_device(new_recipe, helped, merged, keys):
    trainer = Trainer(new_recipe(QUICK, VIDEO, keys, {TRAINING: helped, SAMPLES: helped}))
    run = trainer._live.run
    assert all(down.is_cuda for down, _ in run.roles.models["transformer"]["student"].helper.values())
    frames, loss = trainer.generate("waves").frames, trainer.step().loss
    assert not any(down.is_cuda for down, _ in run.sample_helpers["transformer"].values())
    expected = Trainer(new_recipe(QUICK, VIDEO, keys, merged))
    assert same_frames(frames, expected.generate("waves").frames)
    assert loss == pytest.approx(expected.step().loss, rel=1e-4)


def sampled_and_observed(recipe):
    def sample(trainer, facts):
        if recipe.parallel.pipeline == 1:
            facts["frames"] = trainer.generate("waves").frames

    return observe(recipe, 2, sample)


def in_each_layout(cases):
    results = []
    for environment, recipe in cases:
        with config(environment):
            results.append(sampled_and_observed(recipe))
    return results


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("keys", [WELL_CONDITIONED, FULL | {"model.trainable": ["ffn"]}], ids=["lora", "full"])
def test_two_ranks_equal_the_merged_model_in_one_process(new_recipe, helped, merged, keys):
    layouts = [(DDP, {}), (FSDP2, {"parallel.context": 1}), (FSDP2, {"parallel.context": 2})]
    layouts += [(FSDP2, {"parallel.pipeline": 2}), (FSDP2, {"parallel.cpu_offload": True})]
    layouts += [(FSDP2, {"parallel.tensor": 2})] * ("lora" in keys)
    both = {TRAINING: helped, SAMPLES: helped}
    ranks = run_ranks(in_each_layout, 2, [(env, new_recipe(keys, VIDEO, both, own)) for env, own in layouts])
    expected = sampled_and_observed(new_recipe(keys, VIDEO, merged))
    for found in zip(*ranks, strict=True):
        assert_same_run(found, expected)
        assert all(same_frames(frames, expected.facts["frames"]) for frames in found[0].facts.values())


def files_of(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.safetensors")}


@pytest.mark.parametrize("kind", [QUICK, full(FULL)], ids=["lora", "full"])
def test_a_sampling_helper_changes_the_samples_and_leaves_the_export_bit_equal(new_recipe, helped, kind):
    exports, videos = [], []
    for keys in ({}, {SAMPLES: helped}):
        recipe = new_recipe(kind, VIDEO, keys, {"train.steps": 2, "validation.prompts": ["waves"]})
        Trainer(recipe).fit()
        exports.append(files_of(recipe.output_dir / "export"))
        videos.append((recipe.output_dir / "samples/step-000002/prompt-00.mp4").read_bytes())
    assert exports[0] and exports[0] == exports[1]
    assert videos[0] != videos[1]
    card = (recipe.output_dir / "export/README.md").read_text()
    assert f"`{helped['path'].name}` at strength 0.5 on top" in card and str(helped["path"]) not in card


@pytest.mark.parametrize("kind", [QUICK, full(FULL)], ids=["lora", "full"])
def test_no_export_holds_a_helpers_weights(new_recipe, helped, kind, tmp_path):
    trainer = Trainer(new_recipe(kind, {TRAINING: helped, SAMPLES: helped}))
    randomize_adapters(trainer)
    trainer.step()
    trained = {name.removeprefix("transformer/"): value for name, value in weights_of(trainer).items()}
    expected = load_file(f"{trainer.recipe.model.path}/transformer/diffusion_pytorch_model.safetensors")
    if lora := trainer.recipe.lora:
        for layer, delta in true_deltas(trained, lora.scale).items():
            expected[f"{layer}.weight"] = expected[f"{layer}.weight"] + delta
        (stored,) = (load_file(file) for file in trainer.export().glob("*.safetensors"))
        stored = {name.removeprefix("transformer."): value for name, value in stored.items()}
        assert_same(true_deltas(stored, 1.0), true_deltas(trained, lora.scale))
        assert stored.keys() == trained.keys()
    else:
        expected |= trained

    export = trainer.export(tmp_path / "whole", format="merged" if lora else None)
    trainer.model.save_pretrained(tmp_path / "live/transformer")
    save_pipeline(trainer.accelerator, trainer.model, trainer.recipe.model.path, tmp_path / "pipeline")
    for folder in (export, tmp_path / "live", tmp_path / "pipeline"):
        (file,) = (folder / "transformer").glob("*.safetensors")
        assert_same(load_file(file), expected)
    assert not [name for name in (*trainer.model.state_dict(), *trainer._live.run.roles.tensors()) if "helper" in name]
    assert "at strength 0.5, which this export neither holds" in (export / "README.md").read_text()


def test_samples_have_the_sampling_helper_and_not_the_training_one(new_recipe, helper, helped, merged, monkeypatch):
    recipe = new_recipe(QUICK, VIDEO, {TRAINING: helper[0], SAMPLES: helped})
    with Trainer(recipe) as trainer:
        live = trainer.generate("waves").frames
        trainer.step()
    assert same_frames(live, Trainer(new_recipe(QUICK, VIDEO, merged)).generate("waves").frames)

    written = []
    monkeypatch.setattr(compare, "write_video", lambda path, frames, *_, **__: written.append(frames))
    for flags in ([], ["--no-helpers"]):
        main(["sample", str(recipe.output_dir), "--prompt", "waves", "--strength", "0", *flags])
    assert same_frames(written[0], live) and not same_frames(written[-1], live)
    settings = json.loads((recipe.output_dir / "samples/compare-001/settings.json").read_text())
    assert settings["videos"][0]["helpers"][0]["strength"] == 0.5


@pytest.mark.full
def test_each_expert_samples_with_its_own_helper_though_only_one_trains(new_recipe, tmp_path):
    plain = new_recipe(VIDEO, {"model.experts": "low", "validation.steps": 4}, variant=EXPERTS)
    folder, changes = write_helper(plain, tmp_path / "helper")
    high, low = ({name: changes[name]} for name in ("transformer", "transformer_2"))
    model = merged_model(plain, tmp_path / "model", (high, 0.8), (low, 0.3))
    helpers = [{"path": folder, "strength": 0.3}]
    helpers += [{"path": folder / "high_noise/helper.safetensors", "strength": 0.5, "experts": "high"}]
    found = Trainer(plain.with_overrides({SAMPLES: helpers})).generate("waves").frames
    expected = Trainer(plain.with_overrides({"model.path": model, "output_dir": tmp_path / "run"})).generate("waves")
    assert same_frames(found, expected.frames)

    with pytest.raises(UserError, match=r"is one LoRA.*`model.helpers.samples.0.experts`"):
        Trainer(plain.with_overrides({SAMPLES: helpers[1]["path"]}))
    with pytest.raises(UserError, match="high-noise expert, which this run does not train"):
        Trainer(plain.with_overrides({TRAINING: helpers[1]}))


def test_a_training_helper_is_part_of_the_run_and_a_sampling_helper_is_not(new_recipe, helper, helped, tmp_path):
    recipe = new_recipe(QUICK, {TRAINING: helped})
    with Trainer(recipe) as trainer:
        trainer.step()
    other, _ = write_helper(new_recipe(), tmp_path / "other", seed=1)
    for changed in (None, [{"path": other, "strength": 0.5}], [helper[0]]):
        with pytest.raises(UserError, match=r"`model\.helpers\.training` cannot change in a run"):
            Trainer(recipe.with_overrides({TRAINING: changed}))

    # The same LoRA at the same strength, as kohya's scripts write it.
    kohya = {}
    for name, value in load_file(helper[0] / "helper.safetensors").items():
        layer, half = name.removeprefix("transformer.").removesuffix(".weight").split(".lora_")
        layer = f"lora_unet_{layer.replace('.', '_')}"
        kohya |= {f"{layer}.lora_{'down' if half == 'A' else 'up'}.weight": value, f"{layer}.alpha": torch.tensor(2.0)}
    save_file(kohya, tmp_path / "moved.safetensors")
    assert Trainer(recipe.with_overrides({TRAINING: [tmp_path / "moved.safetensors"], SAMPLES: other})).completed_steps


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{SAMPLES}=/nowhere/turbo.safetensors"], r"`model.helpers.samples.0.path`: /nowhere.* does not exist"),
        ([f"{TRAINING}={{model}}/vae"], r"`model.helpers.training`: .* holds no LoRA"),
        ([f"{SAMPLES}={{model}}", f"{SAMPLES}.0.experts=low"], r"`model.helpers.samples.0.experts` is for two experts"),
        ([f"{SAMPLES}=a", f"{SAMPLES}.0.scale=2"], r"`model.helpers.samples.0.scale` is not a recipe key"),
    ],
)
def test_plan_refuses_a_helper_that_cannot_work(new_recipe, overrides, message):
    recipe = new_recipe()
    with pytest.raises(UserError, match=message):
        plan_start(recipe.with_overrides([one.format(model=recipe.model.path) for one in overrides]), None, ddp=False)


def test_plan_names_the_helpers(new_recipe, helped):
    text = Plan(plan_start(new_recipe({SAMPLES: helped}), None, ddp=False)).as_text()
    assert f"Helpers   {helped['path']} in samples, at strength 0.5\n" in text
