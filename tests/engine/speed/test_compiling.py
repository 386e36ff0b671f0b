from functools import partial

import pytest
import torch

from finetune import Trainer, UserError
from finetune.config.training import TrainSettings
from finetune.engine.speed.compiling import compiles
from tests.support.media import write_clip
from tests.support.runs import assert_same_run, observe

CPU, GPU = torch.device("cpu"), torch.device("cuda")
LARGE = 1e14  # FLOP in a pass of a 1.3B model


def test_auto_compiles_a_run_that_is_long_enough_for_its_device(monkeypatch):
    monkeypatch.setattr("finetune.engine.speed.compiling.find_spec", lambda name: True)
    assert compiles(TrainSettings(steps=2000), GPU, LARGE)
    assert not compiles(TrainSettings(steps=50), GPU, LARGE)
    assert compiles(TrainSettings(steps=50), CPU, LARGE)
    assert not compiles(TrainSettings(steps=2000), CPU, 1e9)
    assert not compiles(TrainSettings(steps=2000, compile=False), GPU, LARGE)
    assert compiles(TrainSettings(steps=1, compile=True), CPU, 1)


def test_a_missing_compiler_is_named(monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert not compiles(TrainSettings(), CPU, LARGE)
    assert "needs a C++ compiler" in caplog.text
    with pytest.raises(UserError, match=r"needs a C\+\+ compiler"):
        compiles(TrainSettings(compile=True), CPU, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("wan21-t2v", {"objective.frames_per_timestep": 1}),
        pytest.param("wan21-i2v", {"lora": None}, marks=pytest.mark.full),
        pytest.param("wan21-t2v", {"memory.quantize": "fp8", "memory.stream_blocks": True}, marks=pytest.mark.full),
        pytest.param("ltx-t2v", {"objective.frames_per_timestep": 1}, marks=pytest.mark.full),
    ],
)
def test_many_buckets_and_captions_share_three_graphs(new_recipe, tmp_path, monkeypatch, variant, keys):
    """The first block's input needs no gradient, and the last block is not recomputed. No code is generated."""
    sizes = [(9, 64, 96), (17, 64, 64), (25, 96, 64), (9, 128, 96), (17, 96, 96), (33, 64, 128)]
    for index, size in enumerate(sizes):
        write_clip(tmp_path / f"{index}.mp4", *size, seed=index, caption="waves " * (1 + 6 * index))
    buckets = [dict(zip(("frames", "height", "width"), size, strict=True)) for size in sizes]
    keys = keys | {"data.sources": [str(tmp_path)], "data.buckets": buckets, "train.batches_per_step": len(sizes)}
    keys |= {"train.activation_checkpointing": "attention"}
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=count, fullgraph=True))
    found = observe(new_recipe(keys, {"train.compile": True}, variant=variant), 1)

    assert 1 <= len(graphs) <= 3
    assert_same_run([found], observe(new_recipe(keys, variant=variant), 1))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["none", "attention", "full"])
@pytest.mark.hardware("Triton")
def test_on_a_gpu_a_warm_compiled_step_waits_for_the_device_once(new_recipe, mode):
    keys = {"train.compile": True, "train.precision": "bf16", "train.activation_checkpointing": mode}
    trainer = Trainer(new_recipe(keys, {"train.batches_per_step": 7, "data.caption_dropout": 0}))
    trainer.step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(warning.message) for warning in caught) == 1
