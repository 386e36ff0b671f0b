"""ComfyUI's int8, with and without ConvRot."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from finetune.core.seeding import generator
from finetune.errors import UserError
from finetune.weights.single_file.quantised import stored_tensors
from finetune.weights.tensors import TensorFile
from tests.support.sound_files import int8, marker

WEIGHT = torch.randn(24, 512, generator=generator("weight"))


def opened(folder, tensors, metadata=None):
    save_file(tensors, folder / "file", metadata)
    return stored_tensors(TensorFile(folder / "file"), ["layer.weight"], "")["layer.weight"]


def layer(codes, scale, **settings):
    described = marker(format="int8_tensorwise", **settings)
    return {"layer.weight": codes, "layer.weight_scale": scale, "layer.comfy_quant": described}


@pytest.mark.parametrize("group", [1, 4, 16, 64, 256])
def test_it_decodes_to_the_values_that_were_stored(tmp_path, group):
    stored, values = int8({"layer.weight": WEIGHT}, largest=group)
    found = opened(tmp_path, stored).read()
    torch.testing.assert_close(found, values["layer.weight"], rtol=0, atol=1e-6)
    assert (found - WEIGHT).norm() < 0.01 * WEIGHT.norm()


def test_it_decodes_as_comfy_kitchen_was_seen_to(tmp_path):
    """Every 32nd column of what version 0.2.44 made of these codes."""
    codes = (torch.arange(512) ** 2 % 255 - 127).to(torch.int8)[None]
    found = opened(tmp_path, layer(codes, torch.tensor([[0.5]]), convrot=True, convrot_groupsize=256)).read()
    first = [-97.5, -61.625, -25.625, -45.5, -1.625, -13.5, -25.5, 34.375]
    second = [-73.09375, 10.71875, -16.90625, -20.71875, -24.53125, -20.34375, -16.28125, 59.65625]
    assert found[0, ::32].tolist() == first + second


@pytest.mark.parametrize("group", [None, 16, 64, 256])
def test_it_equals_comfy_kitchen_where_that_is_installed(tmp_path, group):
    layout = pytest.importorskip("comfy_kitchen.tensor").TensorWiseINT8Layout
    settings = {"convrot": True, "convrot_groupsize": group} if group else {}
    codes, parameters = layout.quantize(WEIGHT, per_channel=bool(group), **settings)
    found = opened(tmp_path, layer(codes, parameters.scale, **settings)).read()
    expected = layout.dequantize(codes, parameters)
    print(group, (found - expected).abs().max() / expected.abs().max())
    assert (found - expected).abs().max() < 1e-6 * expected.abs().max()


def test_the_description_may_be_in_the_header_and_the_group_defaults_to_256(tmp_path):
    stored, values = int8({"layer.weight": WEIGHT})
    del stored["layer.comfy_quant"]
    layers = {"layers": {"layer": {"format": "int8_tensorwise", "convrot": True}}}
    found = opened(tmp_path, stored, {"_quantization_metadata": json.dumps(layers)}).read()
    torch.testing.assert_close(found, values["layer.weight"], rtol=0, atol=1e-6)


@pytest.fixture(scope="module")
def rotated(tmp_path_factory):
    return opened(tmp_path_factory.mktemp("rotated"), int8({"layer.weight": WEIGHT}, largest=64)[0])


def slices(size):
    return st.builds(slice, st.integers(0, size), st.integers(0, size))


@given(rows=slices(24), columns=slices(512))
def test_a_ranks_share_is_bit_equal_to_that_part_of_the_whole(rotated, rows, columns):
    assert torch.equal(rotated.read((rows, columns)), rotated.read()[rows, columns])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"layer.comfy_quant": None}, "nothing says whether it was rotated"),
        ({"layer.weight_scale": None}, "has no scale"),
        ({"layer.weight_scale": torch.ones(24, 2)}, "each block"),
        ({"layer.comfy_quant": marker(format="int8_tensorwise", convrot=True, convrot_groupsize=128)}, "groups of 128"),
        ({"layer.comfy_quant": marker(format="int8_tensorwise", convrot=True, convrot_groupsize=1024)}, "of 1024"),
        ({"layer.comfy_quant": marker(format="convrot_w4a4")}, "convrot_w4a4"),
        ({"layer.comfy_quant": torch.zeros(3, dtype=torch.uint8)}, "not ComfyUI's"),
    ],
)
def test_what_would_decode_wrongly_is_refused(tmp_path, changes, words):
    tensors = int8({"layer.weight": WEIGHT})[0] | changes
    with pytest.raises(UserError, match=words):
        opened(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None})
