import re
from math import inf

import pytest
import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch

from finetune import Trainer, UserError
from finetune.engine.attention import KERNELS, Timing, fastest, time_kernels
from finetune.models import attention, compiling
from finetune.models.attention import AttentionShape, Trial
from tests.support.compilers import compile_with
from tests.support.media import write_clip
from tests.support.ranks import FSDP2, rank, run_ranks
from tests.support.runs import WELL_CONDITIONED, assert_same_run, observe


def test_the_back_end_runs_self_attention_and_trains_the_same(new_recipe):
    keys = WELL_CONDITIONED | {"train.batches_per_step": 1}
    trainer = Trainer(new_recipe(keys, {"train.attention_backend": "_native_math"}))
    with torch.profiler.profile() as profile:
        trainer.step()
    names = [event.name for event in profile.events()]
    assert names.count("aten::_scaled_dot_product_attention_math") == 4
    assert names.count("aten::_scaled_dot_product_flash_attention_for_cpu") == 4
    found = observe(new_recipe(keys, {"train.attention_backend": "_native_math"}), 1)
    assert_same_run([found], observe(new_recipe(keys), 1))


@pytest.mark.parametrize(
    ("variant", "name", "message"),
    [
        ("wan21-t2v", "flsh", "not one of diffusers' back ends, which are: flash, "),
        ("wan21-t2v", "xformers", "cannot train with float32 attention"),
        ("cogvideox-2b", "native", "always uses torch's attention"),
    ],
)
def test_a_back_end_that_cannot_work_is_refused(new_recipe, variant, name, message):
    bucket = {"data.buckets": [{"frames": 1, "height": 32, "width": 32}]}
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(bucket, {"train.attention_backend": name}, variant=variant))


def test_a_kernel_that_passes_no_gradient_to_its_keys_is_refused(new_recipe, monkeypatch):
    def for_inference(query, key, value, **options):
        return attention_dispatch._native_attention(query, key.detach(), value, **options)

    name = attention_dispatch.AttentionBackendName._NATIVE_MATH
    monkeypatch.setitem(attention_dispatch._AttentionBackendRegistry._backends, name, for_inference)
    with pytest.raises(UserError, match="gives wrong gradients"):
        Trainer(new_recipe({"train.attention_backend": name.value}))


def test_a_kernel_gets_one_dtype_though_the_norms_return_fp32_as_on_cuda(new_recipe, monkeypatch):
    seen, rms_norm = set(), F.rms_norm

    def noting(query, key, value, **options):
        seen.update((query.dtype, key.dtype, value.dtype))
        return attention_dispatch._native_attention(query, key, value, **options)

    name = attention_dispatch.AttentionBackendName._NATIVE_MATH
    monkeypatch.setitem(attention_dispatch._AttentionBackendRegistry._backends, name, noting)
    monkeypatch.setattr(F, "rms_norm", lambda *args: rms_norm(*args).float())
    keys = {"train.attention_backend": name.value, "train.precision": "bf16", "train.batches_per_step": 1}
    observe(new_recipe(keys, {"train.tuning": False}), 1)
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize(
    ("variant", "frames"), [("h3", 1), ("ltx25", 1), pytest.param("ltx25", 9, marks=pytest.mark.full)]
)
def test_a_chosen_kernel_gets_no_single_key_and_no_cross_attention(new_recipe, variant, frames, monkeypatch):
    """H3's null prompt is one token, and so is the sound of a still in LTX-2."""
    lengths = set()

    def noting(query, key, value, **options):
        lengths.add((query.shape[1], key.shape[1]))
        return attention_dispatch._native_attention(query, key, value, **options)

    name = attention_dispatch.AttentionBackendName._NATIVE_MATH
    monkeypatch.setitem(attention_dispatch._AttentionBackendRegistry._backends, name, noting)
    keys = {"train.attention_backend": name.value, "data.buckets": [{"frames": frames, "height": 32, "width": 64}]}
    observe(new_recipe(keys, {"train.batches_per_step": 1}, variant=variant), 1, lambda *_: lengths.clear())
    assert lengths and all(queries == keys > 1 for queries, keys in lengths)


def test_a_kernel_that_takes_no_mask_can_be_chosen_through_diffusers(new_recipe):
    keys = WELL_CONDITIONED | {"train.batches_per_step": 1}
    found = observe(new_recipe(keys), 1, lambda trainer, _: trainer.model.set_attention_backend("_native_flash"))
    assert_same_run([found], observe(new_recipe(keys), 1))


