"""Whole runs with quantised or streamed blocks: training, resuming, sampling and exporting, on each layout."""

import ctypes
import shutil
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file

from benchmarks.peak import tensor_memory
from finetune import Trainer
from finetune.cli import main
from finetune.engine import sample_videos as sampling
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.models.checks import check_weight_options
from finetune.models.quantize import QuantizedLinear, stored_bytes
from finetune.parallel.layout import Layout
from finetune.sampling import compare
from tests.parallel.test_memory import peak_since_reset, widened
from tests.support.exports import assert_same, loaded_deltas, true_deltas
from tests.support.low_memory import (
    KINDS,
    STREAM,
    Traffic,
    assert_equal_tensors,
    gradients,
    lora_denoiser,
    recomputed,
    rounded_copy,
    shards_integers,
)
from tests.support.ranks import DDP, FSDP2, HSDP, config, run_ranks
from tests.support.runs import FULL, WELL_CONDITIONED, assert_same_run, observe, weights_of
from tests.support.videos import difference, exact_frames, stock_frames

EXPERTS = "wan22-a14b-t2v"
BOTH = {"memory.quantize": "fp8", **STREAM}
SHORT = {"train.steps": 2, "train.batches_per_step": 1}
VIDEO = {"validation": {"steps": 2, "frames": 5, "height": 32, "width": 32, "prompts": ["a fox"]}}
M_MMAP_THRESHOLD = -3
full = pytest.mark.full


@pytest.mark.parametrize(
    "keys",
    [BOTH, *(pytest.param(keys, marks=full) for keys in (STREAM, *({"memory.quantize": k} for k in KINDS[1:])))],
    ids=str,
)
def test_a_run_resumes_and_exports_onto_the_original_weights(new_recipe, tiny_model, tmp_path, keys):
    with Trainer(new_recipe(SHORT, keys)) as trainer:
        trainer.step(), trainer.step()
        expected = weights_of(trainer)
    recipe = new_recipe(SHORT, keys)
    with Trainer(recipe) as trainer:
        trainer.step()
    # Streaming is no part of what defines a run.
    with Trainer(recipe.with_overrides({"memory.stream_blocks": not recipe.memory.stream_blocks})) as trainer:
        assert trainer.completed_steps == 1 and trainer.fit()
        assert_equal_tensors(weights_of(trainer), expected)
        merged = trainer.export(tmp_path / "merged", format="merged")

    deltas = true_deltas({name.removeprefix("transformer/"): value for name, value in expected.items()}, 3.0)
    stock = WanPipeline.from_pretrained(tiny_model())
    wanted = {
        name: value + deltas.get(name[: -len(".weight")], 0) for name, value in stock.transformer.state_dict().items()
    }
    assert_same(load_file(merged / "transformer/diffusion_pytorch_model.safetensors"), wanted)
    stock.load_lora_weights(recipe.output_dir / "export", weight_name="pytorch_lora_weights.safetensors")
    assert_same(loaded_deltas(stock.transformer), {name: delta for name, delta in deltas.items() if delta.any()})


@pytest.mark.parametrize("mode", ["attention", pytest.param("none", marks=full), pytest.param("full", marks=full)])
def test_two_experts_train_as_their_rounded_copies_do(new_recipe, tiny_model, tmp_path, monkeypatch, mode):
    traffic = Traffic(monkeypatch, decoys=True)
    keys = {"train.activation_checkpointing": mode, "train.batches_per_step": 2}
    rounded = {"model.path": rounded_copy(tiny_model(EXPERTS), tmp_path / "rounded", "fp8")}
    expected, found = (
        observe(new_recipe(keys, own, variant=EXPERTS), 3)
        for own in (rounded, BOTH | {"memory.offload_activations": True})
    )
    assert len({report.denoiser for report in found.reports}) == 2
    assert traffic.most == 2  # the idle expert keeps none
    for ours, theirs in zip(found.gradients, expected.gradients, strict=True):
        assert_equal_tensors(ours, theirs)


