"""Masks and extra columns, from their files to the loss."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from finetune import Trainer
from finetune.families.wan.family import Wan
from tests.support.media import write_clip, write_frames
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import assert_same_run, observe

pytestmark = pytest.mark.shallow

CHUNKS = {"objective.chunks": {"frames": 2, "context": 1}}
WHITE, BLACK = np.full((32, 32), 255, np.uint8), np.zeros((32, 32), np.uint8)
LEFT = np.hstack([WHITE[:, :16], BLACK[:, 16:]])  # the first two of four latent columns


@pytest.fixture(scope="module")
def masked(new_recipe, tmp_path_factory):
    """`masked(masks)` is a recipe for a clip of three latent frames under each mask: a still, a video or None."""
    clips = [write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", seed=index) for index in range(4)]

    def recipe(masks, *overrides):
        folder = tmp_path_factory.mktemp("masked")
        for index, mask in enumerate(masks):
            shutil.copyfile(clips[index], folder / f"{index}.mp4")
            (folder / f"{index}.txt").write_text(f"waves {index}", encoding="utf-8")
            if mask is not None and mask.ndim == 2:
                Image.fromarray(mask).save(folder / f"{index}.mask.png")
            elif mask is not None:
                write_frames(folder / f"{index}.mask.mp4", mask[..., None].repeat(3, -1))
        buckets = [{"frames": 9, "height": 32, "width": 32, "batch_size": 2}]
        return new_recipe({"data.sources": [folder], "data.buckets": buckets, "train.batches_per_step": 1}, *overrides)

    return recipe


def first_five_frames(mask):
    """Those of the first two latent frames."""
    return np.stack([mask] * 5 + [BLACK] * 4)


def test_what_lies_outside_a_mask_has_no_loss_and_no_gradient(masked):
    seen = {}

    def spoiled(prediction, batch):
        errors = (prediction - batch.target).square()
        seen["inside"] = errors[:, :, :2, :, :2].flatten(1).mean(1).tolist()
        prediction.register_hook(lambda gradient: seen.update(gradient=gradient.clone()))
        factor = torch.full_like(errors, 1e6)
        factor[:, :, :2, :, :2] = 1
        return errors * factor

    recipe = masked([first_five_frames(LEFT)] * 2)
    found = observe(recipe, 1, loss=spoiled)
    assert found.reports[0].losses == pytest.approx(seen["inside"], rel=1e-5)
    assert seen["gradient"][:, :, :2, :, :2].all()
    assert not seen["gradient"][:, :, 2:].any()
    assert not seen["gradient"][..., 2:].any()
    assert_same_run([found], observe(masked([], {"data.sources": [recipe.data.sources[0].path]}), 1))


def test_an_all_ones_mask_equals_no_mask(masked):
    ones, none, half = (observe(masked([mask] * 2), 1).reports[0] for mask in (WHITE, None, LEFT))
    by_name = [
        {path[-5:]: loss for path, loss in zip(report.samples, report.losses, strict=True)}
        for report in (ones, none, half)
    ]
    assert by_name[0] == by_name[1] != by_name[2]
    assert ones.grad_norm == none.grad_norm


@pytest.mark.parametrize("keys", [{}, CHUNKS], ids=["whole", "chunks"])
def test_each_sample_is_a_weighted_mean_under_its_own_mask(masked, keys):
    def column_number(prediction, batch):
        return 0 * prediction + torch.arange(4.0)

    grey_right = np.maximum(LEFT, 51)  # a weight of 0.2
    recipe = masked([LEFT, None, grey_right, first_five_frames(255 - LEFT)], keys, {"train.batches_per_step": 2})
    report = Trainer(recipe, loss=column_number).step()
    losses = [loss for _, loss in sorted(zip(report.samples, report.losses, strict=True))]
    assert losses == pytest.approx([0.5, 1.5, (0 + 1 + 0.2 * (2 + 3)) / 2.4, 2.5], rel=1e-5)


def test_a_sample_with_an_empty_mask_is_named_and_skipped(masked, caplog):
    recipe = masked([BLACK, LEFT, None], {"data.max_skipped": 0.5, "train.batches_per_step": 2})
    report = Trainer(recipe).step()
    assert {path[-5:] for path in report.samples} == {"1.mp4", "2.mp4"}
    assert any("0.mp4" in line and "empty" in line for line in caplog.text.splitlines())


def test_a_mask_that_covers_only_a_given_frame_scores_nothing(masked):
    recipe = masked([np.stack([WHITE] + [BLACK] * 8), None], {"objective.first_frame": 1.0})
    report = Trainer(recipe).step()
    assert not report.skipped
    assert [loss > 0 for _, loss in sorted(zip(report.samples, report.losses, strict=True))] == [False, True]


@pytest.mark.slow
@pytest.mark.full
def test_two_ranks_train_the_same_masked_chunks(masked):
    masks, keys = [LEFT, None, first_five_frames(LEFT)], CHUNKS | {"train.batches_per_step": 3}
    alone = masked(masks, keys)
    shared = masked([], keys, {"data.sources": [alone.data.sources[0].path]})
    assert_same_run(run_ranks(observe, 2, shared, 2, env=FSDP2), observe(alone, 2))


@pytest.mark.parametrize(
    ("keys", "windows"),
    [({}, [(0, 17)]), (CHUNKS, [(0, 5), (4, 13), (12, 17)])],
    ids=["whole", "chunks"],
)
def test_extras_reach_the_family_and_the_loss_with_their_frames(new_recipe, tmp_path, monkeypatch, keys, windows):
    """The source has twice the frame rate and two samples' length. Each row holds its frame's number."""
    write_clip(tmp_path / "a.mp4", frames=68, fps=32, caption="waves")
    np.save(tmp_path / "a.actions.npy", np.arange(68)[:, None] * [1, -1])
    (tmp_path / "a.json").write_text(json.dumps({"speed": 2.5}), encoding="utf-8")
    data = {
        "data.sources": [{"path": tmp_path, "windows": "all"}],
        "data.buckets": [{"frames": 17, "height": 32, "width": 32}],
        "data.extras": {"speed": "scalar", "actions": "per_frame"},
        "train.batches_per_step": 2,
    }
    packed, scored, pack = [], [], Wan.pack
    monkeypatch.setattr(Wan, "pack", lambda self, batch, dtype: packed.append(batch) or pack(self, batch, dtype))

    def loss(prediction, batch):
        scored.append(batch)
        return batch.extras["speed"].view(-1, 1, 1, 1, 1) + 0 * prediction

    assert Trainer(new_recipe(data, keys), loss=loss).step().losses == pytest.approx([2.5, 2.5])
    expected = [
        [[n, -n] for n in range(34 * sample + 2 * a, 34 * sample + 2 * b, 2)] for sample in (0, 1) for a, b in windows
    ]
    for batches in (packed, scored):
        assert sorted(batch.extras["actions"][0].tolist() for batch in batches) == expected
        assert all(batch.extras["actions"].shape[1] == 4 * batch.clean.shape[2] - 3 for batch in batches)
