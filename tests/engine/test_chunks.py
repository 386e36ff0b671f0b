"""Noise levels per frame, and chunk-by-chunk training on clips of unlike length."""

import itertools
from dataclasses import replace

import pytest
import torch

from finetune import Trainer, UserError, synchronize_frames
from finetune.engine.update import run_update
from tests.support.media import write_clip, write_still
from tests.support.ranks import DDP, FSDP2, config, rank, run_ranks
from tests.support.runs import assert_same_run, observe
from tests.support.tiny import SHALLOW

pytestmark = pytest.mark.shallow

LENGTHS = (1, 9, 17, 33)
CHUNKS = {"objective.chunks": {"frames": 3, "context": 3, "context_noise": 0.1}}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lengths")
    write_still(folder / "1.png", caption="a still")
    for frames in LENGTHS[1:]:
        write_clip(folder / f"{frames}.mp4", frames, seed=frames, caption=f"{frames} frames")
    buckets = [{"frames": frames, "height": 32, "width": 32} for frames in LENGTHS]
    return {"data.sources": [str(folder)], "data.buckets": buckets, "train.batches_per_step": 4}


def items_of(trainer, step=1):
    prefetcher = trainer._live.run.prefetcher
    return [item for [item] in prefetcher.work(prefetcher.plan(step, 0, 0))]


def run_all(cases):
    results = {}
    for key, (environment, recipe) in cases.items():
        with config(environment):
            results[key] = observe(recipe, 2)
    return results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "variant"),
    [
        (2, SHALLOW),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [(2, "skyreels-df"), (3, "skyreels-df"), (3, "wan21-t2v"), (2, "ltx-t2v")]
        ),
    ],
)
def test_chunked_training_equals_one_process(new_recipe, clips, processes, variant):
    def recipe(sync):
        return new_recipe(clips, CHUNKS, {"parallel.frame_sync": sync}, variant=variant)

    expected = {sync: observe(recipe(sync), 2) for sync in ("pad", "truncate")}
    cases = {
        (sync, index): (environment, recipe(sync))
        for sync, (index, environment) in itertools.product(expected, enumerate((DDP, FSDP2)))
    }
    ranks = run_ranks(run_all, processes, cases)
    for key in cases:
        assert_same_run([results[key] for results in ranks], expected[key[0]])
    assert [report.frames_lost for report in expected["truncate"].reports] == [(17 - 9) + (33 - 9)] * 2
    assert expected["pad"].reports[0].frames_lost is None
    assert expected["pad"].reports[0].loss != expected["truncate"].reports[0].loss


def test_a_clips_loss_is_the_mean_over_all_its_chunks(new_recipe, clips):
    errors = []

    def note(prediction, batch):
        error = (prediction - batch.target) ** 2
        errors.append(error[0][:, ~batch.given[0]].detach())
        return error

    trainer = Trainer(new_recipe(clips, {"objective.chunks": {"frames": 2, "context": 1}}), loss=note)
    items, report = items_of(trainer), trainer.step()
    assert max(item.batch.clean.shape[2] for item in items) == 3
    for position, path in enumerate(report.samples):
        own = torch.cat(
            [error for error, item in zip(errors, items, strict=True) if item.rng.positions == (position,)], 1
        )
        assert path.endswith((f"/{4 * own.shape[1] - 3}.mp4", "/1.png"))
        assert report.losses[position] == pytest.approx(own.mean().item(), rel=1e-5)
    for batch in (item.batch for item in items):
        assert batch.noisy[0][:, batch.given[0]].equal(batch.clean[0][:, batch.given[0]])


