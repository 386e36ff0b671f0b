"""LoRA files of LTX-2 and H3, judged by the stock loaders and by the layouts that their makers document."""

import pytest
import torch
from diffusers import LTX2Pipeline, MiniMaxH3ModularPipeline
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from finetune import UserError
from finetune.artifacts.export import write_export
from finetune.artifacts.export.lora import read_snapshot, write_snapshot
from finetune.artifacts.export.write import export_to
from finetune.models.adapters import read_lora
from finetune.weights.tensors import read_header
from tests.support.exports import assert_same, loaded_deltas, random_lora, setup, true_deltas

FILE = "pytorch_lora_weights.safetensors"
REFERENCES = {"model.task": "ref2v", "data.inputs": {"reference": "free"}}


def read_deltas(path, family):
    return {name: up @ down for name, (down, up) in read_lora(path, family, family.denoisers[0]).items()}


def stock_h3(folder, *denoisers):
    pipe = MiniMaxH3ModularPipeline.from_pretrained(folder)
    pipe.load_components(list(denoisers))
    return pipe


def export(model, folder, format, keys=(), wanted=lambda name: True):
    """The export of a random LoRA, its family, and how it changes each weight."""
    recipe, family = setup(model, folder, keys)
    trained = random_lora(family, wanted)
    written = write_export(folder / format, recipe, family, trained, step=1, format=format)
    return written, family, true_deltas(trained[family.denoisers[0].name])


def test_a_reference_lora_reaches_its_own_denoiser_and_no_other(tiny_model, tmp_path):
    folder, family, expected = export(tiny_model("h3"), tmp_path, "diffusers", REFERENCES)
    both = stock_h3(tiny_model("h3"), "transformer", "transformer_ref")
    both.load_lora_weights(folder, weight_name=FILE)
    assert_same(loaded_deltas(both.transformer_ref), expected)
    assert not loaded_deltas(both.transformer)
    assert_same(read_deltas(folder, family), expected)
    with pytest.raises(ValueError, match="does not hold a `transformer_ref`"):
        stock_h3(tiny_model("h3"), "transformer").load_lora_weights(folder, weight_name=FILE)


def test_a_snapshot_of_a_reference_lora_says_so_too(tiny_model, tmp_path):
    _, family = setup(tiny_model("h3"), tmp_path, REFERENCES)
    trained = random_lora(family)
    write_snapshot(tmp_path / "snapshot", family.denoisers, trained, 1.0)
    assert all(name.startswith("transformer_ref.") for name in load_file(tmp_path / "snapshot" / FILE))
    assert_close(read_snapshot(tmp_path / "snapshot", family.denoisers), trained)


@pytest.mark.parametrize("format", ["diffusers", "comfyui"])
def test_starting_from_the_other_denoisers_lora_is_never_silent(format, tiny_model, tmp_path, caplog):
    for_text, text, _ = export(tiny_model("h3"), tmp_path / "text", format)
    for_references, references, _ = export(tiny_model("h3"), tmp_path / "references", format, REFERENCES)
    with pytest.raises(UserError, match="made for H3's denoiser for references"):
        read_deltas(for_references, text)
    assert read_deltas(for_references, references) and "was trained with" not in caplog.text
    assert read_deltas(for_text, references) and "was trained with denoiser 'transformer'" in caplog.text


def test_a_file_for_both_denoisers_gives_each_its_own_lora_and_scale(tiny_model, tmp_path):
    families = [setup(tiny_model("h3"), tmp_path, keys)[1] for keys in ({}, REFERENCES)]
    trained = random_lora(families[0]) | random_lora(families[1], seed=1)
    alphas = {"transformer": 2, "transformer_ref": 12}
    MiniMaxH3ModularPipeline.save_lora_weights(
        tmp_path,
        **{f"{name}_lora_layers": tensors for name, tensors in trained.items()},
        **{f"{name}_lora_adapter_metadata": {"r": 4, "lora_alpha": alpha} for name, alpha in alphas.items()},
    )
    for family, (name, alpha) in zip(families, alphas.items(), strict=True):
        assert_same(read_deltas(tmp_path / FILE, family), true_deltas(trained[name], alpha / 4))


