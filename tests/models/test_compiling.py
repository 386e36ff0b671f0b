import sysconfig
from functools import partial

import pytest
import torch

from finetune import Trainer, UserError
from finetune.config.training import TrainSettings
from finetune.core.communicator import Communicator
from finetune.models import compiling
from finetune.models.compiling import compiles
from tests.support.compilers import as_traced, compile_with
from tests.support.media import write_clip
from tests.support.ranks import FSDP2, rank, run_ranks
from tests.support.runs import MIXED_BUCKETS, assert_same_run, observe

pytestmark = pytest.mark.shallow

CPU, GPU = torch.device("cpu"), torch.device("cuda")
LARGE = 1e14  # FLOP in a pass of a 1.3B model


@pytest.fixture
def sound_probe(monkeypatch):
    monkeypatch.setattr(compiling, "compiler_fault", lambda device: None)


@pytest.fixture
def fresh_probe(monkeypatch):
    monkeypatch.setattr(compiling, "compiler_fault", compiling.compiler_fault.__wrapped__)


def test_auto_compiles_a_run_that_is_long_enough_for_its_device(sound_probe):
    assert compiles(TrainSettings(steps=2000), GPU, LARGE, Communicator())
    assert not compiles(TrainSettings(steps=50), GPU, LARGE, Communicator())
    assert compiles(TrainSettings(steps=50), CPU, LARGE, Communicator())
    assert not compiles(TrainSettings(steps=2000), CPU, 1e9, Communicator())
    assert not compiles(TrainSettings(steps=2000, compile=False), GPU, LARGE, Communicator())
    assert compiles(TrainSettings(steps=1, compile=True), CPU, 1, Communicator())


def test_amissing_compiler_is_named(fresh_probe, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert not compiles(TrainSettings(), CPU, LARGE, Communicator())
    assert "needs a C++ compiler" in caplog.text
    with pytest.raises(UserError, match=r"needs a C\+\+ compiler"):
        compiles(TrainSettings(compile=True), CPU, 0, Communicator())


def probe_without_headers(empty):
    for name in ("get_path", "get_paths"):  # as where python3-dev is not installed
        setattr(sysconfig, name, partial(without_headers, getattr(sysconfig, name), str(empty)))
    return compiling.compiler_fault(CPU)


def without_headers(find, empty, *args, **options):
    found = find(*args, **options)
    return empty if args[:1] == ("include",) else found | {"include": empty} if isinstance(found, dict) else found


@pytest.mark.slow
@pytest.mark.full
def test_the_probe_really_compiles(tmp_path, monkeypatch):
    assert compiling.compiler_fault(CPU) is None
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    (fault,) = run_ranks(probe_without_headers, 1, tmp_path)
    assert "Python.h: No such file" in fault and "python3-dev" in fault


def no_headers(graph, inputs):
    raise RuntimeError("C++ compile error\n\nmain.cpp:3:10: fatal error: Python.h: No such file or directory")


@pytest.fixture
def worth_compiling(monkeypatch):
    monkeypatch.setattr(compiling, "_WORK_THAT_REPAYS", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(compiling, "missing_compiler", lambda device: None)


def test_a_broken_compiler_shows_before_caching(
    new_recipe, fresh_probe, worth_compiling, monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(torch, "compile", compile_with(no_headers))
    with pytest.raises(UserError, match=r"Python\.h: No such file.*python3-dev.*set the key to false"):
        Trainer(new_recipe({"train.compile": True, "data.cache_dir": tmp_path}))
    assert not list(tmp_path.rglob("*.safetensors"))
    assert str(Trainer(new_recipe())._live.run.forwards).endswith("not compiled")
    assert "goes on uncompiled" in caplog.text and "python3-dev" in caplog.text


@pytest.mark.parametrize(
    "stages", [[no_headers], pytest.param([as_traced, no_headers], marks=pytest.mark.full)], ids=["forward", "backward"]
)
def test_a_failure_in_the_first_pass_costs_nothing(
    new_recipe, sound_probe, worth_compiling, monkeypatch, caplog, stages
):
    monkeypatch.setattr(torch, "compile", compile_with(*stages))
    keys = {"lora.dropout": 0.2, "data.buckets": MIXED_BUCKETS[:1]}
    assert_same_run([observe(new_recipe(keys), 2)], observe(new_recipe(keys, {"train.compile": False}), 2), 1e-6)
    assert caplog.text.count("goes on uncompiled") == 1


def with_a_broken_second_rank(recipe, probe_sees_it):
    compiling._WORK_THAT_REPAYS = {"cpu": 0}
    torch.compile = compile_with(no_headers if rank() else as_traced, as_traced)
    if not probe_sees_it:
        compiling.compiler_fault = lambda device: None
    with Trainer(recipe) as trainer:
        passes = trainer._live.run.forwards
        before = str(passes)
        trainer.step()
    with pytest.raises(UserError, match=r"cannot work on rank 1.*python3-dev"):
        Trainer(recipe.with_overrides({"train.compile": True})).step()
    return before, str(passes)


@pytest.mark.slow
@pytest.mark.parametrize("probe_sees_it", [True, pytest.param(False, marks=pytest.mark.full)])
def test_all_ranks_decide_alike(new_recipe, probe_sees_it):
    recipe = new_recipe({"data.buckets": MIXED_BUCKETS[:1]})
    expected = ("tuned; not compiled" if probe_sees_it else "tuned; compiled", "tuned; not compiled")
    assert run_ranks(with_a_broken_second_rank, 2, recipe, probe_sees_it, env=FSDP2) == [expected] * 2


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
def test_many_buckets_and_captions_share_three_graphs(new_recipe, sound_probe, tmp_path, monkeypatch, variant, keys):
    """The first block's input needs no gradient, and the last block is not recomputed. No code is generated."""
    sizes = [(9, 64, 96), (17, 64, 64), (25, 96, 64), (9, 128, 96), (17, 96, 96), (33, 64, 128)]
    for index, size in enumerate(sizes):
        write_clip(tmp_path / f"{index}.mp4", *size, seed=index, caption="waves " * (1 + 12 * index))
    buckets = [dict(zip(("frames", "height", "width"), size, strict=True)) for size in sizes]
    keys = keys | {"data.sources": [str(tmp_path)], "data.buckets": buckets, "train.batches_per_step": len(sizes)}
    keys |= {"train.activation_checkpointing": "attention"}
    graphs = []

    def count(graph, inputs, options):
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
