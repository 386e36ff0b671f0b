"""`data.batch_size: auto`, and the idle share."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from finetune import Recipe, UserError
from finetune.cli import main
from finetune.core.geometry import Geometry
from finetune.data import Bucket
from finetune.data.buckets import BatchSizes, source_buckets
from finetune.engine.batching import build_sampler, idle_share
from finetune.families.cost import cost_of
from finetune.parallel.layout import Layout
from tests.support.launches import recipe_file
from tests.support.media import write_clip, write_still
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_run, observe
from tests.support.samples import survey_of
from tests.support.variants import Variant

pytestmark = pytest.mark.shallow

WAN_1_3B = SimpleNamespace(
    geometry=Geometry(channels=16, time=4, space=8, patch=(1, 2, 2), frame_step=4, fps=16),
    source=SimpleNamespace(config=lambda _: {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960}),
    denoisers=[SimpleNamespace(name="transformer")],
    joint_text=0,
    takes_batches=True,
    letterboxed=[],
)


def recipe_with(frames, keys=()):
    data = {"sources": ["clips"], "resolution": 640, "frames": frames, "batch_size": "auto"}
    return Recipe.model_validate({"output_dir": "-", "model": {"path": "-"}, "data": data}).with_overrides(keys)


def settled(recipe, source=0):
    """All the buckets of a source."""
    data, geometry = recipe.data, WAN_1_3B.geometry
    sizes, own = BatchSizes(data.sources, data, geometry, cost_of(WAN_1_3B, recipe)), data.sources[source]
    return [sizes.settle(own, bucket) for bucket in source_buckets(own, data, geometry, "")]


def squares(recipe, source=0):
    return {one.frames: one.batch_size for one in settled(recipe, source) if one.height == one.width}


def test_the_batch_sizes_of_runs_under_way_do_not_change():
    assert squares(recipe_with([1, 17, 33, 49])) == {1: 32, 17: 4, 33: 2, 49: 1}


def test_other_sources_and_chunks_count_as_what_they_make_ranks_wait_for():
    stills = {"path": "stills", "frames": 1}
    alone = squares(recipe_with([1, 49]))[1]
    assert squares(recipe_with(49, {"data.sources": ["clips", stills]}), 1) == {1: alone}
    doubled = recipe_with(49, {"data.sources": [{"path": "clips", "batch_size": 2}, stills]})
    assert (squares(doubled), squares(doubled, 1)[1]) == ({49: 2}, pytest.approx(2 * alone, abs=1))
    assert squares(recipe_with(49, {"data.sources": [{"path": "clips", "role": "holdout"}, stills]}), 1) == {1: 1}
    chunked = recipe_with([1, 17, 49], {"objective.chunks": {"frames": 3, "context": 2}})
    assert squares(chunked) == squares(recipe_with([1, 17])) | {49: 1}


def test_a_model_of_unknown_width_is_refused_with_the_remedy():
    data = recipe_with(49).data
    with pytest.raises(UserError, match="Give `batch_size` a number"):
        BatchSizes(data.sources, data, WAN_1_3B.geometry, None)


@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize("frames", [[1, 17, 33, 49], [1, 49, 65, 81]], ids=str)
def test_ranks_wait_less_than_a_tenth_of_their_time(frames, ranks):
    def idle(batch_size):
        recipe = recipe_with(frames, {"data.batch_size": batch_size, "train.batches_per_step": ranks})
        found = survey_of([bucket for bucket in settled(recipe) if bucket.width >= bucket.height] * 100)
        return idle_share(recipe, WAN_1_3B, found, Layout(replicas=ranks), steps=20)

    assert idle("auto") < 0.1
    assert idle(1) > 0.3


def test_the_idle_share_counts_fillers_and_waiting():
    recipe = recipe_with(49, {"data.batch_size": 1, "train.batches_per_step": 2})
    long, short = Bucket(49, 640, 640), Bucket(17, 640, 640)
    cost, found = cost_of(WAN_1_3B, recipe), survey_of([long, short])
    busy = 1 + cost(short.size) / cost(long.size)
    shares = [idle_share(recipe, WAN_1_3B, found, Layout(replicas=ranks)) for ranks in (1, 2, 4)]
    assert shares == pytest.approx([0, 1 - busy / 2, 1 - busy / 4])


def test_a_number_as_batch_size_keeps_the_plain_shuffle():
    recipe = recipe_with(49, {"data.batch_size": 2, "train.batches_per_step": 4})
    assert build_sampler(recipe, WAN_1_3B, survey_of([Bucket(49, 640, 640)])).group == 1


@pytest.mark.parametrize("name", ["wan21-t2v", "flux", pytest.param("cogvideox-2b", marks=pytest.mark.full)])
def test_the_cost_is_that_of_the_blocks_own_arithmetic(name, tiny_model, monkeypatch):
    monkeypatch.setattr("finetune.families.cost._CAPTION", 512)  # the stock pass reads all of Wan's text
    variant = Variant(name, tiny_model(name))
    model, batch, cost = variant.denoiser(), variant.batch(), cost_of(variant.family, variant.recipe)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        variant.predict(model, batch)
    counts = next(counts for path, counts in counter.get_flop_counts().items() if path.endswith("blocks.0"))
    counted = 3 * counts[torch.ops.aten.addmm] + 3.5 * counts[torch.ops.aten.bmm]
    assert cost(variant.size) == pytest.approx(counted, rel=0.01)


@pytest.fixture(scope="module")
def mixed(new_recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lengths")
    for index, frames in enumerate([17] * 3 + [5] * 4):
        write_clip(folder / f"{index}.mp4", frames, 64, 64, seed=index, caption="waves")
    for index in range(5):
        write_still(folder / f"{index}s.png", 64, 64, seed=index, caption="a still")
    keys = {"data.sources": [str(folder)], "data.resolution": 64, "data.frames": [5, 17], "data.batch_size": "auto"}
    return lambda *more: new_recipe(keys, {"train.batches_per_step": 2}, *more)


def test_the_plan_shows_the_batch_sizes_and_the_idle_share(mixed, capsys):
    def plan(*words, keys={}):  # noqa: B006
        assert main(["plan", "--recipe", str(recipe_file(mixed(keys))), "--no-memory", *words]) == 0
        return capsys.readouterr().out

    text, idle = plan("--processes", "4"), json.loads(plan("--processes", "4", "--json"))["idle"]
    rows = [line.split() for line in text.splitlines()[1:4]]
    assert [(int(row[0]), int(row[4])) for row in rows] == [(1, 4), (5, 2), (17, 1)]
    assert idle["data_ranks"] == 4 and idle["share"] > 0.5
    assert f"Idle      {idle['share']:.0%} of the time of 4 data ranks" in text
    assert "of 2 data ranks" in plan("--processes", "4", keys={"parallel.context": "auto"})
    assert "Idle" not in plan()


@pytest.mark.slow
def test_the_ranks_change_neither_an_updates_samples_nor_its_gradient(mixed):
    expected = observe(mixed(), 3)
    assert len({len(report.samples) for report in expected.reports}) > 1
    assert_same_run(run_ranks(observe, 2, mixed(), 3), expected)
