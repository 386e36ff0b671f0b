"""`data.inputs` as `batch.streams`: conditions, and streams that are scored beside the video."""

import logging

import pytest
import torch
from torch import nn

from finetune import StreamSpec, Trainer, UserError
from finetune.families.wan.family import Wan
from finetune.objectives.levels import shifted
from tests.support.media import write_clip, write_still
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import assert_same_run, observe

pytestmark = pytest.mark.shallow

JOINT = {"model.family": "tests.methods.test_streams:Joint"}


class Joint(Wan):
    """Denoises a depth video beside the picture, as further samples of the batch, and is given a reference."""

    def __init__(self, source, settings):
        super().__init__(source, settings)
        self.streams = {"depth": StreamSpec(scored=True, shift=3.0), "reference": StreamSpec(aligned=False)}

    def pack(self, batch, dtype):
        depth, arguments = batch.streams["depth"], super().pack(batch, dtype)
        hint = batch.streams["reference"].noisy.mean(2, keepdim=True)
        return arguments | {
            "hidden_states": torch.cat([batch.noisy + hint, depth.noisy]).to(dtype),
            "timestep": 1000 * torch.cat([batch.levels[:, 0], depth.levels[:, 0]]),
            "encoder_hidden_states": arguments["encoder_hidden_states"].repeat(2, 1, 1),
        }

    def unpack(self, output, batch):
        return dict(zip(("video", "depth"), output[0].chunk(2), strict=True))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for index in range(3):
        write_clip(folder / f"{index}.mp4", 13, seed=index, caption=f"waves {index}")
        write_clip(folder / f"{index}.depth.mp4", 13, seed=index)  # the same pixels, and so the same posterior
        write_still(folder / f"{index}.reference.png", 48, 64, seed=20 + index)
    buckets = [{"frames": 13, "height": 32, "width": 32}]
    return {"data.sources": [folder], "data.buckets": buckets, "data.inputs": {"depth": "aligned", "reference": "free"}}


def items_of(trainer):
    prefetcher = trainer._live.run.prefetcher
    update = prefetcher.plan(1, 0, 0)
    return update, [item for (item,) in prefetcher.work(update)]


def test_an_input_is_a_clean_condition_that_is_cut_into_chunks_only_if_it_is_aligned(new_recipe, inputs, caplog):
    keys = {"objective.chunks": {"frames": 1, "context": 1}, "train.batches_per_step": 1}
    with caplog.at_level(logging.WARNING):
        trainer = Trainer(new_recipe(inputs, keys))
    assert "`data.inputs.depth` is encoded, but neither wan nor the method reads it" in caplog.text
    update, items = items_of(trainer)
    mean, std = trainer._live.run.cache.read(update.slots[0].samples[0]).inputs["depth"]
    assert sorted(item.batch.start for item in items) == [0, 0, 1, 2]
    for item in items:
        batch = item.batch
        span = slice(batch.start, batch.start + batch.clean.shape[2])
        deviations = (batch.streams["depth"].clean[0] - mean[:, span]) / std[:, span]
        assert 0.8 < deviations.std() < 1.2, "a draw from the posterior of these very frames"
        assert batch.streams["reference"].clean.shape == (1, *mean[:, :1].shape)
        for stream in batch.streams.values():
            assert stream.noisy.equal(stream.clean) and stream.given.all()
            assert not stream.levels.any() and not stream.mask.any()
        assert item.weights.keys() == {"video"}


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_scored_stream_has_its_own_noise_levels_and_loss(new_recipe, inputs, on_gpu):
    trainer, outputs = Trainer(new_recipe(inputs, JOINT, {"train.batches_per_step": 1})), []
    trainer.model.register_forward_hook(lambda _, args, output: outputs.append(output[0].detach().cpu()))
    _, (item,) = items_of(trainer)
    batch, depth, report = item.batch, item.batch.streams["depth"], trainer.step()
    assert depth.levels.equal(shifted(batch.levels, 3.0)) and not depth.noise.equal(batch.noise)
    level = depth.levels[0, 0]
    torch.testing.assert_close(depth.noisy, (1 - level) * depth.clean + level * depth.noise)
    expected = {
        "video": nn.functional.mse_loss(outputs[0][:1], batch.noise - batch.clean).item(),
        "depth": nn.functional.mse_loss(outputs[0][1:], depth.noise - depth.clean).item(),
    }
    assert report.values == pytest.approx(expected, rel=1e-5)
    assert report.loss == pytest.approx(sum(expected.values()), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, pytest.param({"parallel.pipeline": 2}, marks=pytest.mark.full)])
def test_streams_train_alike_on_two_ranks(new_recipe, inputs, keys):
    ranks = run_ranks(observe, 2, new_recipe(inputs, JOINT, keys), 2, env=FSDP2)
    assert_same_run(ranks, observe(new_recipe(inputs, JOINT), 2))


def test_a_family_gets_the_inputs_that_it_declares_and_must_predict_those_it_scores(new_recipe, inputs, monkeypatch):
    with pytest.raises(UserError, match=r"Set `data.inputs: \{reference: free\}`"):
        Trainer(new_recipe(inputs, JOINT, {"data.inputs": {"depth": "aligned", "reference": "aligned"}}))
    monkeypatch.setattr(Joint, "unpack", lambda self, output, batch: output[0][:1])
    with pytest.raises(UserError, match="scores the stream 'depth'"):
        Trainer(new_recipe(inputs, JOINT)).step()