@full
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["attention", "full"])
def test_compiled_blocks_train_alike_over_mixed_buckets(new_recipe, monkeypatch, mode):
    """As the 24 GB recipes run: generated code with symbolic lengths, which two experts share."""
    keys = WELL_CONDITIONED | {"memory.quantize": "fp8", "train.activation_checkpointing": mode}
    expected, traffic = observe(new_recipe(keys, variant=EXPERTS), 3), Traffic(monkeypatch, decoys=True)
    moved = STREAM | {"memory.offload_activations": mode == "attention", "train.compile": True}
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))
    assert_same_run([observe(new_recipe(keys, moved, variant=EXPERTS), 3)], expected)
    assert len({report.denoiser for report in expected.reports}) == 2
    assert traffic.most == 2


def test_every_way_to_sample_stores_an_untrained_expert_alike(new_recipe, tiny_model, tmp_path, monkeypatch):
    build, stored = Family.pipeline, []

    def watched(*arguments, **options):
        pipeline = build(*arguments, **options)
        for model in (pipeline.transformer, pipeline.transformer_2):
            layer = model.blocks[1].attn1.to_q
            quantised = isinstance(getattr(layer, "base_layer", layer), QuantizedLinear)
            stored.append(quantised and bool(model.blocks[1]._forward_pre_hooks) and pipeline.vae.use_tiling)
        return pipeline

    monkeypatch.setattr(Family, "pipeline", watched)
    keys = {"model.experts": "high", "optimizer.lr": 0.05, "train.steps": 1, "memory.tile_vae": True}
    recipe = new_recipe(SHORT, BOTH, VIDEO, keys, variant=EXPERTS)
    with exact_frames(sampling) as validated, Trainer(recipe) as trainer:
        trainer.fit()
        live = stock_frames(trainer.pipeline(), "a fox", (5, 32, 32))
    with exact_frames(compare) as sampled:
        assert main(["sample", str(recipe.output_dir), "--prompt", "a fox"]) == 0
    assert len(stored) >= 6 and all(stored)

    stock = WanPipeline.from_pretrained(rounded_copy(tiny_model(EXPERTS), tmp_path / "rounded", "fp8"))
    untrained = stock_frames(stock, "a fox", (5, 32, 32))
    stock.load_lora_weights(next((recipe.output_dir / "export").rglob("pytorch_lora_weights.safetensors")))
    expected = stock_frames(stock, "a fox", (5, 32, 32))
    assert difference(untrained, expected) > 1
    for frames in (list(validated.values())[-1], live, next(iter(sampled.values()))):
        assert difference(frames, expected) <= 1


@pytest.mark.parametrize(
    ("keys", "layout", "message"),
    [
        (FULL | {"memory.quantize": "int8"}, Layout(), "`memory.quantize` is for a LoRA.*parallel.cpu_offload"),
        (FULL | STREAM, Layout(), "`memory.stream_blocks` is for a LoRA"),
        ({"memory.resident_blocks": 3}, Layout(), "Set `memory.stream_blocks: true`"),
        (STREAM, Layout(fsdp=True, shards=2), "cannot work with FSDP2 on 2.*parallel.cpu_offload: true"),
        ({"memory.quantize": "nf4"}, Layout(), r"needs bitsandbytes.*pip install bitsandbytes"),
    ],
)
def test_refusals(new_recipe, monkeypatch, keys, layout, message):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    check_weight_options(new_recipe(BOTH).memory, Layout(replicas=2), lora=True)
    with pytest.raises(UserError, match=message):
        check_weight_options(new_recipe(keys).memory, layout, lora="lora" not in keys)


def test_an_older_torch_refuses_to_shard_quantised_weights(new_recipe, monkeypatch):
    recipe = new_recipe({"memory.quantize": "int8"})
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0+cu130"))
    check_weight_options(recipe.memory, Layout(replicas=2), lora=True)
    with pytest.raises(UserError, match=r"needs torch 2\.13.*Upgrade torch"):
        check_weight_options(recipe.memory, Layout(fsdp=True), lora=True)


