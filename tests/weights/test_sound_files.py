"""LTX-2 and H3 from their single files, with none of the pipeline's own weights."""

import hashlib
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import save_file

from finetune import Recipe
from finetune.config.model import ModelSettings
from finetune.engine.resolve import resolve
from finetune.errors import UserError
from finetune.families import load_family, text_streaming
from finetune.weights.single_file.matching import find_tensors, needed_shapes
from finetune.weights.tensors import DTYPES, Header
from tests.support import sound_files
from tests.support.runs import observe, small_recipe
from tests.support.single_files import replaced
from tests.support.sound_files import DENOISER, h3_files, int8, ltx2_files, nvfp4, stock_files, write_files
from tests.support.sounds import write_sounding_clip
from tests.support.tiny import h3, ltx2
from tests.support.variants import CPU

full = pytest.mark.full


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def read_all(weights):
    return {name: weights.read(name) for name in weights.keys()}  # noqa: SIM118


@pytest.fixture
def contents(tiny_model):
    def of(variant):
        stock = stock_files(tiny_model(variant))
        return h3_files(stock, heads=1) if variant == "h3" else ltx2_files(stock, split=variant == "ltx25")

    return of


@pytest.fixture
def opened(tiny_model, tmp_path):
    return lambda variant, files, **keys: load_family(
        ModelSettings(**write_files(tiny_model(variant), tmp_path, files), **keys)
    )


@pytest.mark.parametrize(
    "variant", [pytest.param("ltx2", marks=full), pytest.param("ltx23", marks=full), "ltx25", "h3"]
)
def test_every_component_is_the_folders(tiny_model, contents, opened, variant):
    family, stock = opened(variant, contents(variant)), load_family(ModelSettings(path=tiny_model(variant)))
    for name in family.settings.files.keys() - {"text_encoder"}:
        found, expected = (one.source.load(name).state_dict() for one in (family, stock))
        if (variant, name) == ("h3", "audio_vae"):
            torch.testing.assert_close(sound_files.h3_audio_vae(found), sound_files.h3_audio_vae(expected))
        else:
            assert_equal(found, expected)
    assert_equal(family.text_encoder(CPU)("a fox"), stock.text_encoder(CPU)("a fox"))


def test_h3s_vae_is_stored_head_by_head(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("h3"), tmp_path / "model")
    vae = diffusers.AutoencoderKLMiniMaxH3.from_config(h3.video_vae().config, decoder_num_attention_heads=3)
    vae.save_config(model / "vae")
    settings = write_files(model, tmp_path, {"vae": sound_files.h3_vae(vae.state_dict(), heads=3)})
    assert_equal(load_family(ModelSettings(**settings)).source.load("vae").state_dict(), vae.state_dict())


@pytest.mark.parametrize("variant", [pytest.param("ltx25", marks=full), "h3"])
def test_int8_convrot_files_hold_their_values(tiny_model, contents, tmp_path, variant):
    both = {components: int8(tensors) for components, tensors in contents(variant).items()}
    families = []
    for index, folder in enumerate(("int8", "fp32")):
        files = {components: pair[index] for components, pair in both.items()}
        families.append(load_family(ModelSettings(**write_files(tiny_model(variant), tmp_path / folder, files))))
    for name in families[0].settings.files:
        found, expected = (read_all(one.source.weights(name)) for one in families)
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)


