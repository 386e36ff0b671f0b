import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune import UserError
from finetune.config.model import ModelSettings
from finetune.families import base, load_family
from finetune.weights.single_file import SingleFileSource
from finetune.weights.source import ModelSource
from finetune.weights.tensors import SafetensorsWeights
from tests.support.hub import stand_in_hub
from tests.support.variants import CPU

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        yield hub


def load(path, **settings):
    return load_family(ModelSettings(path=path, **settings))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes), encoding="utf-8")


def shard(folder):
    model = ModelSource(str(folder)).load("transformer")
    shutil.rmtree(folder / "transformer")
    model.save_pretrained(folder / "transformer", max_shard_size="100KB")


def test_a_hub_model_downloads_only_the_weights_that_are_asked_for(copy, hub):
    shard(copy)
    (copy / "vae/nested").mkdir()
    for stray in "whole-model.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors", "vae/nested/config.json":
        (copy / stray).write_bytes(b"unused")
    hub.publish("someone/tiny", copy)

    def weights_fetched():
        return {file for file in hub.downloads if file.endswith(".safetensors")}

    family = load("someone/tiny")
    assert family.tokens_cut("x" * 520) == 9
    family.build_denoiser("transformer")
    assert not weights_fetched()
    assert "vae/nested/config.json" not in hub.downloads
    family.media_encoder(CPU)
    assert weights_fetched() == {"vae/diffusion_pytorch_model.safetensors"}
    family.weights("transformer")
    assert len(weights_fetched()) == 1 + len(list(copy.glob("transformer/*.safetensors"))) > 2


def test_a_hub_model_keeps_its_commit_and_opens_offline(copy, hub, monkeypatch):
    hub.publish("someone/tiny", copy)
    online = load("someone/tiny")
    names = online.weights("transformer").keys()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    offline = load("someone/tiny")
    assert offline.source.revision == hub.repositories["someone/tiny"].commit
    assert offline.weights("transformer").keys() == names
    with pytest.raises(UserError, match="HF_HUB_OFFLINE forbids"):
        offline.media_encoder(CPU)


@pytest.fixture
def versions(copy, hub):
    """A repository whose main branch has moved on from the tag v1. Gives v1's commit."""
    hub.publish("someone/tiny", copy, tag="v1")
    rewrite(copy / "transformer", lambda stored: {key: value + 1 for key, value in stored.items()})
    hub.publish("someone/tiny", copy)
    return hub.repositories["someone/tiny"].tags["v1"].commit


def bias(family):
    return family.weights("transformer").read("proj_out.bias")


def test_every_file_comes_from_the_revision(versions, tiny_model):
    vae = {"vae": tiny_model() / "vae/diffusion_pytorch_model.safetensors"}
    original = bias(load(tiny_model()))
    for settings in {"revision": "v1"}, {"revision": versions}, {"revision": "v1", "files": vae}:
        family = load("someone/tiny", **settings)
        assert family.source.revision == versions
        assert torch.equal(bias(family), original)
    assert torch.equal(bias(load("someone/tiny")), original + 1)


@pytest.mark.parametrize("listed", [True, False], ids=["listing cached", "files alone"])
@pytest.mark.parametrize("trouble", ["offline", "down", "deleted"])
def test_a_cached_commit_opens_without_the_hub(versions, hub, monkeypatch, tmp_path, trouble, listed):
    online = bias(load("someone/tiny", revision="v1"))
    if not listed:
        shutil.rmtree(tmp_path / "hub-cache/models--someone--tiny/trees")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", trouble == "offline")
    hub.failure = 503 if trouble == "down" else None
    hub.repositories.clear()
    assert torch.equal(bias(load("someone/tiny", revision=versions)), online)


def test_a_folder_has_no_revision(tiny_model):
    assert load(tiny_model()).source.revision is None
    with pytest.raises(UserError, match=r"is a folder. Set `model.revision` to null"):
        load(tiny_model(), revision="main")


def test_weights_name_the_files_that_they_read(copy, tiny_model):
    shard(copy)
    assert load(copy).weights("transformer").files == tuple(sorted(copy.glob("transformer/*.safetensors")))
    file = tiny_model() / WEIGHTS
    assert load(copy, files={"transformer": file}).weights("transformer").files == (file,)


