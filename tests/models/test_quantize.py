"""A quantised model is a stock one whose weights were rounded, in less memory."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.peak import tensor_memory
from finetune.core.seeding import generator
from finetune.models.quantize import QuantizedLinear, decode, empty_codes, encode, stored_bytes
from finetune.models.skeleton import skeleton
from tests.parallel.test_memory import widened
from tests.support.low_memory import (
    KINDS,
    assert_equal_tensors,
    gradients,
    lora_denoiser,
    recomputed,
    rounded_copy,
    wan_output,
)
from tests.support.runs import WELL_CONDITIONED, assert_same_tensors
from tests.support.single_files import split_into_files

ERRORS = {"fp8": 0.03, "int8": 0.01, "nf4": 0.1}  # relative, on normally distributed weights
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_of_any_size_keep_their_precision(kind, dtype, device):
    sizes = torch.tensor([1e-12, 1e-4, 1, 1e4, 0])[:, None]
    weight = (torch.randn(5, 1024, generator=generator("weight")) * sizes).to(device, dtype)
    before = weight.clone()
    stored = encode(kind, weight)
    assert weight.equal(before)
    assert [(one.shape, one.dtype) for one in stored] == [(one.shape, one.dtype) for one in empty_codes(kind, 5, 1024)]
    errors = (decode(kind, *stored, (5, 1024), dtype).double() - weight).norm(dim=1)
    assert (errors <= ERRORS[kind] * weight.double().norm(dim=1)).all()


@pytest.mark.parametrize(("kind", "precision"), [("fp8", "bf16"), ("int8", "fp32"), ("nf4", "bf16")])
def test_gradients_are_those_of_the_rounded_stock_model(tiny_model, tmp_path, kind, precision):
    keys = {"train.precision": precision}
    expected = gradients(lora_denoiser(rounded_copy(tiny_model(), tmp_path / "rounded", kind), keys).model)
    for wrap in (None, recomputed):
        found = gradients(lora_denoiser(tiny_model(), keys, {"memory.quantize": kind}, wrap=wrap).model)
        assert_equal_tensors(found, expected)


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_the_stored_bytes_are_known_beforehand(tiny_model, kind):
    loaded = lora_denoiser(tiny_model(), {"memory.quantize": kind})
    held = [
        sum(tensor.nbytes for tensor in block.state_dict(keep_vars=True).values() if not tensor.requires_grad)
        for block in loaded.blocks
    ]
    assert stored_bytes(skeleton(loaded.family, "transformer").requires_grad_(False), loaded.family, kind) == held
    assert stored_bytes(loaded.model, loaded.family, kind) == held
    quantised = [name for name, layer in loaded.model.named_modules() if isinstance(layer, QuantizedLinear)]
    assert len(quantised) == (40 if kind else 0) and all(name.startswith("blocks.") for name in quantised)


@pytest.fixture(scope="module")
def wide(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide") / "model"
    widened(tiny_model(), folder, num_layers=4, attention_head_dim=64, ffn_dim=1024)
    return folder


def compiled(forward):
    torch.compiler.reset()
    return torch.compile(forward, backend="aot_eager_decomp_partition", fullgraph=True)


@pytest.mark.parametrize(
    ("kind", "share", "wrap"),
    [
        ("fp8", 0.27, None),
        ("int8", 0.27, None),
        ("nf4", 0.16, None),
        pytest.param("fp8", 0.27, compiled, marks=pytest.mark.full),
    ],
)
def test_it_saves_memory_and_a_pass_keeps_no_decoded_weights(wide, kind, share, wrap):
    whole = load_file(next(wide.glob("transformer/*.safetensors")))
    size = sum(tensor.nbytes for name, tensor in whole.items() if name.startswith("blocks."))
    loaded = lora_denoiser(wide, {"memory.quantize": kind}, wrap=wrap)
    assert sum(stored_bytes(loaded.model, loaded.family, kind)) < share * size
    gradients(loaded.model)
    with tensor_memory(loaded.model.device) as usage:
        gradients(loaded.model)
    assert usage.peak < 0.25 * size


@pytest.mark.parametrize("kind", ["fp8", "nf4"])
def test_one_graph_serves_a_layer_at_any_length(tiny_model, kind):
    layer = lora_denoiser(tiny_model(), {"memory.quantize": kind}).blocks[0].ffn.net[2].base_layer
    torch.compiler.reset()
    fast = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, length in (("default", 5), ("fail_on_recompile", 9)):
        inputs = torch.randn(2, length, layer.in_features, device=layer.weight.device, requires_grad=True)
        with torch.compiler.set_stance(stance):
            found, expected = (torch.autograd.grad(call(inputs).square().sum(), inputs)[0] for call in (fast, layer))
        assert found.equal(expected)


@pytest.mark.full
def test_a_recomputed_block_compiles_to_one_graph(tiny_model):
    keys = WELL_CONDITIONED | {"memory.quantize": "nf4", "memory.stream_blocks": True}
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compile = partial(torch.compile, backend=backend, fullgraph=True)
    model = lora_denoiser(tiny_model(), keys, wrap=lambda forward: compile(recomputed(forward))).model
    expected = gradients(lora_denoiser(tiny_model(), keys, {"memory.stream_blocks": False}).model)
    for _ in range(2):
        assert_same_tensors(gradients(model, wan_output), expected, 1e-5)
    assert len(graphs) == 2  # the first block's input needs no gradient


def test_a_single_file_is_quantised_as_its_folder_is(tiny_model, tmp_path):
    keys = {"memory.quantize": "int8", "memory.stream_blocks": True}
    folder, files = split_into_files(tiny_model(), tmp_path, "wan", "original")
    found = gradients(lora_denoiser(folder, keys, {"model.files": files}).model)
    assert_equal_tensors(found, gradients(lora_denoiser(tiny_model(), keys).model))
