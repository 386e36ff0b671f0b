"""Every way of saving from a Trainer's objects gives what it trained, or raises."""

import copy
import gc
import json
import weakref

import pytest
import torch
from diffusers import DiffusionPipeline, WanPipeline
from safetensors.torch import load_file
from torch import nn

from finetune import Trainer, UserError, save_pipeline
from tests.support.exports import assert_same, loaded_deltas, true_deltas
from tests.support.low_memory import shards_integers
from tests.support.ranks import DDP, FSDP2, HSDP, config, rank, run_ranks
from tests.support.runs import FULL, randomize_adapters, weights_of
from tests.support.saved import assert_computes, assert_pipeline_computes, impatient, load_denoiser, prediction
from tests.support.tiny import SHALLOW

pytestmark = pytest.mark.shallow

FILE = "pytorch_lora_weights.safetensors"
QUICK = {"train.batches_per_step": 2, "optimizer.lr": 1e-2}

WAYS = {
    "save_pipeline": lambda t, to: save_pipeline(t.accelerator, t.model, t.recipe.model.path, to),
    "pipeline": lambda t, to: t.pipeline().save_pretrained(to),
    "unwrap_model": lambda t, to: t.accelerator.unwrap_model(t.model).save_pretrained(to / "transformer"),
    "model": lambda t, to: t.model.save_pretrained(to / "transformer", max_shard_size="100KB"),
    "save_model": lambda t, to: t.accelerator.save_model(t.model, to / "transformer"),
    "adapter": lambda t, to: t.model.save_lora_adapter(to),
}


def trained(recipe):
    trainer = Trainer(recipe)
    randomize_adapters(trainer)
    trainer.step()
    trainer._failed = True  # nothing will resume it, so its close need not save
    return trainer


def ways_of(recipe):
    absent = {"adapter": recipe.lora is None, "pipeline": recipe.parallel.pipeline > 1}
    return [way for way in WAYS if not absent.get(way)]


def as_trained(base, weights, name="transformer"):
    """The model that a run's trained tensors stand for, computed with no code of the exporter."""
    model = load_denoiser(base, name)
    own = {key.removeprefix(f"{name}/"): value for key, value in weights.items() if key.startswith(f"{name}/")}
    state = model.state_dict()
    merged = {f"{module}.weight": state[f"{module}.weight"] + delta for module, delta in true_deltas(own, 3).items()}
    model.load_state_dict(merged or own, strict=False)
    return model