@pytest.mark.parametrize("text", ["x" * 5000, "a/" + "x" * 300, "a/" * 3000, "a\0b", "~nobody-at-all/model"], ids=len)
def test_an_impossible_path_is_a_short_message(tiny_model, hub, text):
    for key, path, files in ("path", text, {}), ("files.vae", str(tiny_model()), {"vae": text}):
        with pytest.raises(UserError, match=f"`model.{key}`") as raised:
            SingleFileSource(path, files)
        assert len(str(raised.value)) < 1000


def test_a_wrong_hub_id_is_named(hub, copy):
    with pytest.raises(UserError, match=r"someone/missing is not a folder.*Check the spelling"):
        load("someone/missing")
    hub.publish("someone/original", copy / "transformer")
    with pytest.raises(UserError, match=r"someone/original has no model_index\.json"):
        load("someone/original")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda model: (model / "model_index.json").unlink(), "has no model_index.json"),
        (lambda model: (model / "model_index.json").write_text("{"), "cannot read .*model_index.json"),
        (lambda model: (model / "model_index.json").write_text("[]"), "not a JSON object"),
        (lambda model: edit(model / "model_index.json", _class_name="Other"), "is a Other.*WanPipeline.*model.family"),
        (lambda model: edit(model / "model_index.json", vae=[None, None]), "has no `vae`"),
        (lambda model: edit(model / "model_index.json", vae=["their_code", "VAE"]), "is a their_code.VAE"),
        (lambda model: shutil.rmtree(model / "vae"), "cannot read .*config.json"),
        (lambda model: (model / WEIGHTS).rename(model / "transformer/model.bin"), "Only safetensors"),
        (lambda model: (model / WEIGHTS).write_bytes((model / WEIGHTS).read_bytes()[:-9]), "truncated or damaged"),
        (lambda model: (model / WEIGHTS).write_text("version https://git-lfs"), "git lfs pull"),
    ],
)
def test_a_damaged_model_is_a_message(copy, damage, message):
    damage(copy)
    with pytest.raises(UserError, match=message):
        load(copy).weights("transformer")


def rewrite(folder, change):
    (file,) = folder.glob("*.safetensors")
    save_file(change({key: value.clone() for key, value in load_file(file).items()}), file, {"format": "pt"})


@pytest.mark.parametrize("name", ["vae", "text_encoder"])
@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {f"other.{key}": value for key, value in weights.items()},
        lambda weights: dict(sorted(weights.items())[1:]),
        lambda weights: weights | {min(weights): torch.zeros(7)},
    ],
    ids=["renamed", "one missing", "one misshapen"],
)
def test_an_encoder_that_would_be_partly_random_is_refused(copy, name, change):
    rewrite(copy / name, change)
    with pytest.raises(UserError, match=rf"{name} do not fit.*such as \w+\.\w+"):
        load(copy).load_component(name, CPU)


@pytest.mark.parametrize("variant", ["wan21-t2v", "ltx-t2v"])
def test_a_tied_weight_may_be_absent_and_an_unused_one_present(variant, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(variant), tmp_path / "model")
    edit(model / "text_encoder/config.json", tie_word_embeddings=False)
    spare = {"lm_head.weight": torch.ones(2, 2)}
    rewrite(model / "text_encoder", lambda stored: {k: v for k, v in stored.items() if "embed_tok" not in k} | spare)
    encoded, whole = (load(path).text_encoder(CPU)("a fox") for path in (model, tiny_model(variant)))
    torch.testing.assert_close(encoded, whole, atol=0, rtol=0)


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 16837459\n"


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("T5TokenizerFast", {}),
        ("CLIPTokenizer", {}),
        ("Qwen2TokenizerFast", {"vocab.json": '{"a": 0}'}),
        ("LlamaTokenizerFast", {}),
        ("T5TokenizerFast", {"tokenizer.json": POINTER}),
        ("T5TokenizerFast", {"spiece.model": POINTER}),
        ("LlamaTokenizerFast", {"tokenizer.json": POINTER}),
    ],
)
def test_a_tokenizer_without_its_vocabulary_is_refused(copy, kind, files):
    (copy / "tokenizer/tokenizer.json").unlink()
    for name, text in (files | {"tokenizer_config.json": "{}"}).items():
        (copy / "tokenizer" / name).write_text(text, encoding="utf-8")
    edit(copy / "model_index.json", tokenizer=["transformers", kind])
    with pytest.raises(UserError, match=r"(?s)tokenizer.*git lfs pull"):
        load(copy).count_tokens("a fox")


