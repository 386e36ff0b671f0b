from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from finetune.families.base import SampleRequest, to_frames
from tests.support.variants import CPU, Variant


@pytest.fixture
def skyreels(tiny_model):
    return lambda **objective: Variant("skyreels-df", tiny_model("skyreels-df"), {"objective": objective})


def batch_of(variant, frames):
    clean = torch.randn(2, 16, frames, 4, 6, generator=torch.Generator().manual_seed(0))
    return variant.batch(torch.linspace(0.1, 0.9, frames), clean=clean, per_frame=True)


@pytest.mark.parametrize(
    ("objective", "block"),
    [
        ({}, 1),
        ({"frames_per_timestep": 3}, 3),
        ({"chunks": {"frames": 2, "context": 4}}, 2),
        ({"chunks": {"frames": 6, "context": 3}, "frames_per_timestep": 3}, 3),
    ],
)
def test_the_block_size_comes_from_the_recipe_and_gives_the_stock_mask(skyreels, objective, block, caplog):
    variant = skyreels(**objective)
    assert not caplog.records
    # A copy, since weights that are mapped from a file lie unaligned, and kernels then round differently.
    model, stock, batch = variant.denoiser(), deepcopy(variant.stock.transformer), batch_of(variant, 6)
    stock._set_ar_attention(variant.family.call_settings()["causal_block_size"])
    assert_close(variant.predict(model, batch), variant.predict(stock, batch), atol=0, rtol=0)
    assert model.config.num_frame_per_block == stock.config.num_frame_per_block == block


@pytest.mark.parametrize("frames", [1, 2, 4, 5])
def test_a_frame_sees_its_own_block_and_the_earlier_ones_at_any_length(skyreels, frames):
    variant = skyreels(frames_per_timestep=3)
    model, batch = variant.denoiser(), batch_of(variant, frames)
    with torch.no_grad():
        before = variant.predict(model, batch)
        for frame in range(frames):
            noisy = batch.noisy.index_fill(2, torch.tensor(frame), 1.0)
            moved = (variant.predict(model, replace(batch, noisy=noisy)) != before).any(dim=(0, 1, 3, 4))
            assert moved.tolist() == [other // 3 >= frame // 3 for other in range(frames)]


def test_a_recomputed_block_keeps_its_own_mask(skyreels):
    variant, gradients = skyreels(frames_per_timestep=2), []
    for recompute in False, True:
        model = variant.denoiser()
        if recompute:
            model.enable_gradient_checkpointing()
        sum(variant.predict(model, batch_of(variant, frames)).square().mean() for frames in (3, 5)).backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients)


def test_sampling_with_another_block_size_does_not_change_training(skyreels):
    variant = skyreels(frames_per_timestep=2)
    model, batch = variant.denoiser(), batch_of(variant, 6)
    before = variant.predict(model, batch)
    stock = variant.call_stock(num_inference_steps=2, causal_block_size=3)
    variant.stock = variant.family.pipeline({"transformer": model}, CPU)
    assert_close(variant.call_stock(num_inference_steps=2, causal_block_size=3), stock)
    assert_close(variant.predict(model, batch), before, atol=0, rtol=0)


def test_a_sample_of_any_length_is_the_start_of_whole_blocks(skyreels):
    variant = skyreels(frames_per_timestep=2)
    pipeline = variant.family.pipeline({"transformer": variant.denoiser()}, CPU, text=False)
    request = SampleRequest(
        text=variant.text(), negative=variant.text(""), frames=9, height=32, width=48, steps=2, seed=3
    )
    stock = to_frames(variant.call_stock(num_frames=13, num_inference_steps=2))
    assert_close(variant.family.generate(pipeline, request), stock[:9], atol=1, rtol=0)


def test_chunks_that_start_inside_a_block_are_pointed_out(skyreels, caplog):
    skyreels(chunks={"frames": 3, "context": 2})
    assert "multiples of 3" in caplog.text


def test_sixteen_frames_a_second_is_the_other_index(tiny_model):
    variant = Variant("skyreels-df", tiny_model("skyreels-df"), {"data.fps": 16})
    assert variant.family.pack(variant.batch(), torch.float32)["fps"] == [0]
    assert variant.family.call_settings()["fps"] == 16