AUTO = {"train.attention_backend": "auto"}
CPU = torch.device("cpu")
BACKENDS = attention_dispatch._AttentionBackendRegistry._backends


@pytest.mark.parametrize("masked", [False, True])
def test_the_reference_is_attention_however_many_queries_it_takes_at_once(masked, monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 16)
    monkeypatch.setattr(attention, "_TOLERANCE", 1e-5)
    assert Trial(AttentionShape(2, 50, 3, 8), CPU, torch.float32, masked=masked).is_right("_native_math")


def test_kernels_are_checked_at_every_shape_and_timed_only_if_right(monkeypatch):
    def wrong_when_long(query, key, value, **options):
        return attention_dispatch._native_attention(query, key.detach() if key.shape[1] > 9 else key, value)

    def refusing_when_short(query, key, value, **options):
        assert query.shape[1] > 1
        return attention_dispatch._native_attention(query, key, value)

    monkeypatch.setitem(BACKENDS, "_native_cudnn", wrong_when_long)
    monkeypatch.setitem(BACKENDS, "_native_efficient", refusing_when_short)
    timings = time_kernels([AttentionShape(2, 40, 2, 8), AttentionShape(1, 1, 2, 8)], CPU, torch.float32, masked=False)
    assert [name for name, one in timings.items() if one.seconds < inf] == ["native", "_native_flash"]
    assert [name for name, one in timings.items() if one.wrong] == ["_native_cudnn"]


def timings(**seconds):
    """None stands for wrong results."""
    given = {name: Timing(wrong=True) if one is None else Timing(one) for name, one in seconds.items()}
    return dict.fromkeys(KERNELS, Timing()) | given


@pytest.mark.parametrize(
    ("ranks", "backend"),
    [
        ([timings(native=2, flash=1, xformers=1.5)], "flash"),
        ([timings(native=1.02, flash=1)], None),
        ([timings(native=2, flash=1, xformers=1.5), timings(native=2, flash=1.8, xformers=1.5)], "xformers"),
        ([timings(native=2, flash=1), timings(native=2)], None),
        ([timings(native=2, flash=1), timings(native=2, flash=None)], None),
        ([timings(native=None, flash=3)], "flash"),
        ([timings()], None),
    ],
)
def test_the_fastest_kernel_that_is_right_on_every_rank_is_taken(ranks, backend):
    assert fastest(ranks).backend == backend


def test_a_machine_on_which_no_kernel_is_right_is_refused():
    with pytest.raises(UserError, match="finetune doctor"):
        fastest([timings(native=None, _native_flash=None)])


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({}, "a CPU has no other"),
        pytest.param({"train.deterministic": True}, "nothing is timed", marks=pytest.mark.gpu),
    ],
)
def test_auto_times_nothing_on_a_cpu_or_in_a_deterministic_run(new_recipe, keys, reason, monkeypatch, caplog):
    monkeypatch.delattr(Trial, "seconds")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: bool(keys))
    recipe = new_recipe(AUTO, keys)
    with caplog.at_level("INFO", "finetune"):
        Trainer(recipe)
    assert f"SDPA (auto): {reason}" in caplog.text
    assert "attention_backend: auto" in (recipe.output_dir / "recipe.yaml").read_text(encoding="utf-8")


def with_unlike_timings(recipe):
    """Each rank finds another kernel fastest, and both find a third nearly as fast."""
    own = ("_native_cudnn", "_native_flash")[rank()]
    shapes, used = [], set()

    def seconds(trial, name):
        shapes.append(tuple(trial._upstream.shape))
        return {own: 1, "_native_efficient": 2}.get(name, 3)

    def kernel(name):
        def noting(query, key, value, **options):
            used.add(name)
            return attention_dispatch._native_attention(query, key, value, **options)

        return noting

    Trial.seconds = seconds
    for name in ("_native_cudnn", "_native_flash", "_native_efficient"):
        BACKENDS[name] = kernel(name)
    return observe(recipe, 1, lambda *_: used.clear()), set(shapes), used


