"""Streaming changes where blocks wait, and nothing else. On a CPU the device's copy is a real second one."""

import gc
from itertools import pairwise

import pytest
import torch

from benchmarks.peak import tensor_memory
from finetune import Trainer
from finetune.models.quantize import stored_bytes
from finetune.models.streaming import resident_blocks
from tests.parallel.test_memory import widened
from tests.support.low_memory import (
    STREAM,
    Traffic,
    assert_equal_tensors,
    gradients,
    lora_denoiser,
    recomputed,
    wan_output,
)
from tests.support.variants import Variant

ONE_OF_EACH = [
    *("wan21-i2v", "skyreels-df", "ltx-t2v", "hunyuan-video", "hunyuan-video15"),
    *("cogvideox-2b", "cosmos1-t2v", "flux"),
]


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch)


@pytest.mark.parametrize(
    ("keys", "wrap"),
    [({}, None), ({}, recomputed), ({"memory.quantize": "nf4"}, None), ({"train.precision": "bf16"}, recomputed)],
)
def test_gradients_are_unchanged_with_two_blocks_on_the_device(tiny_model, traffic, keys, wrap):
    expected = gradients(lora_denoiser(tiny_model(), keys, wrap=wrap).model)
    model = lora_denoiser(tiny_model(), keys, STREAM, wrap=wrap).model
    for _ in range(2):
        assert_equal_tensors(gradients(model), expected)
    assert traffic.copies == [0, 1, 2, 3, 1, 0, 1, 2, 3, 1, 0]
    assert (traffic.most, traffic.resident()) == (2, [0])


@pytest.mark.parametrize(("count", "copies"), [(1, 10), (3, 6), (5, 2), (6, 0), (99, 0)])
def test_resident_blocks_are_not_copied_again(tiny_model, tmp_path, traffic, count, copies):
    widened(tiny_model(), tmp_path / "model", num_layers=8)
    expected = gradients(lora_denoiser(tmp_path / "model").model)
    model = lora_denoiser(tmp_path / "model", STREAM, {"memory.resident_blocks": count}, wrap=recomputed).model.train()
    for _ in range(2):
        traffic.copies.clear()
        assert_equal_tensors(gradients(model), expected)
    assert len(traffic.copies) <= copies + 1 and traffic.most == min(count + 2, 8)
    with torch.no_grad():
        wan_output(model.eval())
    assert traffic.resident() == [0]


def test_resident_blocks_are_as_many_as_asked_and_evenly_spread():
    for blocks in range(4, 62):
        for count in range(1, blocks - 2):
            chosen = [0, *sorted(resident_blocks(count, blocks))]
            gaps = [later - earlier for earlier, later in pairwise(chosen)]
            assert len(gaps) == count and 1 <= min(gaps) >= max(gaps) - 1 and chosen[-1] == blocks - 1


def test_only_the_expert_that_trains_has_resident_blocks_and_a_pipeline_finds_none(new_recipe, traffic):
    keys = {"memory.resident_blocks": 4, "train.batches_per_step": 1, "objective.timesteps": "uniform"}
    trainer, seen = Trainer(new_recipe(STREAM, keys, {"objective.shift": 7.0}, variant="wan22-a14b-t2v")), set()
    while len(seen) < 2:
        trainer.step()
        seen.add(tuple(traffic.resident()))
    assert seen == {(0, 1, 2, 3), (4, 5, 6, 7)} and traffic.most == 4
    trainer.pipeline()
    assert traffic.resident() == []


