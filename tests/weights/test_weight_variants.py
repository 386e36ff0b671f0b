"""Pipelines that have their weights only as `*.bf16.safetensors` or the like."""

import shutil

import pytest
import torch
from diffusers import WanPipeline

from finetune import UserError
from finetune.artifacts.export import write_export
from finetune.weights.source import ModelSource
from tests.support.exports import random_lora, setup, true_deltas
from tests.support.hub import stand_in_hub

MODELS = ("transformer", "text_encoder", "vae")


def save_variant(model, folder, variant, shard_size="5GB"):
    pipeline = WanPipeline.from_pretrained(model).to({"bf16": torch.bfloat16, "fp16": torch.float16}[variant])
    pipeline.save_pretrained(folder, variant=variant, max_shard_size=shard_size)
    return folder


def states(pipeline):
    return {name: getattr(pipeline, name).state_dict() for name in MODELS}


def loaded(path):
    source = ModelSource(str(path))
    return {name: source.load(name).state_dict() for name in MODELS}


@pytest.mark.parametrize(
    ("variant", "shard_size"), [("bf16", "5GB"), pytest.param("fp16", "20KB", marks=pytest.mark.full)]
)
def test_a_variant_loads_from_a_folder_and_from_the_hub(tiny_model, tmp_path, monkeypatch, variant, shard_size):
    folder = save_variant(tiny_model(), tmp_path / "model", variant, shard_size)
    expected = states(WanPipeline.from_pretrained(folder, variant=variant, dtype=torch.float32))
    torch.testing.assert_close(loaded(folder), expected, rtol=0, atol=0)
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("lab/video", folder)
        assert ModelSource("lab/video").variant("vae") == variant
        torch.testing.assert_close(loaded("lab/video"), expected, rtol=0, atol=0)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        torch.testing.assert_close(loaded("lab/video"), expected, rtol=0, atol=0)


def test_plain_weights_come_first_and_are_never_made_up_with_a_variant(tiny_model, tmp_path):
    folder = save_variant(tiny_model(), tmp_path / "model", "bf16", "100KB")
    WanPipeline.from_pretrained(tiny_model()).save_pretrained(tmp_path / "plain", max_shard_size="100KB")
    shutil.copytree(tmp_path / "plain", folder, dirs_exist_ok=True)
    source = ModelSource(str(folder))
    first, *others = source.weight_files("transformer")
    assert source.variant("transformer") is None and set(source.weights("transformer").elements()) == {"F32"}
    first.unlink()
    with pytest.raises(UserError, match=f"lacks transformer/{first.name}"):
        source.weights("transformer")
    for file in others:  # which leaves their index, as a download of all configs and one variant does
        file.unlink()
    assert set(source.weights("transformer").elements()) == {"BF16"}
    index = folder / "transformer/diffusion_pytorch_model.safetensors.index.bf16.json"
    index.rename(index.with_name("diffusion_pytorch_model.safetensors.bf16.index.json"))  # as older diffusers wrote it
    assert set(source.weights("transformer").elements()) == {"BF16"}


@pytest.mark.parametrize("format", ["merged", "full"])
def test_a_whole_export_of_a_variant_loads_in_stock_diffusers_without_one(tiny_model, tmp_path, format):
    folder = save_variant(tiny_model(), tmp_path / "model", "bf16", "20KB" if format == "full" else "5GB")
    expected = states(WanPipeline.from_pretrained(folder, variant="bf16", dtype=torch.float32))
    recipe, family = setup(folder, tmp_path, {"lora": None} if format == "full" else {})
    trained = random_lora(family)
    deltas = true_deltas(trained["transformer"])
    changed = {f"{name}.weight": expected["transformer"][f"{name}.weight"] + delta for name, delta in deltas.items()}
    if format == "full":
        trained, format = {"transformer": changed}, "diffusers"
    export = write_export(tmp_path / "export", recipe, family, trained, step=1, format=format)
    assert not list(export.rglob("*bf16*"))
    expected["transformer"] |= changed
    torch.testing.assert_close(states(WanPipeline.from_pretrained(export, dtype=torch.float32)), expected)