@pytest.mark.gpu
@pytest.mark.slow
def test_auto_times_the_runs_shape_and_all_ranks_take_one_kernel(new_recipe):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    recipe = new_recipe(WELL_CONDITIONED, AUTO, {"parallel.context": 2})
    runs, shapes, used = zip(*run_ranks(with_unlike_timings, 2, recipe, env=FSDP2, gpu=True), strict=True)
    assert shapes == ({(2, 24, 2, 12)},) * 2
    assert used == ({"_native_efficient"},) * 2
    assert_same_run(runs, observe(new_recipe(WELL_CONDITIONED), 1))


@pytest.mark.gpu
def test_auto_measures_real_kernels(new_recipe, caplog):
    with caplog.at_level("INFO", "finetune"):
        observe(new_recipe(AUTO, {"train.precision": "bf16"}), 1)
    assert re.search(r"Attention +\w+ \(auto\): .*SDPA [\d.]+ ms", caplog.text)


@pytest.fixture(scope="module")
def unlike_captions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captions")
    for index, caption in enumerate(('a sign that says "OPEN"', "waves")):
        write_clip(folder / f"{index}.mp4", 17, 32, 32, fps=24, seed=index, caption=caption)
    return folder


@pytest.mark.parametrize(
    ("variant", "batch_size", "masked"),
    [
        ("hunyuan-video", 1, False),
        ("skyreels-df", 2, False),
        pytest.param("hunyuan-video15", 1, False, marks=pytest.mark.full),
        pytest.param("hunyuan-video", 2, True, marks=pytest.mark.full),
        *(pytest.param(name, 1, False, marks=pytest.mark.gpu) for name in ("hunyuan-video15", "skyreels-df")),
    ],
)
def test_self_attention_gets_no_mask_that_can_be_avoided(
    new_recipe, unlike_captions, variant, batch_size, masked, monkeypatch
):
    """The kernel here takes no mask, so a pass that needs one must go to torch's."""
    masks, stock = set(), F.scaled_dot_product_attention

    def noting(*args, **options):
        mask = args[3] if len(args) > 3 else options.get("attn_mask")
        is_cross = variant == "skyreels-df" and mask is not None and mask.is_floating_point()
        masks.add(mask is not None and not is_cross)
        return stock(*args, **options)

    keys = {"data.sources": [str(unlike_captions)], "data.caption_dropout": 0, "train.batches_per_step": 2}
    keys |= {"data.buckets": [{"frames": 17, "height": 32, "width": 32, "batch_size": batch_size}]}
    if variant == "skyreels-df":
        keys |= WELL_CONDITIONED | {"objective.frames_per_timestep": 2}
    expected = observe(new_recipe(keys, {"train.tuning": False}, variant=variant), 1)
    kernel = {} if torch.cuda.is_available() else {"train.attention_backend": "_native_flash"}
    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    found = observe(new_recipe(keys, kernel, variant=variant), 1, lambda *_: masks.clear())
    assert masks == {masked}
    assert_same_run([found], expected)


@pytest.mark.full
@pytest.mark.parametrize(
    ("variant", "keys", "most"),
    [("skyreels-df", {"objective.frames_per_timestep": 2}, 2), ("hunyuan-video", {}, 4)],
)
def test_unmasked_passes_compile_to_few_graphs(new_recipe, tmp_path, variant, keys, most, monkeypatch):
    """Hunyuan's two kinds of block compile once more when a caption's length first changes, and then never again."""
    widths = (32, 48, 80) if variant == "skyreels-df" else (32,)
    for index in range(3):
        write_clip(tmp_path / f"{index}.mp4", 17, 32, widths[index % len(widths)], 24, index, "waves " * (index + 1))
    buckets = [{"frames": 17, "height": 32, "width": width} for width in widths]
    keys = keys | {"data.sources": [str(tmp_path)], "data.buckets": buckets, "data.caption_dropout": 0}
    keys["lora.targets"] = ["attn1.to_q" if variant == "skyreels-df" else "*transformer_blocks.*.attn.to_q"]
    expected, graphs = observe(new_recipe(keys, {"train.tuning": False}, variant=variant), 1), []
    monkeypatch.setattr(compiling, "compiler_fault", lambda device: None)
    monkeypatch.setattr(torch, "compile", compile_with(lambda graph, _: graphs.append(None) or graph.forward))
    compiled = {"train.compile": True, "train.activation_checkpointing": "full"}
    found = observe(new_recipe(keys, compiled, {"train.attention_backend": "_native_flash"}, variant=variant), 1)
    assert_same_run([found], expected)
    assert 0 < len(graphs) <= most
