"""Reading safetensors files, with the safetensors library as the reference."""

import json
import os
import shutil
import sys
from contextlib import contextmanager
from math import prod
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from finetune import UserError
from finetune.cli import main
from finetune.config.model import ModelSettings
from finetune.families import load_family
from finetune.models.adapters import read_lora
from finetune.weights.source import ModelSource
from finetune.weights.tensors import DTYPES, TensorFile
from tests.support.media import write_clip
from tests.support.single_files import stock_tensors, wan_denoiser
from tests.support.tiny import VARIANTS

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files, /proc and RLIMIT_DATA")

WAN_14B = {"num_attention_heads": 40, "attention_head_dim": 128, "num_layers": 40, "ffn_dim": 13824, "freq_dim": 256}
SHAPES = {"scalar": (), "empty": (0, 3), "vector": (7,), "matrix": (6, 5), "kernel": (5, 4, 3)}
BOUND = st.none() | st.integers(-8, 8)
SLICE = st.builds(slice, BOUND, BOUND, st.none() | st.integers(1, 3))


def write_raw(path, entries, data=b""):
    text = json.dumps(entries).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def write_sparse(path, shapes, values):
    """bf16 tensors of zeros that take no disk, and after them those of `values`, which do."""
    entries, end = {}, 0
    shapes = {name: shape for name, shape in shapes.items() if name not in values}
    for name, shape in (shapes | {name: tensor.shape for name, tensor in values.items()}).items():
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * prod(shape)]}
    start = write_raw(path, entries).stat().st_size
    with path.open("rb+") as file:
        file.truncate(start + end)
        for name, tensor in values.items():
            file.seek(start + entries[name]["data_offsets"][0])
            file.write(tensor.bfloat16().view(torch.uint8).numpy().tobytes())
    return path


def counter(file, name):
    return next(int(line.split()[1]) for line in Path("/proc/self", file).read_text().splitlines() if name in line)


@contextmanager
def small_machine(too_large):
    """This process gets 2 GB more at most, so that the file `too_large` cannot be mapped on any machine."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (1024 * counter("status", "VmData") + 2 * 10**9, before[1]))
    try:
        with pytest.raises(RuntimeError, match="unable to mmap"):
            safe_open(too_large, "pt")
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    path, generator = tmp_path_factory.mktemp("kinds") / "file", torch.Generator().manual_seed(0)
    tensors = {
        f"{name} {word}": (100 * torch.rand(shape, generator=generator)).to(dtype)
        for name, shape in SHAPES.items()
        for word, dtype in DTYPES.items()
    }
    save_file(tensors, path, {"author": "é"})
    return TensorFile(path), tensors


@given(name=st.sampled_from(list(SHAPES)), word=st.sampled_from(list(DTYPES)), part=st.lists(SLICE, max_size=3))
def test_any_part_of_any_tensor_is_what_was_saved_and_holds_no_more(every_kind, name, word, part):
    (file, tensors), part = every_kind, tuple(part[: len(SHAPES[name])])
    found, expected = file.read(f"{name} {word}", part), tensors[f"{name} {word}"][part]
    assert (found.dtype, found.shape, found.tolist()) == (expected.dtype, expected.shape, expected.tolist())
    assert found.untyped_storage().nbytes() == found.nbytes and found.is_contiguous()
    assert file.header.metadata == {"author": "é"}


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    "entries",
    [
        {"a": entry(shape=[3])},
        {"a": entry(shape=[-2, -1])},
        {"a": entry(shape=[2.0])},
        {"a": entry(shape=[1], offsets=[4, 8])},
        {"a": entry(shape=[1], offsets=[0, 4])},
        {"a": entry(shape=[10**12], offsets=[0, 4 * 10**12])},
        {"a": entry(), "b": entry()},
        {"a": entry(offsets=[0])},
        {"a": entry(dtype=["F32"])},
        {"a": {"dtype": "F32"}},
        {"a": 1},
        {"a": entry(), "__metadata__": [1]},
    ],
)
def test_a_header_that_the_library_refuses_is_a_message(tmp_path, entries):
    path = write_raw(tmp_path / "file", entries, bytes(8))
    with pytest.raises(SafetensorError):
        safe_open(path, "pt")
    with pytest.raises(UserError, match=r"damaged safetensors file.*Download it again"):
        TensorFile(path)


def test_an_unknown_dtype_is_refused_only_when_it_is_read(tmp_path):
    entries = {"a": entry(), "b": entry(shape=[4], offsets=[8, 10], dtype="F4")}
    file = TensorFile(write_raw(tmp_path / "file", entries, bytes(10)))
    assert file.read("a").tolist() == [0, 0]
    with pytest.raises(UserError, match="stores b as F4"):
        file.read("b")


def test_a_file_that_changes_under_its_reader_is_never_misread(tmp_path):
    save_file({"b": torch.ones(4)}, path := tmp_path / "file")
    file = TensorFile(path)
    os.utime(path, ns=(1, 1))
    assert file.read("b").tolist() == [1] * 4
    save_file({"a": torch.zeros(64), "b": torch.ones(4)}, path)
    os.utime(path, ns=(2, 2))
    with pytest.raises(UserError, match="changed while it was in use"):
        file.read("b")
    path.unlink()
    with pytest.raises(UserError, match="can no longer be read"):
        file.read("b")


@pytest.fixture(scope="module")
def wan_14b(tiny_model, tmp_path_factory):
    """A pipeline with Wan 14B's denoiser, in its folder and as a single file: 28.6 GB each, with one real tensor."""
    from diffusers import WanTransformer3DModel

    model = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("large") / "model")
    with torch.device("meta"):
        denoiser = WanTransformer3DModel(**WAN_14B, text_dim=4096)
    denoiser.save_config(model / "transformer")
    shapes = {name: tuple(tensor.shape) for name, tensor in denoiser.state_dict().items()}
    values = torch.randn(shapes["proj_out.weight"], generator=torch.Generator().manual_seed(0)).bfloat16()
    write_sparse(model / "transformer/diffusion_pytorch_model.safetensors", shapes, {"proj_out.weight": values})
    single = write_sparse(model.with_name("wan.safetensors"), wan_denoiser(shapes), {"head.head.weight": values})
    assert round(single.stat().st_size / 1e9, 1) == 28.6
    yield model, single, values
    shutil.rmtree(model.parent)