@full
@pytest.mark.parametrize("variant", ["ltx23", "ltx25", "h3"])
def test_a_run_has_the_losses_of_the_folder(tiny_model, contents, tmp_path, monkeypatch, variant):
    """The files' text encoder is streamed."""
    frames, clips = 22 if variant == "h3" else 9, tmp_path / "clips"
    clips.mkdir()
    for index in range(2):
        write_sounding_clip(clips / f"{index}.mp4", frames, 64, 64, seed=index, caption=f"waves {index}")
    keys = {"data.buckets": [{"frames": frames, "height": 64, "width": 64}], "data.workers": 0}

    def losses(name, path, files):
        recipe = small_recipe(path, clips, tmp_path / name, keys | {"model.files": files, "train.batches_per_step": 2})
        return [report.loss for report in observe(recipe, 2).reports]

    expected = losses("stock", tiny_model(variant), {})
    monkeypatch.setattr(text_streaming, "device_budget", lambda device: 1)
    found = losses("run", **write_files(tiny_model(variant), tmp_path, contents(variant)))
    assert found == (pytest.approx(expected, rel=1e-6) if variant == "h3" else expected)  # H3's audio VAE is rounded


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["ltx25", "h3"])
def test_an_int8_text_encoder_is_streamed_to_a_gpu(contents, opened, monkeypatch, variant):
    family = opened(variant, {components: int8(tensors)[0] for components, tensors in contents(variant).items()})
    expected = family.text_encoder(CPU)("a fox")
    monkeypatch.setattr(text_streaming, "device_budget", lambda device: 1)
    torch.testing.assert_close(family.text_encoder(torch.device("cuda", 0))("a fox"), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("variant", "components", "layer", "described", "instead"),
    [
        ("h3", "transformer", "blocks.1.mlp.fc2", True, "minimax_h3_fl2va_int8_convrot"),
        ("h3", "text_encoder", "model.layers.3.mlp.up_proj", False, "qwen3vl_32b_minimax_h3_int8_convrot"),
        ("ltx25", "transformer connectors", f"{DENOISER}transformer_blocks.1.ff.net.2", True, "ltx-2.5-22b-dev-tr"),
        ("ltx25", "text_encoder", "model.layers.1.mlp.up_proj", True, "gemma4-12b-with-proj"),
    ],
)
def test_nvfp4_is_refused_for_the_file_to_take(contents, opened, variant, components, layer, described, instead):
    files = contents(variant)
    files[components] = nvfp4(files[components], layer, described)
    with pytest.raises(UserError, match=rf"`model.files.{components.split()[0]}`: .* NVFP4\. Take {instead}"):
        opened(variant, files)


@pytest.mark.parametrize(
    ("key", "task", "kind"), [("transformer", "t2v", "fl2va"), ("transformer_ref", "ref2v", "ref2va")]
)
def test_the_pruned_h3_is_refused_for_the_whole_one(contents, opened, key, task, kind):
    tensors = {name: tensor for name, tensor in contents("h3")["transformer"].items() if "time_embedder" not in name}
    tensors |= {name: tensor[:, :8] for name, tensor in tensors.items() if name.endswith("adaln_proj.linear.weight")}
    with pytest.raises(UserError, match=rf"is the pruned H3.* Take minimax_h3_{kind}_int8_convrot.safetensors"):
        opened("h3", {key: int8(tensors)[0] | {"adaln_t_table": torch.zeros(1025, 8)}}, task=task)


def test_h3s_two_denoisers_are_not_mixed_up(tiny_model, contents, tmp_path):
    save_file(contents("h3")["transformer"], file := tmp_path / "minimax_h3_ref2va_bf16.safetensors")
    model = tiny_model("h3")
    with pytest.raises(UserError, match="is named as H3's ref2va denoiser, which is `transformer_ref`"):
        load_family(ModelSettings(path=model, files={"transformer": file}))
    with pytest.raises(UserError, match=r"trains H3's other denoiser.*`model.files.transformer`"):
        load_family(ModelSettings(path=model, files={"transformer_ref": file}))
    family = load_family(ModelSettings(path=model, files={"transformer_ref": file}, task="ref2v"))
    assert family.source.weight_files("transformer_ref") == (file,)


def test_a_run_remembers_that_its_file_was_distilled_so_that_its_export_opens(tiny_model, contents, tmp_path):
    save_file(contents("ltx25")["transformer connectors"], file := tmp_path / "ltx-2.5-distilled.safetensors")
    recipe, _ = resolve(
        Recipe(output_dir=tmp_path, model={"path": tiny_model("ltx25"), "files": {"transformer": file}})
    )
    export = shutil.copytree(tiny_model("ltx25"), tmp_path / "export", ignore=shutil.ignore_patterns("*_full"))
    assert load_family(recipe.model.model_copy(update={"path": str(export), "files": {}})).distilled


def test_a_text_encoder_that_ends_too_early_is_refused(tiny_model, opened):
    short = sound_files.comfyui_qwen(stock_files(tiny_model("h3"))["text_encoder"], layers=49)
    with pytest.raises(UserError, match="ends after 49 layers, and this model reads 50"):
        opened("h3", {"text_encoder": short})


def test_another_release_of_ltx2_is_named(contents, opened):
    with pytest.raises(UserError, match=r"looks like an LTX-2\.3 or 2\.5 denoiser"):
        opened("ltx2", {"transformer": contents("ltx25")["transformer connectors"]})


