import gc
import json
import shutil
import threading
import weakref
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file

from finetune.artifacts.export import destination, lora, shards, write, write_export
from finetune.artifacts.export.check import ExportMismatch
from finetune.artifacts.export.lora import read_snapshot, save_lora, write_snapshot
from finetune.artifacts.export.shards import save_tensors
from finetune.errors import UserError
from tests.support.exports import assert_same, loaded_deltas, random_lora, run_snippet, setup, true_deltas

FILE = "pytorch_lora_weights.safetensors"


def is_query(name):
    return name.endswith("attn1.to_q")


@pytest.fixture
def run(tiny_model, tmp_path):
    recipe, family = setup(tiny_model(), tmp_path / "run")
    return recipe, family, random_lora(family, is_query)


@pytest.fixture
def full(tiny_model, tmp_path):
    return setup(tiny_model(), tmp_path / "run", {"lora": None})


@pytest.mark.parametrize("format", ["diffusers", "comfyui"])
def test_the_stock_loader_patches_exactly_the_trained_modules(run, tiny_model, tmp_path, format):
    recipe, family, _ = run
    trained = random_lora(family, lambda name: not name.endswith("to_k"))
    folder = write_export(tmp_path / "export", recipe, family, trained, step=5, format=format)
    pipe = WanPipeline.from_pretrained(tiny_model())
    for stored in (folder, load_file(folder / FILE)):  # the second has no metadata
        pipe.load_lora_weights(stored)
        assert_same(loaded_deltas(pipe.transformer), true_deltas(trained["transformer"]))
        pipe.unload_lora_weights()


def test_comfyui_names(run, tmp_path):
    recipe, family, _ = run
    folder = write_export(tmp_path / "export", recipe, family, random_lora(family), step=5, format="comfyui")
    names = set(load_file(folder / FILE))
    modules = [f"{attention}_attn.{part}" for attention in ("self", "cross") for part in "qkvo"] + ["ffn.0", "ffn.2"]
    assert names == {
        f"diffusion_model.blocks.{block}.{module}.lora_{side}.weight"
        for block in range(4)
        for module in modules
        for side in "AB"
    }


def test_merged_adds_the_same_delta_and_changes_nothing_else(run, tiny_model, tmp_path):
    merged = WanPipeline.from_pretrained(write_export(tmp_path / "export", *run, step=5, format="merged"))
    base = WanPipeline.from_pretrained(tiny_model())
    before, after = base.transformer.state_dict(), merged.transformer.state_dict()
    moved = {name.removesuffix(".weight"): after[name] - before[name] for name in before}
    assert_same({name: delta for name, delta in moved.items() if delta.any()}, true_deltas(run[2]["transformer"]))
    for name in ("vae", "text_encoder"):
        torch.testing.assert_close(getattr(merged, name).state_dict(), getattr(base, name).state_dict(), rtol=0, atol=0)


