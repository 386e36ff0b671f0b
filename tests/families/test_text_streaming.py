"""A text encoder that does not fit is read layer by layer, with the results of the whole one."""

from collections import Counter

import pytest
import torch
from transformers import DynamicCache

from finetune.config.model import ModelSettings
from finetune.core.pictures import Illustrated
from finetune.families import load_family, text_streaming
from finetune.weights.layers import LayerStack
from tests.support.variants import CPU

CAPTIONS = ["a fox", "a red ball rolls down a hill", "", "two dogs", "a fox"]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def whole(family, device=CPU):
    """The stock loader's encoder, with all of its layers."""
    parts = family.load_parts(family.text_components, device)
    return torch.no_grad()(lambda text: {name: one[0].cpu() for name, one in family.encode_text(parts, text).items()})


@pytest.fixture
def streamed(monkeypatch):
    """A family's encoder where it does not fit, and how often each layer has been read."""

    def load(family, device=CPU, room=10**9):
        reads, fill = Counter(), LayerStack.fill
        monkeypatch.setattr(LayerStack, "fill", lambda stack, index: reads.update([index]) or fill(stack, index))
        monkeypatch.setattr(text_streaming, "device_budget", lambda device: 1)
        monkeypatch.setattr(text_streaming, "room_for_passes", lambda resident, budget: room)
        return family.text_encoder(device), reads

    return load


FULL = ["ltx-t2v", "hunyuan-video", "hunyuan-video15", "flux", "cosmos25-t2v", "ltx2", "ltx23", "ltx25"]


@pytest.mark.parametrize("variant", ["wan21-t2v", "h3", *(pytest.param(one, marks=pytest.mark.full) for one in FULL)])
def test_many_captions_share_one_sweep_and_equal_the_whole_encoder(tiny_model, streamed, variant):
    family = load_family(ModelSettings(path=tiny_model(variant)))
    expected = list(map(whole(family), CAPTIONS))
    encode, reads = streamed(family)
    assert_equal(list(encode.map(encode, CAPTIONS)), expected)
    assert set(reads.values()) == {1}
    assert_equal(encode(CAPTIONS[1]), expected[1])
    assert torch.is_grad_enabled()


def test_h3_reads_51_layers_and_takes_pictures(tiny_model, streamed):
    family = load_family(ModelSettings(path=tiny_model("h3"), task="i2v"))
    picture = torch.randint(256, (64, 96, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    texts = [Illustrated("a fox", "key", (picture.numpy(),)), "a fox"]
    expected = list(map(whole(family), texts))
    assert_equal(family.text_encoder(CPU)(texts[0]), expected[0])
    encode, reads = streamed(family)
    assert_equal(list(encode.map(encode, texts)), expected)
    assert sorted(reads) == list(range(51))


def test_a_sweep_takes_as_many_captions_as_there_is_room_for(tiny_model, streamed):
    family = load_family(ModelSettings(path=tiny_model("ltx-t2v")))  # It pads every caption to one length.
    config = family.source.config("text_encoder")
    one = 4 * family.text_length * config["d_model"] * (config["num_layers"] + 1)
    for room, sweeps in ((0, 5), (2 * one, 3), (5 * one, 1)):
        encode, reads = streamed(family, room=room)
        assert len(list(encode.map(encode, CAPTIONS))) == 5 and reads[0] == sweeps


def test_a_paused_caption_holds_no_keys_and_values(tiny_model, streamed, monkeypatch):
    """For Gemma they are as large as its hidden states, by which a sweep's size is chosen."""
    encode, _ = streamed(load_family(ModelSettings(path=tiny_model("ltx23"))))
    monkeypatch.setattr(DynamicCache, "update", None)
    assert len(list(encode.map(encode, CAPTIONS[:2]))) == 2


def test_a_failure_in_one_caption_ends_the_sweep_and_leaves_the_encoder_usable(tiny_model, streamed):
    family = load_family(ModelSettings(path=tiny_model()))
    encode, _ = streamed(family)
    with pytest.raises(ZeroDivisionError):
        list(encode.map(lambda caption: 1 / len(caption) and encode(caption), CAPTIONS))
    assert torch.is_grad_enabled()
    twice = list(encode.map(lambda caption: (encode(caption), encode("a cat")), CAPTIONS[:2]))
    assert_equal(twice, [(whole(family)(caption), whole(family)("a cat")) for caption in CAPTIONS[:2]])


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["wan21-t2v", "h3", "ltx23"])
def test_on_a_gpu(tiny_model, streamed, variant):
    family, gpu = load_family(ModelSettings(path=tiny_model(variant))), torch.device("cuda", 0)
    expected = list(map(whole(family, gpu), CAPTIONS))
    assert_equal(family.text_encoder(gpu)(CAPTIONS[0]), expected[0])
    encode, reads = streamed(family, gpu)
    assert_equal(list(encode.map(encode, CAPTIONS)), expected)
    assert set(reads.values()) == {1}