@pytest.mark.parametrize("without", ["nothing", "to_k"])
def test_h3_for_comfyui_stacks_qkv_and_swaps_the_halves_of_fc1(without, tiny_model, tmp_path):
    folder, family, expected = export(tiny_model("h3"), tmp_path, "comfyui", wanted=lambda name: without not in name)
    stored = true_deltas(load_file(folder / FILE), 1)
    for ours, theirs in (
        ("transformer_blocks.1", "blocks.1"),
        ("token_refiner.refiner_blocks.0", "token_refiner.blocks.0"),
    ):
        nothing = torch.zeros_like(expected[f"{ours}.attn.to_q"])
        qkv = torch.cat([expected.get(f"{ours}.attn.to_{part}", nothing) for part in "qkv"])
        value, gate = expected[f"{ours}.ff.net.0.proj"].chunk(2)
        assert_close(stored[f"diffusion_model.{theirs}.attn.qkv_proj"], qkv)
        assert_close(stored[f"diffusion_model.{theirs}.mlp.fc1"], torch.cat([gate, value]))
    pipe = stock_h3(tiny_model("h3"), "transformer")
    pipe.load_lora_weights(folder, weight_name=FILE)
    assert_same(loaded_deltas(pipe.transformer), expected)
    assert_same(read_deltas(folder, family), expected)
    assert {len(down) for down, _ in read_lora(folder, family, "transformer").values()} == {4}


def test_diffsynths_h3_loras_hold_qkv_head_by_head(tiny_model, tmp_path):
    _, family = setup(tiny_model("h3"), tmp_path)
    config, source = family.source.config("transformer"), torch.Generator().manual_seed(0)
    heads, size = config["num_attention_heads"], config["attention_head_dim"]
    down = torch.randn(4, config["hidden_size"], generator=source)
    ups = {part: torch.randn(heads * size, 4, generator=source) for part in "qkv"}
    up = torch.cat([ups[part][head * size : (head + 1) * size] for head in range(heads) for part in "qkv"])
    names = (f"blocks.0.attn.qkv_proj.lora_{side}.default.weight" for side in "AB")
    save_file(dict(zip(names, (down, up), strict=True)), tmp_path / FILE)
    expected = {f"transformer_blocks.0.attn.to_{part}": ups[part] @ down for part in "qkv"}
    assert_same(read_deltas(tmp_path / FILE, family), expected)


def test_an_alpha_in_an_h3_files_header_scales_it_as_in_diffusers(tiny_model, tmp_path):
    _, family = setup(tiny_model("h3"), tmp_path)
    tensors = {f"transformer.{name}": value for name, value in random_lora(family)["transformer"].items()}
    save_file(tensors, tmp_path / FILE, {"alpha": "1"})
    pipe = stock_h3(tiny_model("h3"), "transformer")
    pipe.load_lora_weights(tmp_path, weight_name=FILE)
    assert_same(read_deltas(tmp_path / FILE, family), loaded_deltas(pipe.transformer))
    save_file(tensors, tmp_path / "other.safetensors", {"alpha": "high"})
    with pytest.raises(UserError, match="alpha is not a number"):
        read_deltas(tmp_path / "other.safetensors", family)


@pytest.mark.parametrize("name", [pytest.param("ltx2", marks=pytest.mark.full), "ltx25"])
def test_every_layer_of_ltx2_for_comfyui_loads_in_diffusers_and_reads_back(name, tiny_model, tmp_path):
    folder, family, expected = export(tiny_model(name), tmp_path, "comfyui")
    stored = true_deltas(load_file(folder / FILE), 1)
    assert_close(stored["diffusion_model.audio_patchify_proj"], expected["audio_proj_in"])
    pipe = LTX2Pipeline.from_pretrained(tiny_model(name))
    pipe.load_lora_weights(folder, weight_name=FILE)
    assert_same(loaded_deltas(pipe.transformer), expected)
    assert_same(read_deltas(folder, family), expected)


@pytest.mark.parametrize("output", ["export", "one.safetensors"])
def test_an_in_context_lora_records_how_much_smaller_its_references_are(output, tiny_model, tmp_path, caplog):
    keys = {"data.inputs": {"control": "aligned"}}
    recipe, family = setup(tiny_model("ltx25"), tmp_path, keys | {"model.reference_downscale": 2})
    trained = random_lora(family, lambda name: name.endswith("0.attn1.to_q"))
    (path,) = export_to(tmp_path / output, recipe, family, trained, step=1, format="comfyui")
    assert read_header(path if path.is_file() else path / FILE).metadata["reference_downscale_factor"] == "2"
    read_deltas(path, setup(tiny_model("ltx25"), tmp_path, keys)[1])
    assert "trained with reference_downscale_factor '2', and this run has '1'" in caplog.text
