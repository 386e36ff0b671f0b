import hashlib
import json
import shutil
import zipfile
from functools import cache

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from finetune.config.model import ModelSettings
from finetune.errors import UserError
from finetune.families import load_family
from finetune.weights.single_file import SingleFileSource
from finetune.weights.single_file.names import namings
from finetune.weights.single_file.quantised import Stored
from finetune.weights.source import ModelSource
from finetune.weights.tensors import TensorFile
from tests.support import single_files
from tests.support.hub import stand_in_hub
from tests.support.single_files import prefixed, quantise, split_into_files, stock_tensors, wan_denoiser
from tests.support.tiny.wan import RELEASED
from tests.support.variants import CPU

VARIANTS = [
    ("wan21-i2v", "wan"),
    ("wan22-ti2v", "wan"),
    ("ltx-t2v", "ltx"),
    ("hunyuan-video", "hunyuan"),
    *(pytest.param(name, "wan", marks=pytest.mark.full) for name in ("wan21-t2v", "wan22-a14b-t2v", "wan22-a14b-i2v")),
]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def everything(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())


def open_file(model, tmp_path, tensors, metadata=None, component="transformer"):
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    return SingleFileSource(str(model), {component: tmp_path / "model.safetensors"})


def read_all(weights):
    return {name: weights.read(name) for name in weights.keys()}  # noqa: SIM118