@pytest.mark.parametrize("variant", [SHALLOW, "skyreels-df"])
def test_a_later_frame_never_changes_an_earlier_chunks_loss(new_recipe, clips, variant):
    def chunk_losses(changed_frame):
        losses = []

        def note(prediction, batch):
            losses.append(((prediction - batch.target) ** 2 * batch.mask).sum().item())
            return (prediction - batch.target) ** 2

        trainer = Trainer(new_recipe(clips, CHUNKS, variant=variant), loss=note)
        run = trainer._live.run
        read = run.cache.read

        def changed(sample):
            cached = read(sample)
            return replace(cached, mean=cached.mean + (torch.arange(9) == changed_frame)[:, None, None])

        plan = run.prefetcher.plan(1, 0, 0)
        plan = replace(plan, slots=tuple(slot for slot in plan.slots if slot.size[0] == 9))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(run.cache), "read", lambda self, sample: changed(sample))
            work = sorted(run.prefetcher.work(plan), key=lambda group: group[0].batch.given.sum())
        run_update(run, plan, work, lambda: False)
        return losses

    base = chunk_losses(-1)
    assert [a == b for a, b in zip(base, chunk_losses(8), strict=True)] == [True, True, False]
    assert [a == b for a, b in zip(base, chunk_losses(3), strict=True)] == [True, False, False]


def test_diffusion_forcing_draws_one_level_for_each_run_of_frames(new_recipe, clips):
    longest = items_of(Trainer(new_recipe(clips, {"objective.frames_per_timestep": 2})))[0].batch
    assert longest.per_frame
    assert longest.levels[0].unique_consecutive(return_counts=True)[1].tolist() == [2, 2, 2, 2, 1]


def test_a_given_first_frame_is_clean_and_unscored_and_never_a_still(new_recipe, clips):
    trainer = Trainer(new_recipe(clips, {"objective.first_frame": 0.3}))
    items = [item for step in range(1, 51) for item in items_of(trainer, step)]
    given = [item for item in items if item.batch.given.any()]
    assert 28 <= len(given) <= 62  # of 150 clips: 45 expected, and three standard deviations are 17
    for item in given:
        assert item.batch.given[0].tolist() == [True] + [False] * (item.batch.given.shape[1] - 1) != [True]
        assert item.batch.noisy[:, :, 0].equal(item.batch.clean[:, :, 0])
        assert not item.weights["video"][:, :, 0].any()
        assert (item.weights["video"].sum() * item.batch.clean.shape[1]).item() == pytest.approx(1)


@pytest.mark.parametrize("keys", [CHUNKS, {"objective.frames_per_timestep": 1}, {"objective.first_frame": 0.5}])
def test_a_family_that_cannot_take_frame_levels_says_so(new_recipe, keys):
    with pytest.raises(UserError, match=f"cannot take .* Remove `{next(iter(keys))}`"):
        Trainer(new_recipe(keys, variant="hunyuan-video"))


def synchronize():
    torch.distributed.init_process_group("gloo")
    batch = {"video": torch.arange(9.0 + 4 * rank()).expand(2, -1), "latents": torch.ones(5 - rank(), 2), "text": "a"}
    synchronized = synchronize_frames(batch, dict(list({"video": -1, "latents": 0}.items())[:: 1 - 2 * rank()]))
    with pytest.raises(ValueError, match="On some rank"):
        synchronize_frames({"video": batch["video"]} if rank() else {}, {"video": 1})
    return batch, synchronized


@pytest.mark.slow
def test_synchronize_frames_cuts_each_key_to_its_own_minimum():
    for index, (batch, synchronized) in enumerate(run_ranks(synchronize, 2)):
        assert synchronized["video"].equal(torch.arange(9.0).expand(2, -1))
        assert (synchronized["latents"].shape, synchronized["text"]) == ((4, 2), "a")
        assert batch["video"].shape == (2, 9 + 4 * index)


def test_synchronize_frames_cuts_nothing_in_one_process():
    batch = {"video": torch.ones(2, 9), "latents": torch.ones(2, 3)}
    synchronized = synchronize_frames(batch, {"video": 1, "latents": 1})
    assert synchronized is not batch
    assert all(synchronized[name] is batch[name] for name in batch)
