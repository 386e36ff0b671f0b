import time
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from finetune.data import build_cache, encoding
from finetune.errors import TrainingError
from finetune.families.wan.family import Wan
from tests.data.kit import PoolingFamily, fill, look
from tests.support.media import write_clip, write_still
from tests.support.variants import CPU, Variant, matrix


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("encode_pixels", r"fox\.mp4 in its bucket \(9 frames, height 32, width 32\)\. Lower `data.resolution`"),
        ("media_encoder", "loading the VAE"),
        ("text_encoder", "loading the text encoder"),
        ("encode_caption", "encoding captions"),
    ],
)
def test_an_encoder_that_runs_out_of_memory_is_a_message(method, message, tmp_path):
    write_clip(tmp_path / "clips/fox.mp4", caption="a fox")
    family = PoolingFamily()
    setattr(family, method, Mock(spec=[], side_effect=torch.OutOfMemoryError))
    with pytest.raises(TrainingError, match=message):
        fill(look(tmp_path, workers=0), family)


def test_entries_are_written_while_the_encoder_goes_on(tmp_path, monkeypatch):
    """The first write waits for the last clip to be encoded, which it could not if it held the encoder up."""
    for index in range(3):
        write_clip(tmp_path / f"clips/{index}.mp4", seed=index, caption="a fox")
    family, write, seen = PoolingFamily(), encoding.write_entry, []

    def slow_write(entry, tensors):
        deadline = time.monotonic() + 20
        while len(family.pixels) < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(len(family.pixels))
        write(entry, tensors)

    monkeypatch.setattr(encoding, "write_entry", slow_write)
    cache = fill(look(tmp_path, workers=0), family)
    assert set(seen) == {3} and all(cache.read(sample).mean.any() for sample in cache.survey.samples)


def test_a_write_that_fails_ends_the_caching(tmp_path, monkeypatch):
    write_clip(tmp_path / "clips/fox.mp4", caption="a fox")
    monkeypatch.setattr(encoding, "write_entry", Mock(side_effect=TrainingError("The disk is full.")))
    with pytest.raises(TrainingError, match="disk is full"):
        fill(look(tmp_path, workers=0))


@pytest.mark.parametrize("name", matrix({"wan21-t2v"}))
def test_a_batch_gives_each_what_it_gets_alone(name, tiny_model):
    variant = Variant(name, tiny_model(name))
    text, media = variant.text_encoder, variant.family.media_encoder(CPU)
    assert text.many or name.startswith(("hunyuan", "cosmos", "ltx2", "h3"))
    captions = ["a fox", "", " ".join(["a red fox"] * 40), "owl"]
    if text.many:
        assert_close(text.many(captions), [text(caption) for caption in captions], atol=1e-5, rtol=1e-4)
        assert_close(text.many(captions)[0], text.many(["a fox", "b", "c", "d"])[0], atol=0, rtol=0)
    if variant.family.geometry.min_frames == 1 and variant.family.vae_takes_batches:
        stills = [variant.pixels[:, :1], -variant.pixels[:, :1]]
        assert_close(media.many(stills), [media(still) for still in stills], atol=1e-4, rtol=1e-4)


def test_a_subclass_with_encoders_of_its_own_is_given_one_at_a_time(tiny_model):
    class Own(Wan):
        def encode_text(self, parts, caption):
            return super().encode_text(parts, caption.upper())

        def encode_media(self, parts, pixels):
            return super().encode_media(parts, -pixels)

    stock = Variant("wan21-t2v", tiny_model()).family
    family = Own(stock.source, stock.settings)
    assert family.text_encoder(CPU).many is None and family.media_encoder(CPU).many is None


@pytest.mark.gpu
def test_a_gpu_gets_bytes_and_full_batches(tiny_model, tmp_path, monkeypatch):
    for index in range(10):
        write_still(tmp_path / f"clips/{index}.png", seed=index, caption=f"still {index}")
    family, batches = Variant("wan21-t2v", tiny_model()).family, []
    found = look(tmp_path, geometry=family.geometry, buckets=[{"frames": 1, "height": 32, "width": 32}])
    on_cpu = build_cache(found, family, tmp_path / "cpu", device=CPU)
    filled, scale = encoding._encode_filled, torch.Tensor.div_

    def counted(encode, values, size):
        return filled(replace(encode, many=lambda rows: batches.append(len(rows)) or encode.many(rows)), values, size)

    monkeypatch.setattr(encoding, "_encode_filled", counted)
    scaled_on = set()
    monkeypatch.setattr(torch.Tensor, "div_", lambda self, by: scaled_on.add(self.device.type) or scale(self, by))
    on_gpu = build_cache(found, family, tmp_path / "gpu", device=torch.device("cuda"))
    assert batches == [8, 8, 16] and scaled_on == {"cuda"}
    for sample in found.samples:
        assert_close(on_gpu.read(sample).mean, on_cpu.read(sample).mean, atol=1e-2, rtol=1e-2)
        assert_close(on_gpu.text(sample.captions[0]), on_cpu.text(sample.captions[0]), atol=1e-3, rtol=1e-3)