def test_the_vae_of_ltx25_with_the_diffusion_decoder_is_refused_for_the_other(contents, opened):
    encoder = {name: tensor for name, tensor in contents("ltx25")["vae"].items() if not name.startswith("decoder.")}
    with pytest.raises(UserError, match=r"has the diffusion decoder.* Take ltx-2\.5-video-vae-conv-bf16"):
        opened("ltx25", {"vae": encoder | {"decoder.diff_blocks.0.norm1.weight": torch.ones(4)}})


def built(kind, config):
    with torch.device("meta"):
        return kind.from_config(config) if hasattr(kind, "from_config") else kind(kind.config_class(**config))


def assert_released(tensors, recorded, *models):
    """DiffSynth-Studio and its users record the MD5 of a released file's names and shapes. The loader must read it."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    listing = [*shapes, *(f"{name}:{'_'.join(map(str, shape))}" for name, shape in shapes.items())]
    assert hashlib.md5(",".join(sorted(listing)).encode()).hexdigest() == recorded
    words = {dtype: word for word, dtype in DTYPES.items()}
    header = Header(shapes, {name: words[tensor.dtype] for name, tensor in tensors.items()}, {}, {})
    file = type("File", (), {"path": Path("released"), "header": header, "read": tensors.get})()
    for model in models:
        read = {piece.name for pieces in find_tensors([file], model, "its pipeline").values() for piece in pieces}
        assert read == {name for name in needed_shapes(model) if not name.endswith("weight_g")}


@full
@pytest.mark.parametrize(
    ("path", "vocoder", "unused", "recorded"),
    [
        (
            "Lightricks/LTX-2",
            "LTX2Vocoder",
            ("channel", "mean-of-stds", "mean-of-stds_over_std-of-means"),
            "aca7b0bbf8415e9c98360750268915fc",
        ),
        ("diffusers/LTX-2.3-Diffusers", "LTX2VocoderWithBWE", (), "f3a83ecf3995dcc4fae2d27e08ad5767"),
    ],
)
def test_the_released_ltx2_checkpoints_are_read(path, vocoder, unused, recorded):
    released = ltx2.RELEASED[path]
    models = {
        "transformer": built(diffusers.LTX2VideoTransformer3DModel, released.transformer),
        "vae": built(diffusers.AutoencoderKLLTX2Video, released.vae),
        "audio_vae": built(diffusers.AutoencoderKLLTX2Audio, released.others["audio_vae"]),
        "connectors": built(ltx2.LTX2TextConnectors, released.others["connectors"]),
        "vocoder": getattr(ltx2, vocoder)(**released.others["vocoder"]),
    }
    stock = {name: model.state_dict() for name, model in models.items()}
    checkpoint, _ = ltx2_files(stock | {"text_encoder": {}}, split=False).values()
    checkpoint |= {f"vae.per_channel_statistics.{name}": torch.ones(128) for name in unused}
    assert_released(checkpoint, recorded, *models.values())


@full
def test_the_released_gemma_3_is_read():
    model = built(transformers.Gemma3ForConditionalGeneration, ltx2.GEMMA_3)
    tensors = replaced(
        {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"},
        ("model.language_model", "language_model.model"),
        ("model.vision_tower", "vision_tower.vision_model"),
        ("model.multi_modal", "multi_modal"),
    )
    assert_released(tensors, "33917f31c4a79196171154cca39f165e", model)


@full
def test_comfyuis_released_h3_files_are_read():
    (released,) = h3.RELEASED.values()
    model = built(diffusers.MiniMaxH3Transformer3DModel, released.transformer)
    tensors, _ = int8(sound_files.h3_denoiser(model.state_dict(), 16), lambda name: name.startswith("blocks."))
    assert_released(tensors, "fb6c399412920c6b817d5c1f43ec62cd", model)
    model = built(diffusers.AutoencoderKLMiniMaxH3, released.vae)
    assert_released(sound_files.h3_vae(model.state_dict(), 32), "e2b67d8eefc99c75ae97a27006ac3ebc", model)
    model = diffusers.AutoencoderKLMiniMaxH3Audio(**released.others["audio_vae"])
    assert_released(sound_files.h3_audio_vae(model.state_dict()), "462f6c5f9781bf9e47016dbaf46ac0fb", model)