def test_a_tokenizer_of_bytes_needs_no_vocabulary(copy):
    (copy / "tokenizer/tokenizer.json").unlink()
    (copy / "tokenizer/tokenizer_config.json").write_text("{}", encoding="utf-8")
    edit(copy / "model_index.json", tokenizer=["transformers", "ByT5Tokenizer"])
    assert load(copy).count_tokens("fox") == 4


def test_a_file_is_not_a_pipeline(copy):
    with pytest.raises(UserError, match="is a file"):
        load(copy / WEIGHTS)


def test_shards_read_like_one_file_whole_or_in_part(copy):
    stored = load_file(copy / WEIGHTS)
    stored = {name: tensor.clone() for name, tensor in stored.items()}
    shard(copy)
    weights = load(copy).weights("transformer")
    assert set(weights.keys()) == stored.keys()
    for name, tensor in stored.items():
        assert weights.shape(name) == tensor.shape
        assert torch.equal(weights.read(name), tensor)
    part = (slice(3, 9), slice(24, 48))
    assert torch.equal(weights.read("proj_out.weight", part), stored["proj_out.weight"][part])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_mapping_outlives_a_read(tmp_path):
    save_file({"weight": torch.ones(64, 64)}, tmp_path / "mapped.safetensors")
    weights = SafetensorsWeights([tmp_path / "mapped.safetensors"])
    held = [weights.read("weight"), weights.read("weight", (slice(0, 2),))]
    assert "mapped.safetensors" not in Path("/proc/self/maps").read_text()
    assert all(tensor.eq(1).all() for tensor in held)


def test_a_config_that_predates_a_key_gets_the_default(copy):
    config = json.loads((copy / "vae/config.json").read_text(encoding="utf-8"))
    del config["scale_factor_spatial"]
    (copy / "vae/config.json").write_text(json.dumps(config), encoding="utf-8")
    assert load(copy).geometry.space == 8


def test_a_tokenizer_stored_as_sentencepiece_alone_loads(copy):
    import sentencepiece

    shutil.rmtree(copy / "tokenizer")
    (copy / "tokenizer").mkdir()
    with (copy / "tokenizer/spiece.model").open("wb") as file:
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a red fox"]), model_writer=file, vocab_size=11, minloglevel=2, **ids
        )
    edit(copy / "model_index.json", tokenizer=["transformers", "T5TokenizerFast"])
    assert load(copy).count_tokens("fox") == 5


def test_encoder_dtypes_follow_the_files_and_never_the_run(copy, monkeypatch):
    pixels = torch.zeros(3, 1, 16, 16)
    family = load(copy)
    plain = family.media_encoder(CPU)(pixels), family.text_encoder(CPU)("a fox")
    with torch.autocast("cpu", torch.bfloat16):
        cast = family.media_encoder(CPU)(pixels), family.text_encoder(CPU)("a fox")
    torch.testing.assert_close(cast, plain, atol=0, rtol=0)

    identity = family.text_identity()
    with monkeypatch.context() as patch:
        patch.setattr(base, "_FP32_LIMIT", 100)
        assert family.text_encoder(CPU)("a fox")["prompt_embeds"].dtype == torch.bfloat16
        assert family.text_identity() != identity
    for name in "vae", "text_encoder":
        family.source.load(name, torch.bfloat16).save_pretrained(copy.parent / name)
        shutil.copytree(copy.parent / name, copy / name, dirs_exist_ok=True)
    assert family.text_encoder(CPU)("a fox")["prompt_embeds"].dtype == torch.bfloat16
    assert family.media_encoder(CPU)(pixels)["mean"].dtype == torch.float32


def test_an_identity_covers_what_changes_the_encoding(tiny_model, monkeypatch):
    family = load(tiny_model("wan22-ti2v"))
    media, text = family.media_identity(), family.text_identity()
    assert {file.parent.name for file in media.files} == {"vae"}
    assert {file.parent.name for file in text.files} == {"tokenizer", "text_encoder"}
    assert all(any(file.suffix == ".safetensors" for file in identity.files) for identity in (media, text))
    assert json.loads(json.dumps([media.settings, text.settings])) == [media.settings, text.settings]

    from_image = load(tiny_model("wan22-ti2v"), task="i2v")
    assert (from_image.media_identity() == media, from_image.text_identity() == text) == (False, True)
    family.tile_vae = True
    assert family.load_component("vae", CPU).use_tiling
    assert family.media_identity() != media
    monkeypatch.setattr("finetune.families.parts.umt5.is_ftfy_available", lambda: False)
    assert family.text_identity() != text