def test_a_refusal_comes_before_caching(new_recipe, tmp_path):
    with pytest.raises(UserError, match="is for a LoRA"):
        Trainer(new_recipe(FULL, STREAM, {"data.cache_dir": tmp_path}))
    assert not list(tmp_path.rglob("*.safetensors"))


def observe_each(cases):
    observed = []
    for environment, recipe in cases:
        with config(environment):
            observed.append(observe(recipe, 1))
    return observed


@pytest.mark.slow
@shards_integers
@pytest.mark.parametrize(
    ("kind", "processes", "layouts"),
    [
        ("fp8", 2, [(DDP, STREAM), (FSDP2, {})]),
        pytest.param(
            "nf4",
            2,
            [
                (DDP, {}),
                (FSDP2, {"parallel.cpu_offload": True}),
                (FSDP2, {"parallel.context": 2}),
                (FSDP2, {"parallel.pipeline": 2}),
            ],
            marks=full,
        ),
        pytest.param("int8", 4, [(HSDP, {})], marks=full),
    ],
)
def test_layouts_have_the_gradients_of_one_process(new_recipe, kind, processes, layouts):
    keys = {"memory.quantize": kind, "train.activation_checkpointing": "full"}
    expected = observe(new_recipe(keys), 1)
    cases = [(environment, new_recipe(keys, own)) for environment, own in layouts]
    for ranks in zip(*run_ranks(observe_each, processes, cases), strict=True):
        assert_same_run(ranks, expected)


@pytest.mark.slow
@full
@shards_integers
def test_sharding_in_half_precision_casts_neither_codes_nor_scales(new_recipe, tiny_model, tmp_path):
    keys = {"train.precision": "bf16", "train.batches_per_step": 2}
    rounded = {"model.path": rounded_copy(tiny_model(), tmp_path / "rounded", "int8")}
    cases = [(FSDP2, new_recipe(keys, own)) for own in (rounded, {"memory.quantize": "int8"})]
    expected, found = run_ranks(observe_each, 2, cases)[0]
    assert_equal_tensors(found.gradients[0], expected.gradients[0])


def measure(small, folder, keys):
    """Bytes: the blocks as stored, the rise in resident memory while they load, and the tensors of a pass."""
    # glibc keeps freed allocations under 32 MB, unless this threshold is set. A real model's matrices are larger.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)
    lora_denoiser(small, keys)  # for its imports
    peak_since_reset()
    baseline = psutil.Process().memory_info().rss
    loaded = lora_denoiser(folder, keys, wrap=recomputed)
    loading = peak_since_reset() - baseline
    with tensor_memory() as usage:
        gradients(loaded.model)
    return sum(stored_bytes(loaded.model, loaded.family, None)), loading, usage.peak


@pytest.fixture(scope="module")
def large(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large") / "model"
    yield folder, widened(tiny_model(), folder, num_layers=24, attention_head_dim=192, ffn_dim=2048)
    shutil.rmtree(folder)


@pytest.mark.slow
@full
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's peak memory")
@pytest.mark.parametrize("keys", [{}, *({"memory.quantize": kind} for kind in KINDS), STREAM, BOTH], ids=str)
def test_loading_and_training_take_little_more_than_is_stored(tiny_model, large, keys):
    folder, size = large
    [(stored, loading, in_pass)] = run_ranks(measure, 1, tiny_model(), folder, keys)
    on_device = in_pass + (0 if "memory.stream_blocks" in keys else stored)
    print(keys, f"stored {stored / 1e6:.0f}, loading {loading / 1e6:.0f}, device {on_device / 1e6:.0f} MB")
    assert stored < loading < stored + 0.12 * size
    assert in_pass < 0.12 * size
