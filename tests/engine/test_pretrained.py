"""`save_pipeline`, in a loop that is not ours."""

import copy
import gc
import json
import time

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import compile_regions
from diffusers import WanPipeline
from peft import IA3Config, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from finetune import UserError, save_pipeline
from finetune.artifacts.export import shards
from finetune.parallel.workarounds import forget_accelerator
from tests.support.hub import stand_in_hub
from tests.support.ranks import rank, run_ranks
from tests.support.saved import (
    assert_computes,
    assert_pipeline_computes,
    impatient,
    load_denoiser,
    lora,
    nudge,
    prediction,
)
from tests.support.tiny import SHALLOW


@pytest.fixture
def accelerator():
    forget_accelerator()
    yield Accelerator(cpu=True)
    forget_accelerator()


def adapted(model, name="default", **options):
    model.add_adapter(lora(**options), name)
    return model


def several(model):
    for name, options in {"one": {}, "two": {"r": 2, "target_modules": ["to_q", "to_k"]}, "off": {}}.items():
        adapted(model, name, **options)
    model.set_adapters(["one", "two"], [0.5, 2.0])
    return model


def half_fused(model):
    adapted(model).fuse_lora()
    return model


def each_block(wrap):
    def change(model):
        adapted(model)
        for index, block in enumerate(model.blocks):
            model.blocks[index] = wrap(block)
        return model

    return change


def eager(module):
    return torch.compile(module, backend="eager")


MODELS = {
    "full": lambda model: model,
    "add_adapter": adapted,
    "get_peft_model": lambda model: get_peft_model(model, lora()),
    "rslora and patterns": lambda model: adapted(
        model, use_rslora=True, rank_pattern={"to_v": 2}, alpha_pattern={"to_q": 1}
    ),
    "biases": lambda model: get_peft_model(model, lora(lora_bias=True, bias="all")),
    "dora": lambda model: adapted(model, use_dora=True),
    "convolution": lambda model: adapted(model, target_modules=["patch_embedding"]),
    "modules_to_save": lambda model: get_peft_model(model, lora(target_modules=["to_q"], modules_to_save=["proj_out"])),
    "several": several,
    "already fused": half_fused,
    "compiled": lambda model: eager(get_peft_model(model, lora())),
    "compiled blocks": each_block(eager),
    "compiled regions": lambda model: compile_regions(adapted(model), backend="eager"),
    "checkpointed blocks": each_block(lambda block: eager(checkpoint_wrapper(block))),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_saved_pipeline_computes_what_the_live_model_does(accelerator, tiny_model, tmp_path, caplog, kind):
    torch.manual_seed(0)
    model = load_denoiser(tiny_model())
    config, model = model.config, nudge(MODELS[kind](model))
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    folder = save_pipeline(accelerator, model, tiny_model(), tmp_path / "out")
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with torch.compiler.set_stance("force_eager"):
        assert_computes(load_denoiser(folder), prediction(model, config), tiny_model())
    assert ("were not merged: off." in caplog.text) == (kind == "several")


def test_a_small_update_survives_a_bf16_base(accelerator, tiny_model, tmp_path):
    model = adapted(load_denoiser(tiny_model(), dtype=torch.bfloat16), lora_alpha=1e-4)
    layer = model.proj_out
    saved = load_denoiser(save_pipeline(accelerator, model, tiny_model(), tmp_path / "out"))
    update = 1e-4 / 4 * layer.lora_B.default.weight.float() @ layer.lora_A.default.weight.float()
    assert (saved.proj_out.weight - layer.base_layer.weight - update).norm() < 0.01 * update.norm()


def test_a_changed_layer_is_saved_once_the_config_states_it(accelerator, tiny_model, tmp_path):
    model = load_denoiser(tiny_model())
    patch, channels = model.config.patch_size, 2 * model.config.in_channels
    model.patch_embedding = nn.Conv3d(channels, model.patch_embedding.out_channels, patch, patch)
    with pytest.raises(UserError, match=r"patch_embedding\.weight is .* `register_to_config`"):
        save_pipeline(accelerator, model, tiny_model(), tmp_path / "out")
    model.register_to_config(in_channels=channels)
    saved = load_denoiser(save_pipeline(accelerator, model, tiny_model(), tmp_path / "out"))
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)


def fused_projections(model):
    model.fuse_qkv_projections()
    return model


def dora_and_lora(model):
    adapted(adapted(model, "one", use_dora=True), "two").set_adapters(["one", "two"])
    return model


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda model: get_peft_model(model, IA3Config(target_modules=["to_q"], feedforward_modules=[])), {}, "ia3"),
        (dora_and_lora, {}, "other adapters are active"),
        (fused_projections, {}, "to_qkv"),
        (lambda model: model.to("meta"), {}, "has no values"),
        (nn.Sequential, {}, "Pass the diffusers model inside"),
        (lambda model: model.state_dict(), {}, "is not a model"),
        (nudge, {"component": "unet"}, "has no unet"),
        (nudge, {"component": "vae"}, "is a AutoencoderKLWan"),
        (nudge, {"base": "no/such/folder"}, "`base`: the folder"),
    ],
)
def test_refusals_write_nothing(accelerator, tiny_model, tmp_path, change, options, words):
    with pytest.raises(UserError, match=words):
        arguments = {"base": tiny_model(), "output": tmp_path / "out"} | options
        save_pipeline(accelerator, change(load_denoiser(tiny_model())), **arguments)
    assert not any(tmp_path.iterdir())


