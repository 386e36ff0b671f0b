"""Every variant's export, loaded by the code on its own model card."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from diffusers.loaders import PeftAdapterMixin
from safetensors.torch import load_file

from finetune.artifacts.export import write_export
from finetune.artifacts.export.check import load_stock
from finetune.errors import UserError
from finetune.models.adapters import read_lora
from tests.support.exports import (
    assert_same,
    loaded_deltas,
    random_lora,
    run_snippet,
    setup,
    true_deltas,
    write_card_files,
)
from tests.support.tiny import VARIANTS
from tests.support.variants import Variant

FILE = "pytorch_lora_weights.safetensors"
# One for each way of loading a LoRA; the others are part of the whole matrix.
QUICK = ("wan21-i2v", "wan22-a14b-t2v", "ltx-t2v", "hunyuan-video", "hunyuan-video15", "flux")
EVERY = [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in VARIANTS]


def prepare(name, tiny_model, tmp_path, overrides=None):
    variant = Variant(name, tiny_model(name), overrides)
    bucket = dict(zip(("frames", "height", "width"), variant.size, strict=True))
    return variant, *setup(variant.folder, tmp_path, variant.overrides | {"data.buckets": [bucket]})


def load_by_card(folder, variant):
    """The pipeline as the card builds it. Its call is checked against the stock signature, and not run."""
    stock = variant.family.pipeline_class
    write_card_files(folder, variant)
    call, write = patch.object(stock, "__call__", autospec=True), patch("diffusers.utils.encode_video")
    with variant.contract.sampling(), call, write:
        return run_snippet(folder)["pipe"]


@pytest.mark.parametrize("name", EVERY)
def test_a_lora_of_every_linear_layer_loads_at_its_scale_and_reads_back(name, tiny_model, tmp_path):
    variant, recipe, family = prepare(name, tiny_model, tmp_path)
    trained = random_lora(family, lambda module: True)
    folder = write_export(tmp_path / "export", recipe, family, trained, step=1)
    pipe = load_by_card(folder, variant)
    for denoiser in family.denoisers:
        expected = true_deltas(trained[denoiser.name])
        assert_same(loaded_deltas(getattr(pipe, denoiser.name)), expected)
        assert_same({module: b @ a for module, (a, b) in read_lora(folder, family, denoiser).items()}, expected)


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.full) for name in VARIANTS])
def test_a_merged_pipeline_predicts_as_the_adapted_model(name, tiny_model, tmp_path):
    variant, recipe, family = prepare(name, tiny_model, tmp_path)
    trained = random_lora(family)
    pipe = load_by_card(write_export(tmp_path / "export", recipe, family, trained, step=1, format="merged"), variant)
    batch = variant.batch()
    for denoiser in family.denoisers:
        model = variant.denoiser(denoiser.name).requires_grad_(False)
        for module, delta in true_deltas(trained[denoiser.name]).items():
            model.get_submodule(module).weight += delta
        outputs = [variant.predict_streams(one, batch) for one in (getattr(pipe, denoiser.name), model)]
        torch.testing.assert_close(*outputs)


def test_two_experts_give_two_labelled_files(tiny_model, tmp_path):
    recipe, family = setup(tiny_model("wan22-a14b-t2v"), tmp_path)
    folder = write_export(tmp_path / "export", recipe, family, random_lora(family), step=1, format="comfyui")
    assert sorted(folder.rglob("*.safetensors")) == [folder / "high_noise" / FILE, folder / "low_noise" / FILE]


@pytest.mark.parametrize("format", ["diffusers", "merged"])
def test_one_expert_leaves_the_other_as_it_was(tiny_model, tmp_path, format):
    variant, recipe, family = prepare("wan22-a14b-t2v", tiny_model, tmp_path, {"model.experts": "low"})
    folder = write_export(tmp_path / "export", recipe, family, random_lora(family), step=1, format=format)
    pipe, batch = load_by_card(folder, variant), variant.batch()
    for name, same in (("transformer", True), ("transformer_2", False)):
        outputs = [variant.predict(model, batch) for model in (getattr(pipe, name), variant.denoiser(name))]
        assert torch.allclose(*outputs, atol=1e-6) is same


def test_a_denoiser_with_no_loader_of_its_own_loads_through_peft(tiny_model, tmp_path, monkeypatch):
    variant, recipe, family = prepare("wan21-t2v", tiny_model, tmp_path)
    monkeypatch.delattr("diffusers.loaders.WanLoraLoaderMixin.load_lora_weights")
    monkeypatch.delattr("diffusers.loaders.lora_base.LoraBaseMixin.load_lora_weights")
    monkeypatch.delattr(PeftAdapterMixin, "load_lora_adapter")
    trained = random_lora(family)
    pipe = load_by_card(write_export(tmp_path / "export", recipe, family, trained, step=1), variant)
    assert_same(loaded_deltas(pipe.transformer), true_deltas(trained["transformer"]))


def test_ltx_for_comfyui_loads_in_diffusers_too(tiny_model, tmp_path):
    variant, recipe, family = prepare("ltx-t2v", tiny_model, tmp_path)
    trained = random_lora(family)
    folder = write_export(tmp_path / "export", recipe, family, trained, step=1, format="comfyui")
    assert "diffusion_model.transformer_blocks.0.attn1.to_out.0.lora_A.weight" in load_file(folder / FILE)
    assert_same(loaded_deltas(load_by_card(folder, variant).transformer), true_deltas(trained["transformer"]))


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "in_diffusers"),
    [
        ("wan21-vace", "vace_blocks.1.proj_out", "diffusion_model.vace_blocks.1.after_proj", False),
        ("wan21-flf2v", "blocks.0.attn2.add_k_proj", "diffusion_model.blocks.0.cross_attn.k_img", True),
        ("skyreels-df", "blocks.1.attn2.to_out.0", "diffusion_model.blocks.1.cross_attn.o", True),
        ("flux", "transformer_blocks.0.attn.to_k", "transformer.transformer_blocks.0.attn.to_k", True),
        ("hunyuan-video15", "transformer_blocks.0.ff.net.2", "diffusion_model.double_blocks.0.img_mlp.2", False),
        ("cogvideox-2b", "transformer_blocks.1.attn1.to_v", "diffusion_model.blocks.1.v", False),
        ("cogvideox15-i2v", "transformer_blocks.0.ff.net.0.proj", "diffusion_model.blocks.0.ff_proj", False),
        (
            "cosmos1-t2v",
            "transformer_blocks.1.attn2.to_k",
            "diffusion_model.blocks.block1.blocks.1.block.attn.to_k.0",
            False,
        ),
        ("cosmos2-i2v", "transformer_blocks.1.attn1.to_out.0", "diffusion_model.blocks.1.self_attn.output_proj", False),
    ],
)
def test_the_other_models_that_comfyui_runs(tiny_model, tmp_path, name, ours, theirs, in_diffusers):
    recipe, family = setup(tiny_model(name), tmp_path)
    trained = random_lora(family)
    folder = write_export(tmp_path / "export", recipe, family, trained, step=1, format="comfyui")
    expected = true_deltas(trained["transformer"])
    torch.testing.assert_close(true_deltas(load_file(folder / FILE), 1)[theirs], expected[ours])
    assert_same({name: up @ down for name, (down, up) in read_lora(folder, family, "transformer").items()}, expected)
    assert ("```python" in (folder / "README.md").read_text()) == in_diffusers


def test_comfyui_is_refused_for_other_families(tiny_model, tmp_path):
    recipe, family = setup(tiny_model("cosmos25-t2v"), tmp_path)
    with pytest.raises(UserError, match="ComfyUI is not known to run this"):
        write_export(tmp_path / "export", recipe, family, random_lora(family), step=1, format="comfyui")
    assert not (tmp_path / "export").exists()


def test_hunyuan_for_comfyui_fuses_its_projections_exactly(tiny_model, tmp_path):
    variant, recipe, family = prepare("hunyuan-video", tiny_model, tmp_path)
    trained = random_lora(family, lambda name: name.startswith("transformer_blocks") and "to_k" not in name)
    folder = write_export(tmp_path / "export", recipe, family, trained, step=1, format="comfyui")
    assert len(load_file(folder / FILE)["diffusion_model.double_blocks.0.txt_attn_qkv.lora_A.weight"]) == 3 * 4
    assert_same(loaded_deltas(load_by_card(folder, variant).transformer), true_deltas(trained["transformer"]))


def test_hunyuan_layers_that_diffusers_misreads_are_for_comfyui_alone(tiny_model, tmp_path, caplog):
    recipe, family = setup(tiny_model("hunyuan-video"), tmp_path)
    trained = random_lora(family, lambda name: True)
    expected = true_deltas(trained["transformer"])
    folder = write_export(tmp_path / "export", recipe, family, trained, step=1, format="comfyui")
    assert "for ComfyUI alone" in caplog.text and "```python" not in (folder / "README.md").read_text()

    stored = true_deltas({k.removeprefix("diffusion_model."): v for k, v in load_file(folder / FILE).items()}, 1)
    parts = ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    scale, shift = expected["norm_out.linear"].chunk(2)
    wanted = {
        "single_blocks.0.linear1": torch.cat([expected[f"single_transformer_blocks.0.{part}"] for part in parts]),
        "final_layer.adaLN_modulation.1": torch.cat([shift, scale]),
        "time_in.in_layer": expected["time_text_embed.timestep_embedder.linear_1"],
    }
    assert_same({name: stored[name] for name in wanted}, wanted)

    adapters = read_lora(folder, family, "transformer")
    assert {len(down) for down, _ in adapters.values()} == {4}
    assert_same({name: up @ down for name, (down, up) in adapters.items()}, expected)


def test_at_the_released_width_diffusers_splits_hunyuan_s_single_blocks_as_we_fuse_them(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("hunyuan-video"), tmp_path / "model")
    config = model / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_attention_heads": 3072 // 16}))
    recipe, family = setup(model, tmp_path)
    trained = random_lora(family, lambda name: "transformer_blocks.0" in name)
    folder = write_export(tmp_path / "export", recipe, family, trained, step=1, format="comfyui")
    assert "```python" in (folder / "README.md").read_text()
    name = "single_transformer_blocks.0.attn.to_v"
    down, up = load_stock(folder, family, "transformer")[name]
    assert_same({name: up @ down}, true_deltas({k: v for k, v in trained["transformer"].items() if name in k}))
