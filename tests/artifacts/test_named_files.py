"""LoRA files with names of their own: where they go, what they say about themselves, and that they replace nothing."""

import errno
import json
import os

import pytest
import torch
from diffusers import WanPipeline
from safetensors import safe_open
from safetensors.torch import load_file

from finetune.artifacts.export import export_to, named
from finetune.errors import UserError
from finetune.models.adapters import read_lora
from tests.support.exports import assert_same, loaded_deltas, random_lora, setup, true_deltas
from tests.support.tiny import SHALLOW

EXPERTS = {"high_noise": "transformer", "low_noise": "transformer_2"}


def exporter(model, folder, overrides=()):
    recipe, family = setup(model, folder / "fox", overrides)
    trained = random_lora(family, lambda name: name.endswith("attn1.to_q"))

    def export(output, trained=trained, **options):
        return export_to(folder / output, recipe, family, trained, **{"step": 750} | options)

    export.family, export.trained = family, trained
    return export


@pytest.fixture
def export(tiny_model, tmp_path):
    return exporter(tiny_model(SHALLOW), tmp_path)


@pytest.fixture
def export_pair(tiny_model, tmp_path):
    sources = [{"path": "a", "caption_prefix": 'ohwx "狐"\t,'}, {"path": "b", "caption_prefix": "red coat, "}]
    sources.append({"path": "c", "caption_prefix": "a person, ", "role": "preserve"})
    return exporter(tiny_model("wan22-a14b-t2v"), tmp_path, {"data.sources": sources, "export.formats": "comfyui"})


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fill(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text(f"someone's {name}")
    return contents(folder)


def metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_two_experts_get_a_named_file_each_that_says_what_it_is(export_pair, tmp_path):
    paths = export_pair("out/x.safetensors")
    assert [path.name for path in paths] == ["x_high_noise.safetensors", "x_low_noise.safetensors"]
    assert sorted((tmp_path / "out").iterdir()) == paths
    for path, (label, denoiser) in zip(paths, EXPERTS.items(), strict=True):
        stored = load_file(path)
        up, down = (stored[f"diffusion_model.blocks.1.self_attn.q.lora_{half}.weight"] for half in "BA")
        torch.testing.assert_close(up @ down, true_deltas(export_pair.trained[denoiser])["blocks.1.attn1.to_q"])
        expected = {"base_model": "wan22-a14b-t2v", "rank": "4", "step": "750", "expert": label, "name": "fox"}
        expected |= dict.fromkeys(("trigger_words", "modelspec.trigger_phrase"), 'ohwx "狐"\t, red coat')
        assert metadata(path).items() >= expected.items()
        assert str(tmp_path.parent) not in json.dumps(metadata(path))


def test_a_pair_continues_by_its_folder_by_either_file_or_by_the_name_it_was_given(export_pair, tmp_path):
    paths = export_pair("out/x.safetensors")
    for reference in (tmp_path / "out", *paths, tmp_path / "out/x.safetensors"):
        for name, tensors in export_pair.trained.items():
            read = read_lora(reference, export_pair.family, name)
            assert_same({module: up @ down for module, (down, up) in read.items()}, true_deltas(tensors))


@pytest.mark.parametrize(("dtype", "kind"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("output", ["x.safetensors", "folder"])
def test_half_precision_is_the_trained_lora_rounded_once(export, tiny_model, output, dtype, kind):
    [path] = export(output, dtype=dtype)
    file = path if path.is_file() else path / "pytorch_lora_weights.safetensors"
    rounded = {
        name: (tensor * (4 if "lora_B" in name else 1)).to(kind)
        for name, tensor in export.trained["transformer"].items()
    }
    torch.testing.assert_close(load_file(file), {f"transformer.{k}": v for k, v in rounded.items()}, rtol=0, atol=0)
    pipe = WanPipeline.from_pretrained(tiny_model(SHALLOW))
    pipe.load_lora_weights(file.parent, weight_name=file.name)
    assert_same(loaded_deltas(pipe.transformer), true_deltas({k: v.float() for k, v in rounded.items()}, 1))


def test_values_outside_the_range_of_fp16_are_told_of(export, tmp_path, caplog):
    def scaled(factor):
        return {"transformer": {name: factor * one for name, one in export.trained["transformer"].items()}}

    with pytest.raises(UserError, match="fp16 cannot hold"):
        export("x.safetensors", scaled(1e6), dtype="fp16")
    assert not contents(tmp_path)
    export("x.safetensors", scaled(1e-6), dtype="bf16")
    assert "so small" not in caplog.text
    export("y.safetensors", scaled(1e-6), dtype="fp16")
    assert "so small that fp16 changes them" in caplog.text


def test_a_folder_of_loras_loses_nothing(export_pair, tmp_path, caplog):
    before = fill(tmp_path / "loras", "other.safetensors", "fox_000750_low_noise.safetensors", "README.md")
    first = export_pair("loras")
    assert [path.name for path in first] == [f"fox_000750-2_{label}.safetensors" for label in EXPERTS]
    assert "fox_000750_low_noise.safetensors is another file" in caplog.text
    assert export_pair("loras") == first  # the same bytes
    assert export_pair("loras", dtype="bf16")[0].name == "fox_000750-3_high_noise.safetensors"
    assert (
        export_pair("loras", format="diffusers", ema=True)[1].name == "fox_000750_ema_diffusers_low_noise.safetensors"
    )
    after = contents(tmp_path / "loras")
    assert after.items() >= before.items() and len(after) == len(before) + 6


@pytest.mark.parametrize("links", [True, False])
def test_a_named_file_replaces_no_other(export_pair, tmp_path, monkeypatch, links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    before = fill(tmp_path, "x_low_noise.safetensors")
    with pytest.raises(UserError, match=r"x_low_noise\.safetensors already exists"):
        export_pair("x.safetensors")
    assert contents(tmp_path) == before
    high, _ = export_pair("y.safetensors")
    whole = contents(tmp_path)
    high.unlink()  # as a kill between the two leaves it
    export_pair("y.safetensors")
    assert contents(tmp_path) == whole


def test_a_file_that_appears_during_the_export_stays(export, tmp_path, monkeypatch):
    monkeypatch.setattr(named, "flush", lambda file: fill(tmp_path, "x.safetensors"))
    with pytest.raises(UserError, match="failed"):
        export("x.safetensors")
    assert contents(tmp_path) == {"x.safetensors": b"someone's x.safetensors"}


@pytest.mark.parametrize(
    ("output", "holds", "written"),
    [
        ("models/loras", ["put_loras_here"], "fox_000750.safetensors"),
        ("loras/wan", ["theirs.safetensors"], "fox_000750.safetensors"),
        ("fox/loras", [], "fox_000750.safetensors"),
        ("loras/new", [], "pytorch_lora_weights.safetensors"),
        ("notes", ["a.txt"], None),
        ("transformer", ["config.json", "diffusion_pytorch_model.safetensors"], None),
        ("snapshot", ["pytorch_lora_weights.safetensors"], None),
    ],
)
def test_which_folders_take_named_files(export, tmp_path, output, holds, written):
    before = fill(tmp_path / output, *holds)
    if written is None:
        with pytest.raises(UserError, match="not one of reeltune's exports"):
            export(output)
    else:
        export(output)
    new = contents(tmp_path / output).keys() - before.keys()
    assert [name for name in new if name.endswith(".safetensors")] == ([written] if written else [])


def test_an_export_called_loras_is_not_moved_aside_once_it_holds_other_loras(export, tmp_path):
    export("loras")
    before = fill(tmp_path / "loras", "theirs.safetensors")
    assert export("loras", step=800) == [tmp_path / "loras/fox_000800.safetensors"]
    assert contents(tmp_path / "loras").items() >= before.items()


def test_only_named_files_follow_the_recipe(tiny_model, tmp_path):
    settings = {"export": {"name": "vixen", "formats": ["comfyui"], "dtype": "bf16"}}
    export = exporter(tiny_model(SHALLOW), tmp_path, settings)
    [file], [folder] = export("fox/loras"), export("folder")
    assert file.name == "vixen_000750.safetensors"
    for path, expected in (
        (file, ("diffusion_model", torch.bfloat16)),
        (next(folder.glob("*.safetensors")), ("transformer", torch.float32)),
    ):
        assert {(name.split(".")[0], tensor.dtype) for name, tensor in load_file(path).items()} == {expected}


def test_a_whole_pipeline_is_no_file_and_has_no_dtype(export, tmp_path):
    with pytest.raises(UserError, match="this export is a whole pipeline"):
        export("x.safetensors", format="merged")
    with pytest.raises(UserError, match="`--dtype` is for LoRA files"):
        export("merged", format="merged", dtype="bf16")
    with pytest.raises(UserError, match="no export dtype 'half'"):
        export("x.safetensors", dtype="half")
    assert not contents(tmp_path)


@pytest.mark.parametrize("name", ["../fox", "a:b", "fox.safetensors", "狐" * 70, ""])
def test_a_name_must_be_able_to_begin_a_file_s(tiny_model, tmp_path, name):
    with pytest.raises(UserError, match=r"`export\.name`"):
        setup(tiny_model(SHALLOW), tmp_path, {"export.name": name})