def test_only_an_earlier_save_is_moved_and_nothing_is_lost(accelerator, tiny_model, tmp_path):
    model = load_denoiser(tiny_model())
    with pytest.raises(UserError, match="not one of reeltune's exports"):
        save_pipeline(accelerator, model, tiny_model(), tiny_model())
    expected = {}
    for name in ("out-saved", "out"):
        expected[name] = prediction(nudge(model), model.config)
        save_pipeline(accelerator, model, tiny_model(), tmp_path / "out")
    for name, value in expected.items():
        assert_pipeline_computes(tmp_path / name, value, tiny_model())


def test_a_base_on_the_hub_is_fetched_without_its_denoiser(accelerator, tiny_model, tmp_path, monkeypatch):
    model = nudge(load_denoiser(tiny_model()))
    with stand_in_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        hub.publish("makers/wan", tiny_model())
        folder = save_pipeline(accelerator, model, "makers/wan", tmp_path / "out")
    assert_pipeline_computes(folder, prediction(model, model.config), tiny_model())
    fetched = {name.split("/")[0] for name in hub.downloads if name.endswith(".safetensors")}
    assert fetched == {"text_encoder", "vae"}
    assert not any(path.is_symlink() for path in folder.rglob("*"))


@pytest.mark.parametrize("way", ["one call", "two calls", pytest.param("the output as base", marks=pytest.mark.full)])
def test_two_experts(accelerator, tiny_model, tmp_path, way):
    base, folder = tiny_model("wan22-a14b-t2v"), tmp_path / "out"
    models = {name: nudge(load_denoiser(base, name)) for name in ("transformer", "transformer_2")}
    if way == "one call":
        save_pipeline(accelerator, models, base, folder)
    else:
        save_pipeline(accelerator, models["transformer"], base, folder)
        second_base = base if way == "two calls" else folder
        save_pipeline(accelerator, models["transformer_2"], second_base, folder, component="transformer_2")
    saved = WanPipeline.from_pretrained(folder)
    for name, model in models.items():
        torch.testing.assert_close(getattr(saved, name).state_dict(), model.state_dict(), rtol=0, atol=0)


def own_loops(base, folder):
    """What each way of holding a model predicted, and what this rank saw of the folder as the call returned."""
    accelerator = Accelerator()
    device, found = accelerator.device, {}
    shards.SHARD_BYTES = 100_000

    def sharded(model, **options):
        mesh = torch.distributed.init_device_mesh(device.type, (accelerator.num_processes,))
        for block in model.blocks:
            fully_shard(block, mesh=mesh, **options)
        return fully_shard(model, mesh=mesh, **options)

    ways = {
        "ddp": lambda model: eager(accelerator.prepare(adapted(model))),
        "fsdp2 full": sharded,
        # A rank of 1 leaves some ranks without a row of A.
        "fsdp2 lora": lambda model: sharded(get_peft_model(model, lora(r=1))),
        "fsdp2 checkpointed": lambda model: sharded(each_block(checkpoint_wrapper)(model)),
    }
    for name, way in ways.items():
        torch.manual_seed(0)
        model = load_denoiser(base).to(device)
        config, model = model.config, nudge(way(model))
        wrappers = [type(module) for module in model.modules()]
        if device.type == "cuda":
            gc.collect()  # An earlier model that went in the middle would count as growth.
            torch.cuda.reset_peak_memory_stats()
        save_pipeline(accelerator, model, base, folder / name)
        if device.type == "cuda":
            growth = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            assert growth < sum(parameter.numel() for parameter in model.parameters())  # a quarter of its bytes
        seen = json.loads((folder / name / "export.json").read_text())["trained"]
        assert seen == ["transformer"] and [type(module) for module in model.modules()] == wrappers
        with torch.compiler.set_stance("force_eager"):
            found[name] = prediction(model, config, device)

    # A forward pass leaves the root's weights gathered, and rounded to bf16.
    model = nudge(load_denoiser(base).to(device))
    found["fsdp2 bf16"] = prediction(model, config, device)
    with torch.autocast(device.type, torch.bfloat16):
        sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)).unshard()
        save_pipeline(accelerator, model, base, folder / "fsdp2 bf16")

    with pytest.raises(UserError, match="not one of reeltune's exports"):
        save_pipeline(accelerator, model, base, folder)

    whole = nudge(load_denoiser(base))
    found["alone"] = found["late"] = prediction(whole, config)
    if accelerator.is_main_process:
        with impatient():
            save_pipeline(accelerator, whole, base, folder / "alone")
            with pytest.raises(UserError, match="Call it on all ranks"):
                save_pipeline(accelerator, model, base, folder / "never")
    accelerator.wait_for_everyone()
    time.sleep(0.3 * rank())
    save_pipeline(accelerator, model, base, folder / "late")
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "gpu"),
    [(2, False), pytest.param(3, False, marks=pytest.mark.full), pytest.param(2, True, marks=pytest.mark.gpu)],
)
def test_on_several_ranks(tiny_model, tmp_path, count, gpu):
    if gpu and torch.cuda.device_count() < count:
        pytest.skip("needs two GPUs")
    base = tiny_model() if gpu else tiny_model(SHALLOW)  # A GPU's peak is held against the whole model's size.
    found = run_ranks(own_loops, count, base, tmp_path, gpu=gpu)[0]
    assert {path.name for path in tmp_path.iterdir()} == found.keys()
    for name, expected in found.items():
        assert_computes(load_denoiser(tmp_path / name), expected, base, 2e-3 if gpu else 1e-5)
    assert_pipeline_computes(tmp_path / "fsdp2 lora", found["fsdp2 lora"], base, 2e-3 if gpu else 1e-5)
