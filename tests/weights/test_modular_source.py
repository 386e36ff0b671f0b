"""Pipelines that have only a `modular_model_index.json`."""

import json
import shutil

import pytest
import torch

from finetune import UserError
from finetune.artifacts.base_model import check_base
from finetune.families.downloads import pending_download
from finetune.weights.source import ModelSource
from tests.support.exports import setup
from tests.support.hub import stand_in_hub
from tests.support.variants import CPU

INDEX = "modular_model_index.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"
REFERENCES = {"model.task": "ref2v", "data.inputs": {"reference": "free"}}


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("h3"), tmp_path / "model")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        yield hub


def point(folder, name, repository, **place):
    index = json.loads((folder / INDEX).read_text())
    index[name][2] |= {"pretrained_model_name_or_path": str(repository), **place}
    (folder / INDEX).write_text(json.dumps(index))


def weights_fetched(hub):
    return {file for file in hub.downloads if file.endswith(".safetensors")}


def assert_reads(source, name, folder):
    assert source.weight_files(name)[0].read_bytes() == (folder / WEIGHTS).read_bytes()


def test_a_pipelines_own_folders_win_over_what_its_index_names(copy, hub):
    point(copy, "transformer", "nobody/nothing")
    hub.publish("me/copy", copy)
    assert ModelSource(str(copy)).location("transformer") == copy / "transformer"
    assert_reads(ModelSource("me/copy"), "transformer", copy / "transformer")


@pytest.mark.parametrize(("keys", "denoiser"), [({}, "transformer"), (REFERENCES, "transformer_ref")])
def test_only_the_denoiser_of_the_task_is_counted_and_downloaded(keys, denoiser, copy, hub, tmp_path):
    hub.publish("me/h3", copy)
    recipe, family = setup("me/h3", tmp_path, keys | {"lora": None})
    needed = pending_download(recipe, family).needed
    assert not weights_fetched(hub)
    family.pipeline({}, CPU)
    fetched = weights_fetched(hub)
    assert {file.partition("/")[0] for file in fetched} == {denoiser, "vae", "audio_vae", "text_encoder"}
    assert needed == sum((copy / file).stat().st_size for file in fetched)


@pytest.mark.parametrize("subfolder", ["", "parts/audio"])
def test_a_component_comes_from_the_repository_and_revision_of_its_entry(subfolder, copy, hub, tmp_path, monkeypatch):
    moved = shutil.move(copy / "audio_vae", tmp_path / "other" / subfolder)
    hub.publish("lab/sound", tmp_path / "other", tag="v1")
    hub.repositories["lab/sound"].files = {"README.md": b"The main branch has moved on."}
    point(copy, "audio_vae", "lab/sound", subfolder=subfolder, revision="v1")
    recipe, family = setup(copy, tmp_path)
    assert pending_download(recipe, family).needed == (moved / WEIGHTS).stat().st_size
    assert not weights_fetched(hub)
    assert_reads(family.source, "audio_vae", moved)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert isinstance(ModelSource(str(copy)).load("audio_vae"), torch.nn.Module)


def test_a_run_notices_that_another_repository_has_new_weights(copy, hub, tmp_path):
    other = shutil.move(copy / "transformer", tmp_path / "other")
    point(copy, "transformer", "lab/denoiser", subfolder="")
    hub.publish("lab/denoiser", other)
    hub.publish("me/h3", copy)
    known = check_base(setup("me/h3", tmp_path)[1], ["transformer"], {}, "")
    shutil.copyfile(copy / "transformer_ref" / WEIGHTS, other / WEIGHTS)
    hub.publish("lab/denoiser", other)
    with pytest.raises(UserError, match="its weights differ"):
        check_base(setup("me/h3", tmp_path)[1], ["transformer"], known, "")


def test_another_components_folder_never_stands_in(copy, tmp_path):
    moved = shutil.move(copy / "transformer_ref", tmp_path / "other/transformer")
    point(copy, "transformer_ref", tmp_path / "other", subfolder="transformer")
    assert_reads(ModelSource(str(copy)), "transformer_ref", moved)


@pytest.mark.parametrize(
    ("repository", "place", "words"),
    [
        ("nobody/nothing", {}, "names nobody/nothing/vae for it.*nor a model on the Hub"),
        ("/no/such/folder", {}, "neither a folder nor a Hub id"),
        ("lab/empty", {}, "no such folder"),
        ("lab/empty", {"subfolder": "../vae"}, "outside the pipeline"),
        ("lab/empty", {"revision": 3}, "no valid place"),
    ],
)
def test_an_entry_that_leads_nowhere_is_an_error(repository, place, words, copy, hub, tmp_path):
    hub.publish("lab/empty", copy / "scheduler")
    shutil.rmtree(copy / "vae")
    point(copy, "vae", repository, **place)
    with pytest.raises(UserError, match=words):
        setup(copy, tmp_path)


def test_an_index_on_the_hub_names_no_folder_of_this_machine(copy, hub, tmp_path):
    shutil.rmtree(copy / "vae")  # its entry names the folder that the copy was made of
    assert ModelSource(str(copy)).config("vae")
    hub.publish("me/h3", copy)
    with pytest.raises(UserError, match="no Hub id"):
        ModelSource("me/h3").config("vae")


@pytest.mark.parametrize("file", [f"audio_vae/{WEIGHTS}", "tokenizer/tokenizer.json"])
def test_a_part_that_fails_to_load_is_an_error(file, copy, tmp_path):
    (copy / file).write_bytes(b"cut short")
    with pytest.raises(UserError, match=file.partition("/")[0]):
        setup(copy, tmp_path)[1].pipeline({}, CPU)
