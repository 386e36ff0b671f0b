"""More ranks make the same run faster."""

import json
import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune import Recipe, fit
from finetune.cli import main
from finetune.config.bundled import bundled_recipes
from finetune.data import Bucket
from finetune.engine.context import choose_context
from finetune.engine.resolve import resolve
from finetune.models.skeleton import skeleton
from finetune.parallel.layout import Layout
from finetune.parallel.storage import share_of_replicas
from tests.support.launches import recipe_file
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import metrics
from tests.support.samples import survey_of

pytestmark = pytest.mark.shallow

AUTO = {"parallel.context": "auto", "train.batches_per_step": "auto"}
CHUNKS = {"objective.chunks": {"frames": 2, "context": 0}}


@pytest.mark.parametrize(
    ("layout", "keys", "size", "reason"),
    [
        ({"shards": 2}, {}, 2, "2 ranks share the tokens of an update's 1 forward pass"),
        ({"shards": 8}, {}, 4, "share"),  # the model has 4 heads
        ({"shards": 8}, {"train.batches_per_step": 3}, 2, "share"),
        ({"shards": 6}, {}, 2, "share"),
        ({"shards": 2, "replicas": 4}, {}, 2, "share"),
        ({"shards": 4}, {"validation.prompts": [{"prompt": "a", "frames": 1, "height": 16, "width": 32}]}, 4, "share"),
        ({"shards": 2}, {"train.attention_backend": "_native_math"}, 2, "share"),
        ({"shards": 4}, CHUNKS | {"variant": "wan22-ti2v"}, 2, "2 forward passes"),
        ({"shards": 3}, {}, 1, "3 does not divide the attention heads (4)"),
        ({"shards": 4}, {"train.batches_per_step": 4}, 1, "work for all ranks"),
        ({"shards": 4}, {"train.batches_per_step": 3}, 1, "work for most ranks"),
        ({"fsdp": False}, {}, 1, "one process"),
        ({"fsdp": False, "replicas": 2}, {}, 1, "needs FSDP2"),
        ({"shards": 2, "pipeline": 2}, {}, 1, "`parallel.pipeline`"),
        ({"shards": 2, "tensor": 2}, {}, 1, "`parallel.tensor`"),
        ({"shards": 2}, {"lora.dropout": 0.1}, 1, "dropout"),
        ({"shards": 2}, {"variant": "hunyuan-video"}, 1, "no context parallelism"),
    ],
)
def test_spare_ranks_share_tokens_at_the_largest_size_that_divides(new_recipe, layout, keys, size, reason):
    keys = {"train.batches_per_step": 1, "variant": "wan21-t2v"} | keys
    variant = keys.pop("variant")
    recipe, family = resolve(new_recipe(keys, variant=variant))
    found = survey_of([Bucket(13, 64, 64)])
    choice = choose_context(recipe, family, Layout(**{"fsdp": True} | layout), skeleton(family, "transformer"), found)
    assert choice.size == size
    assert reason in choice.reason


def test_bundled_recipes_leave_the_batch_and_the_context_to_the_launch_unless_a_clip_needs_many_cards():
    recipes = [Recipe.load(name) for name in bundled_recipes() if "-long-" not in name]
    assert {(recipe.train.batches_per_step, recipe.parallel.context) for recipe in recipes} == {("auto", "auto")}
    assert {recipe.train.attention_backend for recipe in recipes} == {"auto"}


def start_up_texts(recipes):
    texts, handler = [], logging.Handler()
    handler.emit = lambda record: texts[-1].append(record.getMessage())
    logging.getLogger("finetune").addHandler(handler)
    for recipe in recipes:
        texts.append([])
        fit(recipe)
    return ["\n".join(lines) for lines in texts]


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_a_second_rank_speeds_up_a_run_from_one_and_doubles_a_new_ones_batch(new_recipe, gpu):
    if gpu and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    straight, moved, new = (new_recipe(AUTO, {"train.steps": 4}) for _ in range(3))
    fit(straight)
    fit(moved.with_overrides({"train.steps": 1}))

    legs = [moved.with_overrides({"train.steps": 3}), new.with_overrides({"train.steps": 1})]
    resumed, started = run_ranks(start_up_texts, 2, legs, env=FSDP2, gpu=gpu)[0]
    fit(Recipe.load(moved.output_dir / "recipe.yaml", {"train.steps": 4}))

    assert "(context 2)" in resumed and "fillers" not in resumed
    assert "2 micro-batches" in started and "comes from the number of GPUs (2)" in started
    assert "1 (auto): an update has work for all ranks" in started
    for ours, theirs in zip(metrics(moved.output_dir), metrics(straight.output_dir), strict=True):
        assert ours["samples"] == theirs["samples"]
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)


@pytest.mark.parametrize(
    ("words", "batch"),
    [([], "1 micro-batch;"), (["parallel.pipeline=2"], "2 micro"), (["--processes", "4"], "4 micro")],
)
def test_the_plan_counts_epochs_with_the_batch_that_a_start_would_take(new_recipe, words, batch, capsys):
    assert main(["plan", "--recipe", str(recipe_file(new_recipe(AUTO))), "--no-memory", *words]) == 0
    assert f"steps of {batch}" in capsys.readouterr().out


def test_the_plan_estimates_the_layout_that_auto_gives(new_recipe, capsys):
    recipe = new_recipe({"parallel.context": "auto", "train.batches_per_step": 1})
    recipe.data.buckets = recipe.data.buckets[1:2]
    assert main(["plan", "--recipe", str(recipe_file(recipe)), "--processes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["memory"]["layout"] == "FSDP2 on 2 processes (context 2)"


@given(st.lists(st.integers(0, 50), max_size=20), st.integers(1, 5))
def test_replicas_write_each_tensor_once_and_about_as_much_each(sizes, ranks):
    tensors = {str(index): torch.empty(size, dtype=torch.uint8) for index, size in enumerate(sizes)}
    shares = [share_of_replicas(tensors, rank, ranks) for rank in range(ranks)]
    assert sorted(name for share in shares for name in share) == sorted(tensors)
    assert max(sum(map(len, share.values())) for share in shares) <= sum(sizes) / ranks + max(sizes, default=0)
