import pytest
from diffusers import WanPipeline

from finetune.artifacts.export import write_export
from finetune.artifacts.hub import push_export
from finetune.errors import UserError
from tests.support.exports import assert_same, loaded_deltas, random_lora, setup, true_deltas
from tests.support.hub import Repository, stand_in_hub

FILE = "pytorch_lora_weights.safetensors"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    recipe, family = setup(tiny_model(), tmp_path_factory.mktemp("run"))
    return recipe, family, random_lora(family, lambda name: name.endswith("attn1.to_q"))


@pytest.fixture(scope="module")
def export(run):
    folder = write_export(run[0].output_dir / "export", *run, step=1)
    (folder / "notes.txt").write_text("not part of the export")
    return folder


def test_a_push_is_private_and_loads_by_its_id(hub, run, export, tiny_model):
    assert push_export(export, "lora") == f"{hub.url}/me/lora"
    pushed = hub.repositories["me/lora"]
    assert pushed.private
    assert set(pushed.files) == {FILE, "README.md", "export.json"}
    assert b'export = "me/lora"' in pushed.files["README.md"]
    pipe = WanPipeline.from_pretrained(tiny_model())
    pipe.load_lora_weights("me/lora", weight_name=FILE)
    assert_same(loaded_deltas(pipe.transformer), true_deltas(run[2]["transformer"]))


def test_public_on_request(hub, export):
    push_export(export, "me/lora", public=True)
    assert not hub.repositories["me/lora"].private
    assert FILE in hub.repositories["me/lora"].files


@pytest.mark.parametrize(
    ("private", "files", "public", "words"),
    [
        (False, {}, False, "is public"),
        (True, {}, True, "is private"),
        (True, {"model.safetensors": b"theirs"}, False, "not an export"),
    ],
)
def test_an_existing_repository_is_not_exposed_or_overwritten(hub, export, private, files, public, words):
    hub.repositories["me/lora"] = Repository(private, dict(files))
    with pytest.raises(UserError, match=words):
        push_export(export, "me/lora", public=public)
    assert hub.repositories["me/lora"] == Repository(private, files)


def test_a_second_push_removes_only_the_first_one_s_files(hub, run, export, tmp_path):
    push_export(write_export(tmp_path / "merged", *run, step=1, format="merged"), "me/lora")
    hub.repositories["me/lora"].files["poster.png"] = b"added by hand"
    push_export(export, "me/lora")
    assert set(hub.repositories["me/lora"].files) == {FILE, "README.md", "export.json", "poster.png"}


def test_a_refused_token_keeps_the_export(hub, export, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "expired")
    with pytest.raises(UserError, match="hf auth login"):
        push_export(export, "me/lora")
    assert (export / FILE).is_file() and not hub.repositories