def assert_saved(folder, ways, expected, base, weights, tolerance=1e-5):
    for way in ways:
        if way == "adapter":
            model = load_denoiser(base)
            model.load_lora_adapter(folder / way, prefix=None, weight_name=FILE)
            own = {name.removeprefix("transformer/"): value for name, value in weights.items()}
            assert_same(loaded_deltas(model), true_deltas(own, 3))
        elif "pipeline" in way:
            assert_pipeline_computes(folder / way, expected, base, tolerance)
        else:
            assert_computes(load_denoiser(folder / way), expected, base, tolerance)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        pytest.param(FULL, marks=pytest.mark.full),
        {"memory.quantize": "int8", "memory.stream_blocks": True},
        pytest.param({"memory.quantize": "fp8"}, marks=pytest.mark.full),
        pytest.param({"memory.quantize": "nf4"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_in_one_process(new_recipe, tiny_model, tmp_path, keys):
    trainer = trained(new_recipe(QUICK, keys))
    before, random = copy.deepcopy(trainer.model.state_dict()), torch.get_rng_state()
    for way in set(ways_of(trainer.recipe)) - {"pipeline"}:
        WAYS[way](trainer, tmp_path / way)
    assert torch.equal(torch.get_rng_state(), random)
    WAYS["pipeline"](trainer, tmp_path / "pipeline")
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
    expected = prediction(trainer.model, trainer.model.config)
    assert_saved(tmp_path, ways_of(trainer.recipe), expected, tiny_model(SHALLOW), weights_of(trainer))
    accelerates = load_file(tmp_path / "save_model/transformer/model.safetensors")
    torch.testing.assert_close(accelerates, load_denoiser(tmp_path / "model").state_dict(), rtol=0, atol=0)


def test_saving_again_leaves_no_shard_that_would_be_loaded_instead(new_recipe, tiny_model, tmp_path):
    trainer = trained(new_recipe(QUICK))
    (tmp_path / "notes.txt").write_text("mine")
    first = prediction(trainer.model, trainer.model.config)
    trainer.model.save_pretrained(tmp_path, max_shard_size="100KB")
    trainer.model.save_pretrained(tmp_path, max_shard_size="100KB", variant="first")
    trainer.step()
    trainer.model.save_pretrained(tmp_path)
    assert_computes(load_denoiser(tmp_path, None), prediction(trainer.model, trainer.model.config), tiny_model(SHALLOW))
    assert_computes(load_denoiser(tmp_path, None, variant="first"), first, tiny_model(SHALLOW))
    others = {path.name for path in tmp_path.iterdir() if "first" not in path.name}
    assert others == {"notes.txt", "config.json", "diffusion_pytorch_model.safetensors"}


@pytest.mark.full
def test_other_file_formats_are_for_a_plain_model(new_recipe, tiny_model, tmp_path):
    trainer = trained(new_recipe(QUICK))
    for save in (trainer.model.save_pretrained, trainer.pipeline().save_pretrained):
        with pytest.raises(UserError, match="Leave out `safe_serialization`"):
            save(tmp_path, safe_serialization=False)
    with pytest.raises(UserError, match="Leave out `safe_serialization`"):
        trainer.accelerator.save_model(trainer.model, tmp_path, safe_serialization=False)
    assert not any(tmp_path.iterdir())

    trainer = trained(new_recipe(QUICK, FULL))
    trainer.pipeline().save_pretrained(tmp_path, safe_serialization=False)
    saved = load_denoiser(tmp_path, use_safetensors=False)
    assert_computes(saved, prediction(trainer.model, trainer.model.config), tiny_model(SHALLOW))
    with pytest.raises(UserError, match="Use `save_pretrained` for a full finetune"):
        trainer.model.save_lora_adapter(tmp_path)
    trainer.accelerator.save_model(nn.Linear(2, 2), tmp_path / "other")
    assert load_file(tmp_path / "other/model.safetensors").keys() == {"weight", "bias"}


def test_a_pipeline_is_freed_with_its_last_use(new_recipe):
    trainer = Trainer(new_recipe())
    gc.disable()
    try:
        pipeline = trainer.pipeline()
        assert isinstance(pipeline, WanPipeline)
        reference = weakref.ref(pipeline)
        del pipeline
        assert reference() is None
    finally:
        gc.enable()


def test_two_experts(new_recipe, tiny_model, tmp_path, caplog):
    base = tiny_model("wan22-a14b-t2v")
    trainer = trained(new_recipe(QUICK, variant="wan22-a14b-t2v"))
    save_pipeline(trainer.accelerator, trainer.models, base, tmp_path / "both")
    trainer.pipeline().save_pretrained(tmp_path / "pipeline")
    assert "has the base's" not in caplog.text
    for folder in ("both", "pipeline"):
        saved = WanPipeline.from_pretrained(tmp_path / folder)
        for name in trainer.models:
            expected = as_trained(base, weights_of(trainer), name)
            torch.testing.assert_close(getattr(saved, name).state_dict(), expected.state_dict())

    save_pipeline(trainer.accelerator, trainer.model, base, tmp_path / "one")
    assert "The run trains transformer_2 too" in caplog.text
    with pytest.raises(UserError, match="is the run's transformer_2, not its transformer"):
        save_pipeline(trainer.accelerator, trainer.models["transformer_2"], base, tmp_path / "wrong")


@pytest.mark.full
def test_an_untrained_expert_that_is_stored_quantised(new_recipe, tiny_model, tmp_path):
    keys = {"model.experts": "low", "memory.quantize": "int8"}
    pipeline = trained(new_recipe(QUICK, keys, variant="wan22-a14b-t2v")).pipeline()
    pipeline.save_pretrained(tmp_path)
    for name in ("transformer", "transformer_2"):
        live = getattr(pipeline, name)
        found = prediction(load_denoiser(tmp_path, name), live.config)
        torch.testing.assert_close(found, prediction(live, live.config))


def test_added_modules_are_saved_beside_and_named(new_recipe, tiny_model, tmp_path, caplog):
    trainer = trained(new_recipe(QUICK))
    trainer.model.add_module("actions", nn.Linear(2, 3))
    for way, save in WAYS.items():
        caplog.clear()
        save(trainer, tmp_path / way)
        (file,) = (tmp_path / way).rglob("added_modules.safetensors")
        assert_same(load_file(file), trainer.model.actions.state_dict(prefix="actions."))
        assert "does not load the modules that were added to the model (actions)" in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("variant", ["skyreels-df", "ltx-t2v", "hunyuan-video15", "cogvideox-2b", "flux"])
def test_other_families_save_what_they_export(new_recipe, tmp_path, variant):
    trainer = Trainer(new_recipe({"data.buckets": [{"frames": 1, "height": 64, "width": 64}]}, variant=variant))
    randomize_adapters(trainer)
    expected = DiffusionPipeline.from_pretrained(trainer.export(tmp_path / "export", format="merged"))
    for way in ("save_pipeline", "pipeline"):
        WAYS[way](trainer, tmp_path / way)
        found = DiffusionPipeline.from_pretrained(tmp_path / way)
        assert type(found.transformer) is type(expected.transformer)
        torch.testing.assert_close(found.transformer.state_dict(), expected.transformer.state_dict())
        configs = [json.loads((tmp_path / name / "transformer/config.json").read_text()) for name in (way, "export")]
        assert configs[0] == configs[1]


def save_every_way(cases, folder):
    """The trained tensors of each case. All ranks save, and then rank 0 alone; training goes on after both."""
    found = {}
    for name, (launch, recipe) in cases.items():
        with config(launch):
            trainer = trained(recipe)
            found[name] = weights_of(trainer)
            for way in ways_of(recipe):
                WAYS[way](trainer, folder / name / way)
                assert (way == "save_model" and rank()) or any((folder / name / way).glob("**/*.safetensors"))
            if launch == DDP:
                WAYS["pipeline"](trainer, folder / f"{name} rank {rank()}")
            if rank() == 0:
                save_alone(trainer, folder / f"{name} alone", sharded=launch != DDP)
            if recipe.parallel.pipeline > 1:
                with pytest.raises(UserError, match="only this rank's stage"):
                    trainer.accelerator.get_state_dict(trainer.model)
            assert not trainer.step().skipped
            trainer._failed = True
            trainer.close()
    return found


def save_alone(trainer, folder, sharded):
    with impatient():
        with pytest.raises(UserError, match="Call it on all ranks"):
            trainer.export(folder)
        for way in ways_of(trainer.recipe):
            if not sharded:
                WAYS[way](trainer, folder / way)
                continue
            with pytest.raises(UserError, match="Call it on all ranks"):
                WAYS[way](trainer, folder / way)
            assert not folder.exists()


LAYOUTS = {
    "fsdp2": (FSDP2, {}),
    "stages": (FSDP2, {"parallel.pipeline": 2}),
    "ddp": (DDP, {}),
    "fsdp2 full": (FSDP2, FULL),
    "offloaded": (FSDP2, {"parallel.cpu_offload": True}),
    "context": (FSDP2, {"parallel.context": 2}),
    "tensor": (FSDP2, FULL | {"parallel.tensor": 2}),
    "stages full": (FSDP2, FULL | {"parallel.pipeline": 2}),
    "ddp streamed": (DDP, {"memory.stream_blocks": True}),
    "hsdp": (HSDP, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "names", "gpu"),
    [
        (2, ["fsdp2"], False),
        pytest.param(2, list(LAYOUTS)[1:-1], False, marks=pytest.mark.full),
        pytest.param(4, ["hsdp", "tensor", "stages"], False, marks=pytest.mark.full),
        pytest.param(2, ["fsdp2", "offloaded", "ddp streamed"], True, marks=pytest.mark.gpu),
        pytest.param(2, ["stages", "tensor"], True, marks=[pytest.mark.gpu, pytest.mark.full]),
    ],
)
def test_on_several_ranks(new_recipe, tiny_model, tmp_path, count, names, gpu):
    if gpu and torch.cuda.device_count() < count:
        pytest.skip("needs two GPUs")
    base, cases = tiny_model(SHALLOW), {name: (LAYOUTS[name][0], new_recipe(QUICK, LAYOUTS[name][1])) for name in names}
    for name, weights in run_ranks(save_every_way, count, cases, tmp_path, gpu=gpu, timeout=800)[0].items():
        (launch, recipe), model = cases[name], as_trained(base, weights)
        expected = prediction(model, model.config)
        assert_saved(tmp_path / name, ways_of(recipe), expected, base, weights)
        if launch == DDP:
            assert_saved(tmp_path / f"{name} alone", ways_of(recipe), expected, base, weights)
            assert_pipeline_computes(tmp_path / f"{name} rank 1", expected, base)


def save_quantised(recipe, folder):
    trainer = trained(recipe)
    WAYS["model"](trainer, folder)
    return prediction(trainer.model, trainer.model.config)


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "nf4"])
@shards_integers
def test_quantised_shards(new_recipe, tiny_model, tmp_path, kind):
    expected = run_ranks(save_quantised, 2, new_recipe(QUICK, {"memory.quantize": kind}), tmp_path, env=FSDP2)[0]
    assert_computes(load_denoiser(tmp_path), expected, tiny_model(SHALLOW))