def test_a_partial_finetune_of_a_bf16_model_keeps_small_updates(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    path = model / "transformer/diffusion_pytorch_model.safetensors"
    base = {name: tensor.bfloat16() for name, tensor in load_file(path).items()}
    save_file(base, path)
    trained = {name: tensor.float() + 1e-6 for name, tensor in base.items() if name.startswith("blocks.1.")}
    folder = write_export(
        tmp_path / "export", *setup(model, tmp_path, {"lora": None}), {"transformer": trained}, step=1
    )
    stored = load_file(folder / path.relative_to(model))
    assert {name: tensor.dtype for name, tensor in stored.items()} == {k: v.dtype for k, v in (base | trained).items()}
    expected = {name: tensor.float() for name, tensor in (base | trained).items()}
    torch.testing.assert_close(WanPipeline.from_pretrained(folder).transformer.state_dict(), expected, rtol=0, atol=0)


def test_a_model_is_never_whole_in_memory(full, tmp_path, monkeypatch):
    recipe, family = full
    base, live, peak = family.weights("transformer"), weakref.WeakValueDictionary(), [0]

    class Lazy(dict):
        def __getitem__(self, name):
            tensor = base.read(name) + 1
            live[id(tensor)] = tensor
            peak[0] = max(peak[0], sum(held.nbytes for held in live.values()))
            return tensor

    monkeypatch.setattr(shards, "SHARD_BYTES", 60_000)
    folder = write_export(tmp_path / "export", recipe, family, {"transformer": Lazy.fromkeys(base.keys())}, step=1)
    loaded = WanTransformer3DModel.from_pretrained(folder / "transformer").state_dict()
    assert all(torch.equal(tensor, base.read(name) + 1) for name, tensor in loaded.items())
    assert peak[0] <= 2 * 60_000 < sum(tensor.nbytes for tensor in loaded.values()) / 4


@pytest.mark.parametrize(
    ("format", "place"),
    [("diffusers", "added_modules.safetensors"), ("merged", "transformer/added_modules.safetensors")],
)
def test_added_modules_are_exported_beside_the_stock_weights(run, tiny_model, tmp_path, format, place):
    added = {"actions.weight": torch.rand(3, 2), "actions.bias": torch.rand(3)}
    run[2]["transformer"] |= added
    folder = write_export(tmp_path / "export", *run, step=1, format=format)
    assert_same(load_file(folder / place), added)
    with patch.object(WanPipeline, "__call__", autospec=True):
        assert_same(run_snippet(folder)["added"][place], added)
    with pytest.raises(UserError, match="ComfyUI cannot run"):
        write_export(tmp_path / "other", *run, step=1, format="comfyui")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda adapters: {name: (a, b / 4) for name, (a, b) in adapters.items()}, "0.25 times the strength"),
        (lambda adapters: dict(list(adapters.items())[1:]), "1 of 4 trained modules are not patched"),
        (lambda adapters: adapters | {"proj_out": (torch.ones(4, 48), torch.ones(64, 4))}, "not trained are patched"),
    ],
)
def test_a_file_that_loads_wrongly_is_never_reported_as_written(run, tmp_path, monkeypatch, damage, words):
    monkeypatch.setattr(lora, "save_lora", lambda adapters, *rest: save_lora(damage(adapters), *rest))
    with pytest.raises(ExportMismatch, match=words):
        write_export(tmp_path / "out/export", *run, step=1)
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors: dict(list(tensors.items())[1:]),
        lambda tensors: {name: tensor.bfloat16().float() for name, tensor in tensors.items()},
    ],
)
def test_a_pipeline_that_loads_wrongly_is_never_reported_as_written(run, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(shards, "save_tensors", lambda tensors, path: save_tensors(damage(tensors), path))
    with pytest.raises(ExportMismatch):
        write_export(tmp_path / "out/export", *run, step=1, format="merged")
    assert not any((tmp_path / "out").iterdir())


def test_nothing_is_overwritten_silently(run, tmp_path, caplog):
    recipe, family, trained = run
    folder = tmp_path / "out/export"

    def export(trained=trained, **choice):
        write_export(folder, recipe, family, trained, **choice)
        return sorted(path.name for path in folder.parent.iterdir() if path != folder)

    assert export(step=5) == export(step=5) == []
    assert export(step=7) == ["export-step-000005"]
    assert "export-step-000005" in caplog.text
    assert export(step=7, ema=True)[-1] == "export-step-000007"
    assert export(step=7, format="comfyui")[-1] == "export-step-000007-ema"
    assert len(export(step=7)) == 4
    assert "export-step-000007-2" in export(random_lora(family, is_query, seed=1), step=7)  # another run's step 7
    (folder / "notes.txt").write_text("mine")
    export(random_lora(family, is_query, seed=1), step=7)
    assert (folder.parent / "export-step-000007-3/notes.txt").read_text() == "mine"
    assert json.loads((folder / "export.json").read_text())["step"] == 7


def test_only_an_empty_folder_or_our_own_is_used(run, tmp_path):
    folder = tmp_path / "mine"
    folder.mkdir()
    (folder / "export.json").write_text('{"version": 1}')
    with pytest.raises(UserError, match="not one of reeltune's exports"):
        write_export(folder, *run, step=1)
    (folder / "export.json").write_text('{"version": 2, "reeltune": "9.0"}')
    with pytest.raises(UserError, match="newer reeltune"):
        write_export(folder, *run, step=1)
    (folder / "export.json").unlink()
    assert {file.name for file in write_export(folder, *run, step=1).iterdir()} == {FILE, "README.md", "export.json"}


def test_a_failed_export_keeps_the_earlier_one_and_clears_what_a_killed_one_left(run, tmp_path, monkeypatch):
    folder = write_export(tmp_path / "out/export", *run, step=1)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    killed = folder.with_name(".0123.partial-export") / "new"
    killed.mkdir(parents=True)
    (killed / "1").touch()

    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(write, "write_card", full_disk)
    with pytest.raises(UserError, match="No space left"):
        write_export(folder, *run, step=2)
    assert list(folder.parent.iterdir()) == [folder]
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize("format", ["comfyui", "merged"])
def test_a_full_finetune_has_one_format(full, tmp_path, format):
    with pytest.raises(UserError, match="full finetune"):
        write_export(tmp_path / "export", *full, {}, step=1, format=format)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
@pytest.mark.parametrize("format", ["diffusers", "comfyui", "merged"])
def test_no_file_is_still_mapped_at_the_rename_which_windows_would_refuse(run, tmp_path, monkeypatch, format):
    mapped = []
    monkeypatch.setattr(destination, "place_export", lambda *_: mapped.append(Path("/proc/self/maps").read_text()))
    gc.disable()  # so that a collection cannot come just in time
    try:
        write_export(tmp_path / "export", *run, step=1, format=format)
    finally:
        gc.enable()
    assert [line for line in mapped[0].splitlines() if str(tmp_path) in line] == []


def test_exporting_draws_no_random_number(run, tmp_path):
    state = torch.get_rng_state()
    for format in ("diffusers", "merged"):
        write_export(tmp_path / format, *run, step=1, format=format)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_snapshot_from_a_thread_is_the_exported_file(run, tmp_path, monkeypatch):
    recipe, family, trained = run
    exported = write_export(tmp_path / "export", *run, step=3) / FILE
    folder, state = tmp_path / "snapshots/step-000003", torch.get_rng_state()
    monkeypatch.setattr(family, "build_denoiser", None)
    snapshot = (folder, family.denoisers, trained, recipe.lora.scale)
    thread = threading.Thread(target=write_snapshot, args=snapshot)
    thread.start()
    thread.join()
    assert list(folder.iterdir()) == [folder / FILE]
    assert (folder / FILE).read_bytes() == exported.read_bytes()
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(
        true_deltas(read_snapshot(folder, family.denoisers)["transformer"], 1), true_deltas(trained["transformer"])
    )

    write_snapshot(*snapshot)
    assert list(folder.parent.iterdir()) == [folder]
    trained["transformer"]["blocks.0.attn1.to_q.lora_A.weight"] += 1
    write_snapshot(*snapshot)
    assert (folder.with_name("earlier-step-000003") / FILE).read_bytes() == exported.read_bytes()