@linux
@pytest.mark.parametrize("stored", ["in its folder", "as a single file"])
def test_a_denoiser_larger_than_memory_is_read_in_pieces(wan_14b, stored):
    model, single, values = wan_14b
    with small_machine(single):
        family = load_family(ModelSettings(path=model, files={"transformer": single} if "single" in stored else {}))
        weights = family.weights("transformer")
        assert torch.equal(weights.read("proj_out.weight"), values)
        assert torch.equal(weights.read("proj_out.weight", (slice(8, 16), slice(5, 9))), values[8:16, 5:9])
        before = counter("io", "rchar")
        share = weights.read("blocks.39.ffn.net.0.proj.weight", (slice(1728, 2 * 1728),))
        # The whole tensor is eight times as large, and the header has over 100 kB.
        assert share.nbytes <= counter("io", "rchar") - before < share.nbytes + 20_000
    assert share.shape == (1728, 5120) and not share.any()


@linux
def test_plan_reads_a_file_larger_than_memory(wan_14b, tmp_path, capsys):
    model, single, _ = wan_14b
    write_clip(tmp_path / "clips/a.mp4", caption="waves")
    data = {"sources": [str(tmp_path / "clips")], "buckets": [{"frames": 9, "height": 32, "width": 48}], "workers": 0}
    settings = {"path": str(model), "files": {"transformer": str(single)}}
    (tmp_path / "r.yaml").write_text(json.dumps({"output_dir": str(tmp_path), "model": settings, "data": data}))
    with small_machine(single):
        assert main(["plan", "--recipe", str(tmp_path / "r.yaml"), "--json", "--no-memory"]) == 0
    assert len(json.loads(capsys.readouterr().out)["samples"]) == 1


@linux
def test_a_large_model_named_as_a_lora_is_refused_unread(wan_14b):
    model, single, _ = wan_14b
    with small_machine(single), pytest.raises(UserError, match="holds no LoRA"):
        read_lora(single, load_family(ModelSettings(path=model)), "transformer")


@linux
@pytest.mark.parametrize("name", ["text_encoder", "vae"])
def test_an_encoder_loads_from_a_file_larger_than_memory(tiny_model, tmp_path, name):
    model = shutil.copytree(tiny_model("ltx-t2v"), tmp_path / "model")
    tensors = {key: tensor.bfloat16() for key, tensor in stock_tensors(model, name).items()}
    file = write_sparse(next((model / name).glob("*.safetensors")), {"decoder.unused": (10**10,)}, tensors)
    with small_machine(file):
        loaded = ModelSource(str(model)).load(name, torch.bfloat16).state_dict()
    file.unlink()
    torch.testing.assert_close({key: loaded[key] for key in tensors}, tensors, rtol=0, atol=0)


def state(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=() if name == "wan21-i2v" else pytest.mark.full) for name in VARIANTS]
)
def test_loading_in_pieces_gives_what_the_libraries_load(tiny_model, monkeypatch, variant, dtype):
    source = ModelSource(str(tiny_model(variant)))
    stock = {name: source.load(name, dtype) for name in source.components if source.own_weight_files(name)}
    monkeypatch.setattr("finetune.weights.source._can_map", lambda files: False)
    assert len(stock) >= 3
    if dtype != torch.float32:
        stock.pop("vocoder", None)  # Runs load it only in fp32. diffusers would compute its filters in `dtype`.
    for name, model in stock.items():
        torch.testing.assert_close(state(source.load(name, dtype)), state(model), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["vae", "text_encoder"])
def test_loading_in_pieces_leaves_no_weight_random(tiny_model, tmp_path, monkeypatch, name):
    monkeypatch.setattr("finetune.weights.source._can_map", lambda files: False)
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (file,) = (model / name).glob("*.safetensors")
    first, second, *others = sorted(load_file(tiny_model() / name / file.name).items())
    save_file(dict(others) | {second[0]: torch.zeros(7)}, file)
    with pytest.raises(UserError, match=f"2 are missing or of another shape, such as {first[0]}"):
        ModelSource(str(model)).load(name)
