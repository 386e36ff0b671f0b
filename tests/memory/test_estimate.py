"""The estimate against the allocator's count of real steps."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.peak import tensor_memory
from benchmarks.step.widening import widened_kernels
from finetune import Trainer
from finetune.data import Bucket
from finetune.engine.resolve import resolve
from finetune.memory.estimate import Estimator
from finetune.memory.estimate.fake_tensors import GpuCasts
from finetune.memory.policy import CheckpointingPolicy
from finetune.models.memory_plan import MODES, MemoryPlan
from finetune.parallel.layout import Layout
from finetune.parallel.shards import local
from tests.support.helpers import write_helper
from tests.support.low_memory import planned
from tests.support.media import write_clip
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import FULL, small_recipe
from tests.support.samples import survey_of
from tests.support.tiny import builder
from tests.support.tiny.contract import Contract

SMALL = {"num_layers": 6, "num_attention_heads": 4, "attention_head_dim": 24, "ffn_dim": 384}
MEDIUM = {"num_layers": 8, "num_attention_heads": 4, "attention_head_dim": 48, "ffn_dim": 768}
LARGE = {"num_layers": 5, "num_attention_heads": 6, "attention_head_dim": 64, "ffn_dim": 2240}
DEEP = MEDIUM | {"num_layers": 16}
VACE = SMALL | {"num_layers": 12, "vace_layers": [0, 2, 4, 6, 8, 10]}
H3 = {"num_layers": 6, "hidden_size": 96, "attention_head_dim": 24, "ffn_dim": 256}
CHUNKS = {"objective.chunks": {"frames": 2, "context": 1}, "train.batches_per_step": 2}
DMD = {"method": {"name": "dmd", "student_every": 2}, "objective.student_steps": 2}
CHECKPOINTING = "train.activation_checkpointing"


def full(*values, **options):
    return pytest.param(*values, marks=pytest.mark.full, **options)


@pytest.fixture(scope="module")
def sized_recipe(tiny_model, tmp_path_factory):
    """A recipe of one bucket and a full-length caption, on a tiny pipeline whose denoisers have been enlarged."""
    root = tmp_path_factory.mktemp("sized")
    for seed in range(2):
        write_clip(root / f"clips/{seed}.mp4", 17, 128, 128, seed=seed, caption="waves " * 100)

    def recipe(config, overrides=(), variant="wan21-t2v"):
        model = shutil.copytree(tiny_model(variant), tmp_path_factory.mktemp("model") / "model")
        bucket = {"frames": 17, "height": 128, "width": 128}
        settings = {"data.buckets": [bucket], "data.caption_dropout": 0, "data.cache_dir": root / "cache"}
        settings |= {"lora.rank": 16, "train.batches_per_step": 1}
        made = small_recipe(model, root / "clips", model.parent / "run", settings).with_overrides(overrides)
        source = resolve(made)[1].source
        for name in {"transformer", "transformer_2"} & set(source.components):
            model = source.component_class(name).from_config(source.config(name) | config)
            model.save_pretrained(source.location(name))
        return made

    return recipe


def measured_and_estimated(recipe, plan=None):
    """Each as (all, the step's part). The estimate is made from the configs, as a plan's is."""
    trainer = Trainer(recipe)
    run = trainer._live.run
    plan = plan or MemoryPlan(recipe.train.activation_checkpointing)
    run.executor.checkpointing = CheckpointingPolicy(plan)
    trainer.step()
    run.forwards.residents.release()
    with tensor_memory(run.runtime.device) as usage:
        trainer.step()
    models = {role.module for roles in run.roles.models.values() for role in roles.values()}
    held = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
    helpers = (roles[run.roles.first].helper for roles in run.roles.models.values())
    held += [tensor for helper in helpers for pair in helper.values() for tensor in pair]
    held += [tensor for name, tensor in run.roles.tensors().items() if "weights/" not in name]
    gpu = run.runtime.device.type != "cpu"
    estimator = Estimator(run.recipe, run.family, run.runtime.layout, run.cache.survey, gpu=gpu)
    estimate = estimator.footprint(run.cache.survey.samples[0].bucket, plan)
    trainer._failed = True
    trainer.close()
    return (sum(local(tensor).nbytes for tensor in held) + usage.peak, usage.peak), (estimate.device, estimate.step)


def assert_near(measured, estimated):
    print(f"measured {measured}, estimated {estimated}: {estimated[0] / measured[0] - 1:+.1%}")
    assert estimated == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("config", "mode", "overrides", "variant"),
    [
        pytest.param(SMALL, "none", {}, "wan21-t2v", id="small"),
        pytest.param(MEDIUM, "attention", {}, "wan21-t2v", id="medium"),
        pytest.param(LARGE, "full", {}, "wan21-t2v", id="large"),
        full(MEDIUM, "full", FULL | {"train.ema": 0.9}, "wan21-t2v", id="full finetune"),
        full(SMALL, "none", FULL | {"train.batches_per_step": 2}, "wan21-t2v", id="accumulation"),
        full(DEEP, "none", FULL | {"memory.offload_activations": True}, "wan21-t2v", id="offloaded"),
        full(SMALL, "attention", CHUNKS, "wan21-t2v", id="chunks"),
        full(SMALL, "none", {"train.tuning": False, "objective.first_frame": 1}, "wan21-t2v", id="stock"),
        full(SMALL, "none", {"lora.targets": ["blocks.[345].attn1.to_q"]}, "wan21-t2v", id="late blocks"),
        full(SMALL, "full", {}, "wan22-a14b-i2v", id="two experts"),
        full(MEDIUM, "full", {"memory.quantize": "int8"}, "wan21-t2v", id="int8"),
        full(MEDIUM, "full", {"objective.guidance": 3}, "wan21-t2v", id="guidance"),
        full(MEDIUM, "full", DMD, "wan21-t2v", id="dmd"),
        full(MEDIUM, "attention", DMD | FULL, "wan21-t2v", id="dmd, full finetune"),
        full(VACE, "full", {}, "wan21-vace", id="vace"),
        full(VACE | {"num_layers": 20, "vace_layers": [0, 5, 10, 15]}, "attention", {}, "wan21-vace", id="deep vace"),
        full(VACE, "none", FULL, "wan21-vace", id="vace, full finetune"),
        full(VACE, "full", FULL, "wan21-vace", id="vace, full finetune, recomputed"),
        full({"num_layers": 6}, "attention", {}, "ltx-t2v", id="ltx"),
        full({"num_layers": 6}, "attention", {}, "ltx25", id="ltx2"),
        full(H3, "attention", {"data.buckets": [{"frames": 5, "height": 128, "width": 128}]}, "h3", id="h3, guided"),
        full({"num_layers": 4, "num_single_layers": 5}, "none", {}, "hunyuan-video", id="hunyuan"),
    ],
)
def test_the_estimate_is_near_a_real_steps_peak(sized_recipe, config, mode, overrides, variant):
    assert_near(*measured_and_estimated(sized_recipe(config, overrides | {CHECKPOINTING: mode}, variant)))


@pytest.mark.full
def test_helpers_count_where_they_lie(sized_recipe, tmp_path):
    plain = sized_recipe(MEDIUM, {CHECKPOINTING: "full"})
    folder, _ = write_helper(plain, tmp_path)
    size = sum(tensor.nbytes for tensor in load_file(folder / "helper.safetensors").values())
    footprints = []
    for helpers in ({}, {"samples": [folder]}, {"training": [folder] * 32}):
        recipe, family = resolve(plain.with_overrides({"model.helpers": helpers}))
        found = survey_of([bucket := Bucket(17, 128, 128, 1)])
        footprints.append(Estimator(recipe, family, Layout(), found, gpu=False).footprint(bucket, "full"))
    without, sampling, training = footprints
    assert (sampling.device, sampling.host) == (without.device, without.host + size)
    assert (training.weights, training.host) == (without.weights + 32 * size, without.host)
    assert_near(*measured_and_estimated(recipe))


@pytest.mark.full
@pytest.mark.parametrize("mode", ["full", "none"])
def test_the_estimate_is_near_a_step_of_self_forcing(sized_recipe, mode):
    recipe = sized_recipe(DEEP, {"objective.causal.frames": 1, "objective.student_steps": 1, CHECKPOINTING: mode})
    method = {"name": "self_forcing", "student_every": 2, "teacher": recipe.model.path}
    assert_near(*measured_and_estimated(recipe.with_overrides({"method": method})))


OFFLOAD = {"memory.offload_activations": True}


@pytest.mark.parametrize(
    ("plan", "keys"),
    [
        (MemoryPlan("attention", faster=3), {}),
        full(MemoryPlan("full", faster=9), {}),
        full(MemoryPlan("full", faster=1), {}),
        full(MemoryPlan("attention", faster=6), FULL),
        full(MemoryPlan("attention"), OFFLOAD),
        full(MemoryPlan("attention", resident_activations=10), OFFLOAD),
        full(MemoryPlan("full", faster=8, resident_activations=12), OFFLOAD),
        full(MemoryPlan("attention", resident_weights=7), {"memory.stream_blocks": True}),
    ],
    ids=str,
)
def test_the_estimate_of_a_plan_is_near_its_real_peak(sized_recipe, plan, keys):
    config = SMALL | {"num_layers": 16}
    (_, measured), (_, estimated) = measured_and_estimated(
        sized_recipe(config, keys | {CHECKPOINTING: plan.mode}), plan
    )
    print(f"{plan}: measured {measured}, estimated {estimated}: {estimated / measured - 1:+.1%}")
    assert estimated == pytest.approx(measured, rel=0.15)


@pytest.mark.full
@pytest.mark.parametrize("offload", [False, True])
def test_the_estimate_is_near_a_real_step_with_the_24_gb_recipes_settings(sized_recipe, offload):
    keys = {CHECKPOINTING: "full", "train.precision": "bf16", "optimizer.name": "adamw8bit"}
    keys |= {"memory.quantize": "fp8", "memory.stream_blocks": True, "memory.offload_activations": offload}
    with widened_kernels():
        (_, measured), (_, estimated) = measured_and_estimated(sized_recipe(LARGE | {"num_layers": 12}, keys))
    print(f"measured {measured}, estimated {estimated}: {estimated / measured - 1:+.1%}")
    assert estimated == pytest.approx(measured, rel=0.15)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_the_estimate_is_near_a_gpus_peak_in_bf16(sized_recipe, mode):
    assert_near(*measured_and_estimated(sized_recipe(LARGE, {CHECKPOINTING: mode, "train.precision": "bf16"})))


def frame_levels(frames, generator):
    return torch.rand(frames, generator=generator)


def test_custom_levels_for_each_frame_count_as_the_recipes_own_do(new_recipe):
    def step(keys):
        bucket = Bucket(33, 128, 128, 1)
        return planned(new_recipe({"train.tuning": False}, keys), bucket)[0].footprint(bucket, "none").step

    custom = step({"objective.noise_levels": f"{__name__}:frame_levels"})
    assert custom == step({"objective.frames_per_timestep": 1}) > step({})


@pytest.mark.full
def test_a_trainers_own_levels_reach_the_estimate(sized_recipe):
    def estimates(keys, **functions):
        recipe = sized_recipe(SMALL, {"train.tuning": False, "memory.device_gb": 0.1} | keys)
        return Trainer(recipe, **functions)._live.run.executor.checkpointing.notes

    assert estimates({}, noise_levels=frame_levels) == estimates({"objective.frames_per_timestep": 1}) != estimates({})


def test_an_argument_by_keyword_is_cast_as_a_gpu_casts_it(recwarn):
    half = torch.ones(2, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16), GpuCasts():
        assert torch.nn.functional.rms_norm(half, [4], weight=half[0]).dtype == torch.float32
    assert not recwarn


def each_layout(recipes):
    return [measured_and_estimated(recipe) for recipe in recipes]


@pytest.mark.full
@pytest.mark.slow
def test_the_estimate_is_near_the_peak_of_the_fullest_rank(sized_recipe):
    layouts = [{}, {"parallel.context": 2}, {"parallel.tensor": 2}, {"parallel.pipeline": 2}]
    common = FULL | {CHECKPOINTING: "none", "train.batches_per_step": 2}
    ranks = run_ranks(each_layout, 2, [sized_recipe(SMALL, common | layout) for layout in layouts], env=FSDP2)
    fullest = [max(results) for results in zip(*ranks, strict=True)]
    print(fullest)
    for measured, estimated in fullest:
        assert_near(measured, estimated)


@pytest.mark.full
@pytest.mark.parametrize(
    "variant",
    ["wan21-i2v", "skyreels-df", "hunyuan-video15", "cogvideox-5b-i2v", "cosmos1-i2v", "cosmos25-t2v", "flux"],
)
def test_other_families_are_estimated_and_stay_under_the_crude_bound(variant, new_recipe):
    recipe = new_recipe(getattr(builder(variant), "contract", Contract()).recipe, variant=variant)
    geometry = resolve(recipe)[1].geometry
    size = geometry.fixed_size or tuple(4 * step for step in geometry.multiple)
    bucket = Bucket(max(geometry.min_frames, geometry.longest_length(17)), *size, 2)
    estimator, bound = planned(recipe, bucket)
    need = estimator.footprint(bucket, "none")
    assert 0 < need.step < need.device + need.host < bound


@pytest.mark.full
def test_an_outside_family_is_estimated_with_its_extras_and_added_modules(new_recipe):
    settings = {"model.family": "examples.action_family:ActionWan", "data.extras": {"actions": "per_frame"}}
    recipe, family = resolve(new_recipe(settings))
    bucket = Bucket(9, 32, 32)
    survey = survey_of([bucket], extras=(("actions", (30, 2), ""),))
    need = Estimator(recipe, family, Layout(), survey, gpu=False).footprint(bucket, "full")
    added = sum(parameter.numel() for parameter in family.added_modules("transformer")["action_encoder"].parameters())
    assert need.state == 8 * (15872 + added)


@pytest.mark.full
def test_what_is_moved_off_the_device_is_counted_on_the_host(new_recipe):
    bucket = Bucket(33, 256, 256)

    def need(overrides, layout=None):
        return planned(new_recipe(overrides), bucket, layout=layout)[0].footprint(bucket, "none")

    plain, offloaded = need({}), need({"memory.offload_activations": True, "memory.stream_blocks": True})
    assert offloaded.weights < plain.weights and offloaded.step < 0.7 * plain.step
    assert offloaded.host - plain.host > plain.device - offloaded.device
    sharded = need({"parallel.cpu_offload": True}, Layout(fsdp=True))
    assert sharded.weights == sharded.state == 0 and sharded.host > plain.host + plain.state
    assert need({"optimizer.name": "adamw8bit"}).state == pytest.approx(plain.state / 4, rel=0.05)


@pytest.mark.full
def test_buckets_between_the_traced_ones_are_near_their_own_trace_and_no_random_number_is_drawn(new_recipe):
    buckets, before = [Bucket(frames, 128, 128) for frames in (5, 33, 81)], torch.get_rng_state()
    recipe = new_recipe({"lora.dropout": 0.1})
    between, alone = (planned(recipe, *some)[0].footprint(buckets[1], "none") for some in (buckets, buckets[1:2]))
    assert between.step == pytest.approx(alone.step, rel=0.05)
    assert torch.get_rng_state().equal(before)