@pytest.mark.parametrize(("variant", "family"), VARIANTS)
def test_files_in_each_naming_load_as_the_folder_does(tiny_model, tmp_path, variant, family):
    model = single_files.with_released_layers(tiny_model(variant), tmp_path)
    load_stock = cache(ModelSource(str(model)).load)
    for naming in ("original", "comfyui", "diffusers"):
        bare, files = split_into_files(model, tmp_path / naming, family, naming)
        source = SingleFileSource(str(bare), files)
        for name in files:
            assert_equal(everything(source.load(name)), everything(load_stock(name)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_lower_precisions_keep_the_modules_that_stock_loading_keeps_in_fp32(tiny_model, tmp_path, dtype):
    bare, files = split_into_files(tiny_model(), tmp_path, "wan", "original")
    source, stock = SingleFileSource(str(bare), files), ModelSource(str(tiny_model()))
    for name in ("transformer", "text_encoder"):
        found, expected = (dict(each.load(name, dtype).named_parameters()) for each in (source, stock))
        assert {tensor.dtype for tensor in found.values()} >= {dtype}
        assert {k: v.dtype for k, v in found.items()} == {k: v.dtype for k, v in expected.items()}


def test_older_comfyui_norms_and_an_all_in_one_file(tiny_model, tmp_path):
    model = tiny_model("hunyuan-video")
    stock = {name: stock_tensors(model, name) for name in ("transformer", "vae")}
    tensors = single_files.comfyui_hunyuan_denoiser(stock["transformer"], norm="scale") | prefixed("vae.", stock["vae"])
    for name, expected in stock.items():
        assert_equal(read_all(open_file(model, tmp_path, tensors, component=name).weights(name)), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_hunyuan_video_15_in_its_original_names(tiny_model, tmp_path, fused):
    stock = stock_tensors(model := tiny_model("hunyuan-video15"), "transformer")
    stored = {name: tensor.clone() for name, tensor in single_files.hunyuan15_denoiser(stock, fused).items()}
    assert_equal(read_all(open_file(model, tmp_path, stored).weights("transformer")), stock)


@pytest.mark.parametrize("variant", ["wan21-vace", "wan21-flf2v"])
def test_vace_and_flf2v_in_their_original_names(tiny_model, tmp_path, variant):
    stock = stock_tensors(tiny_model(variant), "transformer")
    stored = prefixed("model.diffusion_model.", wan_denoiser(stock))
    assert_equal(read_all(open_file(tiny_model(variant), tmp_path, stored).weights("transformer")), stock)
    with pytest.raises(UserError, match=r"looks like a Wan (VACE|first-and-last-frame) denoiser"):
        open_file(tiny_model("wan21-i2v"), tmp_path, stored)


# DiffSynth-Studio recognises released files by the MD5 of their tensors' names and shapes (configs/model_configs.py).
@pytest.mark.parametrize(
    ("path", "recorded"),
    [
        ("Wan-AI/Wan2.1-VACE-1.3B-diffusers", "a61453409b67cd3246cf0c3bebad47ba"),
        ("Wan-AI/Wan2.1-VACE-14B-diffusers", "7a513e1f257a861512b1afd387a8ecd9"),
        ("Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers", "3ef3b1f8e1dab83d5b71fd7b617f859f"),
    ],
)
def test_our_names_and_shapes_are_those_of_the_released_files(path, recorded):
    kind = diffusers.WanVACETransformer3DModel if "VACE" in path else diffusers.WanTransformer3DModel
    with torch.device("meta"):
        model = kind.from_config(RELEASED[path].transformer)
    shapes = {namings(model, {})[1].rename(name): tensor.shape for name, tensor in model.state_dict().items()}
    listing = [*shapes, *(f"{name}:{'_'.join(map(str, shape))}" for name, shape in shapes.items())]
    assert hashlib.md5(",".join(sorted(listing)).encode()).hexdigest() == recorded


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_kijais_marker_of_the_model_type_is_left_alone(tiny_model, tmp_path, prefix):
    stock = stock_tensors(tiny_model(), "transformer")
    stored = prefixed(prefix, wan_denoiser(stock) | {"model_type.Wan2_1-T2V-14B": torch.empty(0)})
    assert_equal(read_all(open_file(tiny_model(), tmp_path, stored).weights("transformer")), stock)


# The VAE of each release, narrowed; and its encoder's layers, as the metadata of a checkpoint lists them.
LTX_VAES = {
    "Lightricks/LTX-Video": {"block_out_channels": (2, 4, 8, 8)},
    "Lightricks/LTX-Video-0.9.5": {
        "block_out_channels": (8, 16, 32, 64, 128),
        "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
        "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
        "spatio_temporal_scaling": (True,) * 4,
    },
}
LTX_LAYERS = {"Lightricks/LTX-Video": "compress_all", "Lightricks/LTX-Video-0.9.5": "compress_space_res"}


@pytest.fixture(scope="module")
def ltx_vaes():
    with torch.device("meta"):
        return {name: diffusers.AutoencoderKLLTXVideo(**config) for name, config in LTX_VAES.items()}


@pytest.mark.parametrize("evidence", ["original VAE", "diffusers VAE", "metadata", None])
@pytest.mark.parametrize("pipeline", LTX_VAES)
@pytest.mark.parametrize("release", LTX_VAES)
def test_an_ltx_file_is_refused_beside_the_vae_of_another_release(
    tiny_model, ltx_vaes, tmp_path, release, pipeline, evidence
):
    model = shutil.copytree(tiny_model("ltx-t2v"), tmp_path / "model")
    ltx_vaes[pipeline].save_config(model / "vae")
    stored = prefixed("model.diffusion_model.", single_files.ltx_denoiser(stock_tensors(model, "transformer")))
    vae = {name: torch.zeros(1) for name in ltx_vaes[release].state_dict() if name.startswith("encoder.down_blocks.0.")}
    if evidence == "original VAE":
        vae = single_files.replaced(vae, ("0.downsamplers.0", "1"), ("0.conv_out", "2"), ("resnets", "res_blocks"))
    stored |= prefixed("vae.", vae) if "VAE" in str(evidence) else {}
    config = {"encoder_blocks": [["res_x", {}], [LTX_LAYERS[release], {}]], "decoder_blocks": [["compress_all", {}]]}
    metadata = {"config": json.dumps({"vae": config})} if evidence == "metadata" else None
    if release == pipeline or evidence is None:
        assert open_file(model, tmp_path, stored, metadata).weights("transformer").keys()
    else:
        with pytest.raises(UserError, match=rf"would give noise. Set `model.path` to {release}\.$"):
            open_file(model, tmp_path, stored, metadata)


@pytest.mark.parametrize(("variant", "name"), [("wan21-i2v", "image_encoder"), ("hunyuan-video", "text_encoder_2")])
def test_clip_encoders(tiny_model, tmp_path, variant, name):
    inside = "vision_model." if name == "image_encoder" else "text_model."
    tensors = {
        inside + key.removeprefix(inside): value for key, value in stock_tensors(tiny_model(variant), name).items()
    }
    tensors |= {f"{inside}embeddings.position_ids": torch.arange(3), "visual_projection.weight": torch.ones(2, 2)}
    loaded = open_file(tiny_model(variant), tmp_path, tensors, component=name).load(name)
    assert_equal(everything(loaded), everything(ModelSource(str(tiny_model(variant))).load(name)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_dtype_is_read_exactly(tiny_model, tmp_path, dtype):
    stored = {name: tensor.to(dtype) for name, tensor in stock_tensors(tiny_model(), "transformer").items()}
    expected = {name: tensor.float() if dtype.itemsize == 1 else tensor for name, tensor in stored.items()}
    assert_equal(read_all(open_file(tiny_model(), tmp_path, wan_denoiser(stored)).weights("transformer")), expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("spelling", ["older", "metadata", "tensors", "rows"])
def test_scaled_fp8_equals_its_dequantised_weights(tiny_model, tmp_path, spelling, dtype):
    model, prefix = tiny_model("hunyuan-video"), "model.diffusion_model."
    stock = stock_tensors(model, "transformer")
    stored, metadata, values = quantise(prefixed(prefix, single_files.hunyuan_denoiser(stock)), spelling, dtype, prefix)
    found = read_all(open_file(model, tmp_path, stored, metadata).weights("transformer"))
    assert_equal(prefixed(prefix, single_files.hunyuan_denoiser(found)), values)
    torch.testing.assert_close(found, stock, rtol=0.13, atol=1e-4)  # e5m2 has two bits of mantissa


def test_a_scaled_fp8_text_encoder_encodes_as_its_dequantised_weights_under_its_own_cache_key(tiny_model, tmp_path):
    stock = stock_tensors(tiny_model(), "text_encoder")
    stored, metadata, values = quantise(single_files.NAMINGS["wan"]["original"]["text_encoder"](stock), "older")
    save_file(stored, tmp_path / "fp8", metadata)
    save_file(values, tmp_path / "fp32")
    files = [tmp_path / "fp8", tmp_path / "fp32"]
    fp8, fp32 = (load_family(ModelSettings(path=tiny_model(), files={"text_encoder": file})) for file in files)
    assert_equal(fp8.text_encoder(CPU)("a fox"), fp32.text_encoder(CPU)("a fox"))
    assert files[0] in fp8.text_identity().files


@pytest.fixture(scope="module")
def fused(tiny_model, tmp_path_factory):
    model = tiny_model("hunyuan-video")
    stored, metadata, _ = quantise(single_files.hunyuan_denoiser(stock_tensors(model, "transformer")), "rows")
    return open_file(model, tmp_path_factory.mktemp("fused"), stored, metadata).weights("transformer")


BOUND = st.none() | st.integers(-70, 70)
SLICES = st.builds(slice, BOUND, BOUND, st.none() | st.integers(1, 3))
NAMES = ("norm_out.linear.weight", "single_transformer_blocks.1.proj_mlp.weight", "transformer_blocks.0.attn.to_k.bias")


@given(name=st.sampled_from(NAMES), rows=SLICES, columns=st.sampled_from([slice(None), slice(8, 16), slice(31, 32)]))
def test_a_part_is_that_part_of_the_whole(fused, name, rows, columns):
    part = (rows, columns)[: len(fused.shape(name))]
    assert_equal(fused.read(name, part), fused.read(name)[part])


def test_a_part_reads_only_its_own_rows(fused, monkeypatch):
    asked, read = [], TensorFile.read
    monkeypatch.setattr(TensorFile, "read", lambda self, *what: asked.append(what) or read(self, *what))
    fused.read("transformer_blocks.0.attn.to_v.weight", (slice(4, 6),))
    layer = "double_blocks.0.img_attn_qkv"
    assert asked == [(f"{layer}.weight_scale",), (f"{layer}.weight", (slice(68, 70),))]


class _NeverEmptied(dict):
    """diffusers' converter tells Cosmos' generations apart by a key that it has already taken out."""

    def pop(self, name):
        return self[name]


@pytest.mark.parametrize(
    ("model", "config", "converter"),
    [
        ("WanTransformer3DModel", {"num_layers": 2, "image_dim": 1280, "added_kv_proj_dim": 5120}, "wan_transformer"),
        ("WanVACETransformer3DModel", {"num_layers": 3, "vace_layers": [0, 2]}, "wan_transformer"),
        ("CosmosTransformer3DModel", {"num_layers": 2}, "cosmos_transformer_checkpoint"),
        ("CosmosTransformer3DModel", {"num_layers": 2, "extra_pos_embed_type": None}, "cosmos_transformer_checkpoint"),
        ("AutoencoderKLWan", {}, "wan_vae"),
        ("LTXVideoTransformer3DModel", {"num_layers": 2}, "ltx_transformer_checkpoint"),
        ("HunyuanVideoTransformer3DModel", {"num_layers": 2, "num_single_layers": 2}, "hunyuan_video_transformer"),
        (
            "FluxTransformer2DModel",
            {"num_layers": 2, "num_single_layers": 2, "guidance_embeds": True},
            "flux_transformer_checkpoint",
        ),
    ],
)
def test_at_released_widths_our_names_are_the_inverse_of_diffusers_converters(model, config, converter):
    with torch.device("meta"):
        model = getattr(diffusers, model)(**config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    # Each row is stood for by a number of its own.
    rows = {name: torch.arange(shape[0]) + 10**6 * index for index, (name, shape) in enumerate(shapes.items())}
    stored = namings(model, {})[2 if "flux" in converter else 1].tensor_map(shapes)
    original = {name: torch.cat([rows[p.name][p.start : p.stop] for p in pieces]) for name, pieces in stored.items()}
    assert not original.keys() >= rows.keys()
    if "cosmos" in converter:
        original = _NeverEmptied({f"net.{name}": tensor for name, tensor in original.items()})
    assert_equal(getattr(single_file_utils, f"convert_{converter}_to_diffusers")(original), rows)


@pytest.fixture
def refused(tiny_model, monkeypatch):
    def check(path, words, component="transformer"):
        monkeypatch.setattr(Stored, "read", None)
        with pytest.raises(UserError, match=words) as caught:
            SingleFileSource(str(tiny_model()), {component: path})
        assert f"`model.files.{component}`" in str(caught.value)

    return check


def test_other_files_are_named_for_what_they_are(tiny_model, tmp_path, refused):
    path = tmp_path / "model.safetensors"
    refused(path, "is missing")
    refused(tmp_path, "is a folder")
    whole = next((tiny_model() / "transformer").glob("*.safetensors")).read_bytes()
    for content, words in [
        (whole[:-1], "truncated"),
        (whole[:200], "truncated"),
        (b"", "truncated"),
        (b"GGUF\x03" + bytes(64), "a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (bytes(64), "not a safetensors file"),
    ]:
        path.write_bytes(content)
        refused(path, words)
    for zipped in (True, False):
        torch.save({"weight": torch.ones(2)}, path, _use_new_zipfile_serialization=zipped)
        assert zipfile.is_zipfile(path) is zipped
        refused(path, "a pickled PyTorch checkpoint")
    refused(path, "has no transformer_2", "transformer_2")


@pytest.mark.parametrize(
    ("variant", "component", "convert", "key", "words"),
    [
        ("wan21-i2v", "transformer", wan_denoiser, "transformer", "a Wan image-to-video denoiser with 4 blocks"),
        ("wan22-a14b-i2v", "transformer", wan_denoiser, "transformer", r"patch_embedding.weight has shape \[48, 36,"),
        ("ltx-t2v", "transformer", single_files.ltx_denoiser, "transformer", "an LTX-Video denoiser"),
        ("hunyuan-video", "transformer", single_files.hunyuan_denoiser, "transformer", "a HunyuanVideo denoiser"),
        ("wan21-t2v", "vae", single_files.wan_vae, "transformer", "a Wan VAE"),
        ("wan22-ti2v", "vae", single_files.wan_vae, "vae", "a Wan 2.2 VAE"),
        ("ltx-t2v", "text_encoder", dict, "text_encoder", "a T5 text encoder"),
        ("hunyuan-video", "text_encoder", dict, "text_encoder", "a Llama or Qwen text encoder"),
    ],
)
def test_another_model_is_refused(tiny_model, tmp_path, refused, variant, component, convert, key, words):
    save_file(convert(stock_tensors(tiny_model(variant), component)), tmp_path / "file")
    refused(tmp_path / "file", words, key)


Q = "blocks.0.self_attn.q"


def described(**settings):
    return {f"{Q}.comfy_quant": torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda file: {k: v for k, v in file.items() if "blocks.3." not in k}, "with 3 blocks.*lacks 27 of"),
        (lambda file: file | {"blocks.4.ffn.0.bias": torch.ones(64)}, "no place there, such as blocks.4"),
        (lambda file: file | {"vace_blocks.0.modulation": torch.ones(1)}, "Wan VACE"),
        (lambda file: {f"{Q}.lora_A.weight": torch.ones(2, 48)}, "lora.init_from"),
        (lambda file: file | {f"{Q}.weight": torch.ones(48, 24, dtype=torch.uint8)}, "stored as U8"),
        (lambda file: file | {f"{Q}.weight_scale": torch.ones(48, 2)}, "each block"),
        (lambda file: file | described(format="nvfp4"), "NVFP4"),
        (lambda file: file | described(format="float8_e4m3fn"), "has no scale"),
    ],
)
def test_another_size_or_quantisation_is_refused(tiny_model, tmp_path, refused, change, words):
    save_file(change(wan_denoiser(stock_tensors(tiny_model(), "transformer"))), tmp_path / "file")
    refused(tmp_path / "file", words)


def test_swapped_experts_are_noticed(tiny_model, tmp_path, caplog):
    model = tiny_model("wan22-a14b-t2v")
    file = next((model / "transformer").glob("*.safetensors"))
    low, other = (shutil.copy(file, tmp_path / name) for name in ("wan2.2_t2v_low_noise_14B", "lower_flow_highres"))
    SingleFileSource(str(model), {"transformer": other, "transformer_2": low})
    assert not caplog.text
    SingleFileSource(str(model), {"transformer": low})
    assert "sounds like the low-noise expert" in caplog.text


def test_only_configs_and_the_tokenizer_are_downloaded(tiny_model, tmp_path, monkeypatch):
    _, files = split_into_files(tiny_model(), tmp_path, "wan", "comfyui")
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("lab/video", tiny_model())
        source = SingleFileSource("lab/video", files)
        for name in source.components:
            assert source.files(name) and source.load(name)
    assert "tokenizer/tokenizer.json" in hub.downloads
    assert not [file for file in hub.downloads if file.endswith(".safetensors")]