def test_the_next_block_is_on_its_way_while_one_runs(tiny_model, traffic):
    loaded, forward, backward = lora_denoiser(tiny_model(), STREAM), [], []
    for block in loaded.blocks:
        block.ffn.register_forward_pre_hook(lambda *_: forward.append(traffic.resident()))
        block.attn1.to_v.lora_A.default.weight.register_hook(lambda _: backward.append(traffic.resident()))
    gradients(loaded.model)
    assert forward == [[0, 1], [1, 2], [2, 3], [2, 3]]
    assert backward == [[2, 3], [1, 2], [0, 1], [0]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_sampling_goes_round_and_the_weights_stay_readable(tiny_model, traffic, mode):
    plain, model = lora_denoiser(tiny_model()).model, lora_denoiser(tiny_model(), STREAM).model
    with mode():
        assert all(wan_output(model).equal(wan_output(plain)) for _ in range(2))
    assert (traffic.copies, traffic.most, traffic.resident()) == ([0, 1, 2, 3] * 2 + [0], 2, [0])
    assert list(model.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0, check_device=False)
    assert_equal_tensors(gradients(model), gradients(plain))


@pytest.mark.parametrize("targets", [["blocks.2.attn1.to_v"], ["proj_out"], ["condition_embedder.time_proj"]])
def test_blocks_without_adapters(tiny_model, traffic, targets):
    plain, model = (lora_denoiser(tiny_model(), {"lora.targets": targets}, keys).model for keys in ({}, STREAM))
    assert_equal_tensors(gradients(model), gradients(plain))
    assert traffic.most == 2


def test_blocks_that_hand_their_input_on(tiny_model):
    plain, streamed = (lora_denoiser(tiny_model(), keys) for keys in ({}, STREAM))
    for block in (*plain.blocks[2:], *streamed.blocks[2:]):
        block.forward = lambda hidden, *_: hidden
    assert_equal_tensors(gradients(streamed.model), gradients(plain.model))


def test_two_forward_passes_share_one_backward_pass(tiny_model):
    plain, model = (lora_denoiser(tiny_model(), keys).model for keys in ({}, STREAM))

    def both(model):
        return wan_output(model, 4).sum() + wan_output(model, 6).sum()

    assert_equal_tensors(gradients(model, both), gradients(plain, both))


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_error_in_mid_pass_does_no_harm(tiny_model, traffic, where):
    loaded = lora_denoiser(tiny_model(), STREAM, wrap=recomputed)
    expected, layer = gradients(loaded.model), loaded.blocks[2].attn1.to_v

    def fail(*_):
        raise torch.OutOfMemoryError

    register = layer.register_forward_hook if where == "forward" else layer.lora_A.default.weight.register_hook
    with register(fail), pytest.raises(torch.OutOfMemoryError):
        gradients(loaded.model)
    assert_equal_tensors(gradients(loaded.model), expected)
    assert (traffic.most, traffic.resident()) == (2, [0])


def test_a_pass_needs_the_memory_of_two_blocks(tiny_model, tmp_path):
    widened(tiny_model(), tmp_path / "model", num_layers=6, attention_head_dim=64, ffn_dim=1024)
    loaded = lora_denoiser(tmp_path / "model", STREAM, wrap=recomputed)
    with tensor_memory(loaded.model.device) as usage:
        gradients(loaded.model)
    assert 2 < usage.peak / stored_bytes(loaded.model, loaded.family, None)[0] < 2.3


@pytest.mark.full
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_every_family_is_quantised_and_streamed(tiny_model, traffic, name):
    variant, traffic.decoys = Variant(name, tiny_model(name)), True
    keys, batch = variant.overrides | {"memory.quantize": "int8"}, variant.batch()
    loaded = [lora_denoiser(variant.folder, *layers).model for layers in ([variant.overrides], [keys], [keys, STREAM])]
    exact, quantised, streamed = (
        gradients(model, lambda model: variant.predict(model, batch.to(model.device))) for model in loaded
    )
    assert_equal_tensors(streamed, quantised)
    exact, quantised = (torch.cat([value.flatten() for value in found.values()]) for found in (exact, quantised))
    assert 0 < (quantised - exact).norm() < 0.05 * exact.norm()
    assert 0 < traffic.most <= 2


@pytest.mark.gpu
def test_blocks_wait_in_pinned_memory_which_is_given_back(tiny_model):
    loaded = lora_denoiser(tiny_model(), STREAM)
    gradients(loaded.model)
    layer = loaded.blocks[2].attn1.to_v
    weight = layer.base_layer.weight.detach()
    assert weight.is_pinned() and layer.lora_A.default.weight.is_cuda
    del loaded, layer
    gc.collect()
    assert not weight.is_pinned()


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["computing", "copying"])
@pytest.mark.hardware("streams that can be stalled")
def test_neither_stream_overtakes_the_other(tiny_model, traffic, slow):
    with torch.no_grad():
        expected = wan_output(lora_denoiser(tiny_model()).model)
        loaded = lora_denoiser(tiny_model(), STREAM)

        def stall(*_):
            with torch.cuda.stream(traffic.blocks[0]._side if slow == "copying" else None):
                torch.cuda._sleep(10**8)

        for block in loaded.blocks:
            block.attn1.register_forward_pre_hook(stall)
        assert all(wan_output(loaded.model).equal(expected) for _ in range(3))
