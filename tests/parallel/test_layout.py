"""Choosing a layout, and refusing one, need no second process."""

import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune import Trainer, UserError
from finetune.config.training import ParallelSettings
from finetune.engine.resolve import resolve
from finetune.models.meta import build_meta_model
from finetune.parallel import runtime
from finetune.parallel.checks import check_layout
from finetune.parallel.launch import Launch
from finetune.parallel.layout import Layout
from tests.support.ranks import FSDP2, rank, run_ranks

sizes = st.integers(1, 3)


@given(sizes, sizes, sizes, sizes, sizes)
def test_each_data_rank_has_one_reporter_and_a_whole_model(pipeline, replicas, shards, context, tensor):
    layout = Layout(fsdp=True, pipeline=pipeline, replicas=replicas, shards=shards, context=context, tensor=tensor)
    ranks = range(layout.processes)
    assert [layout.data_rank(r) for r in ranks if layout.reports(r)] == list(range(replicas * shards))
    places = {(layout.stage(r), layout.data_rank(r), layout.context_rank(r), r % tensor) for r in ranks}
    assert len(places) == layout.processes


@pytest.mark.parametrize(
    ("launch", "settings", "expected"),
    [
        ({"processes": 8, "shards": 2}, {}, "HSDP on 8 processes (replicas 4, shards 2)"),
        ({"processes": 8, "replicas": 2}, {"tensor": 2}, "HSDP on 8 processes (replicas 2, shards 2, tensor 2)"),
        ({"processes": 6}, {"pipeline": 2}, "FSDP2 on 6 processes (shards 3, pipeline 2)"),
        ({"processes": 5}, {"context": 4}, "--num_processes 4"),
        ({"processes": 3, "shards": 4}, {}, "--num_processes 4"),
        ({"processes": 8, "shards": 2, "replicas": 2}, {}, "--num_processes 4"),
        ({"processes": 4}, {"context": 2, "pipeline": 2}, "`parallel.context: 2` alone"),
    ],
)
def test_the_remaining_processes_shard_or_the_nearest_count_is_named(launch, settings, expected):
    try:
        outcome = str(Layout.choose(Launch(fsdp=True, **launch), ParallelSettings(**settings)))
    except UserError as error:
        outcome = str(error)
    assert expected in outcome


@pytest.mark.parametrize(
    ("variant", "sizes", "lora", "message"),
    [
        ("wan21-t2v", {"tensor": 2}, True, "LoRA cannot train.*`parallel.context: 2`"),
        ("wan21-t2v", {"tensor": 3, "shards": 2}, False, r"heads \(4\).*`parallel.tensor: 2`"),
        ("wan21-t2v", {"context": 8}, True, r"attention heads \(4\).*`parallel.context: 4`"),
        ("wan21-t2v", {"context": 3}, True, r"attention heads \(4\).*remove `parallel.context`"),
        ("wan21-t2v", {"pipeline": 8}, True, "4 blocks.*`parallel.pipeline: 4`"),
        ("hunyuan-video", {"context": 2}, True, "no context parallelism.*plain FSDP2"),
        ("hunyuan-video", {"tensor": 2}, False, "no tensor parallelism"),
        ("hunyuan-video", {"pipeline": 2}, True, "no pipeline parallelism"),
    ],
)
def test_an_impossible_layout_names_the_nearest(new_recipe, variant, sizes, lora, message):
    recipe, family = resolve(new_recipe(variant=variant))
    model = build_meta_model("transformer", family, recipe.lora, recipe.seed).model
    assert all(parameter.is_meta for parameter in model.parameters())
    with pytest.raises(UserError, match=message):
        check_layout(Layout(fsdp=True, **sizes), family, model, lora=lora)


def test_a_launch_configs_settings_are_honoured_unless_they_conflict(new_recipe, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("PARALLELISM_CONFIG_CP_SIZE", "2")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    launch, silent = Launch.from_environment(), {"train.precision": "auto", "train.batches_per_step": "auto"}
    recipe = launch.apply(new_recipe(silent))
    assert (recipe.train.precision, recipe.parallel.context, recipe.train.gradient_accumulation_steps) == ("bf16", 2, 4)
    for conflict in ({"train.precision": "fp32"}, {"parallel.context": 1}, {"train.batches_per_step": 3}):
        with pytest.raises(UserError, match=f"The recipe sets `{next(iter(conflict))}`"):
            launch.apply(new_recipe(silent, conflict))


def refusals(recipes, homes):
    os.chdir(homes[rank()])  # so a relative folder is another folder on each "node"
    runtime._VISIBILITY_SECONDS = 0.5
    messages = []
    for recipe in recipes:
        with pytest.raises(UserError) as caught:
            Trainer(recipe)
        messages.append(str(caught.value))
    return messages


@pytest.mark.slow
def test_all_ranks_refuse_an_unshared_folder(new_recipe, tmp_path_factory):
    recipes = [new_recipe({"output_dir": "run"}), new_recipe({"data.cache_dir": "cache"})]
    homes = [tmp_path_factory.mktemp("node") for _ in range(2)]
    for output, cache in run_ranks(refusals, 2, recipes, homes, env=FSDP2):
        assert "Ranks [1] cannot see" in output and "`output_dir`" in output
        assert "`data.cache_dir`" in cache


@pytest.mark.parametrize(("launchers", "expected"), [([], None), (["--gradient_accumulation_steps", "4"], 4)])
def test_a_scripts_own_accumulation_flag_is_not_the_launchers(launchers, expected, monkeypatch):
    script = ["my.py", "--gradient_accumulation_steps", "8"]
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setattr("sys.orig_argv", ["python", "-u", *script])
    monkeypatch.setattr("psutil.Process.cmdline", lambda _: ["python", "accelerate", "launch", *launchers, *script])
    assert Launch.from_environment().settings.get("train.gradient_accumulation_steps") == expected


def threads_with_offload(recipe):
    os.environ["TORCHELASTIC_RUN_ID"], runtime._own_cores, counts = "none", lambda: 3, []
    for set_by_user in (False, True):
        runtime.inherited = lambda _, answer=set_by_user: answer
        with Trainer(recipe):
            counts.append(torch.get_num_threads())
    return counts


@pytest.mark.slow
def test_an_offloaded_optimizer_gets_the_cores_unless_the_user_chose_one_thread(new_recipe):
    assert run_ranks(threads_with_offload, 1, new_recipe({"parallel.cpu_offload": True}), env=FSDP2) == [[3, 1]]
