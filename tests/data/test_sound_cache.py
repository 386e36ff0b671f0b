"""Sound in the cache: what names its entries, and how they are filled and mended."""

import shutil
from dataclasses import replace

import pytest
import torch

from finetune.data import build_cache, survey, table
from finetune.data.sound_notices import sound_summary
from finetune.errors import TrainingError
from finetune.parallel.communicator import GlooCommunicator
from tests.data.kit import CPU, GEOMETRY, SOUND, PoolingFamily, SoundingFamily, fill, look, recipe_for
from tests.support.media import write_clip, write_still
from tests.support.ranks import run_ranks
from tests.support.sounds import add_track, tone
from tests.support.variants import Variant


@pytest.fixture
def home(tmp_path):
    """Three clips of two windows that grow louder, a clip without a track, and a still."""
    for seed in range(3):
        clip = write_clip(tmp_path / f"clips/{seed}.mp4", 18, seed=seed, caption="waves")
        add_track(clip, tone(1.125, level=1) * torch.linspace(0.1, 0.3 * (seed + 1), 54_000).numpy())
    write_clip(tmp_path / "clips/silent.mp4", seed=3, caption="waves")
    write_still(tmp_path / "clips/still.png", caption="waves")
    return tmp_path


def sounds(cache):
    return torch.cat([cache.read(sample).sound.latents for sample in cache.survey.samples], 1)


def test_only_the_window_and_the_audio_encoder_name_an_entry(home):
    def encoded(audio=SOUND, **keys):
        family = SoundingFamily([home / "audio.bin"], audio)
        fill(look(home, **keys), family)
        return len(family.waveforms), len(family.pixels)

    (home / "audio.bin").write_bytes(b"one")
    fill(look(home), PoolingFamily())
    assert not (home / "run/cache/sounds").exists()
    assert encoded() == (3, 0)
    assert encoded(replace(SOUND, shift=2)) == (0, 0)
    assert encoded(buckets=[{"frames": 9, "height": 16, "width": 16}]) == (0, 5)
    assert encoded(windows="all") == (3, 3)
    assert encoded(fps=12) == (3, 4)
    assert encoded(replace(SOUND, sample_rate=16_000)) == (3, 0)
    (home / "audio.bin").write_bytes(b"two")
    assert encoded() == (3, 0)


def test_the_encoder_is_not_loaded_for_silence_and_the_summary_says_that_there_is_none(home):
    family = SoundingFamily()
    summary = sound_summary(fill(look(home, [home / "clips/silent.mp4", home / "clips/still.png"]), family))
    assert family.loaded == ["media", "text"]
    assert summary.text == "in 0 of 2 samples, as 32 kHz stereo; none in 1 still"
    assert summary.warnings[0].startswith("No sample that trains has sound") and "silent.mp4" in summary.warnings[1]


def test_sound_that_is_only_held_out_does_not_count(home):
    sources = [home / "clips/silent.mp4", {"path": home / "clips/0.mp4", "role": "holdout"}]
    summary = sound_summary(fill(look(home, sources), SoundingFamily()))
    assert summary.warnings[0].startswith("No sample that trains has sound")


@pytest.mark.parametrize("frozen", [False, True])
def test_a_warm_start_reports_the_same_and_goes_through_no_sample(home, monkeypatch, frozen):
    fill(look(home, frozen=frozen), PoolingFamily())  # whose lists of entries must not vouch for sound
    summary = sound_summary(fill(look(home, frozen=frozen), SoundingFamily()))
    assert summary.text.startswith("in 3 of 5 samples")
    monkeypatch.setattr(table.Table, "sample", None)
    family = SoundingFamily()
    assert sound_summary(fill(look(home, frozen=frozen), family)) == summary and not family.loaded


def test_a_lost_index_and_a_damaged_entry_are_mended(home):
    cache = fill(look(home, frozen=True), SoundingFamily())
    summary, expected = sound_summary(cache), sounds(cache)
    shutil.rmtree(cache.folder / "index")
    cache = fill(look(home, frozen=True), SoundingFamily())
    assert cache.encoded == 0 and sound_summary(cache) == summary
    cache.sound_entry(cache.survey.samples[0]).write_bytes(b"rot")
    with pytest.raises(TrainingError, match=r"the sound of .*0\.mp4 is missing or damaged"):
        sounds(cache)
    cache = fill(look(home, frozen=True), SoundingFamily())
    assert cache.encoded == 1 and torch.equal(sounds(cache), expected)


def build_on_ranks(home):
    torch.distributed.init_process_group("gloo")
    recipe = recipe_for(home, [home / "clips"], windows="all")
    family, comm = SoundingFamily(), GlooCommunicator(torch.distributed.group.WORLD)
    cache = build_cache(survey(recipe, GEOMETRY, comm=comm), family, recipe.cache_dir, device=CPU, comm=comm)
    return sounds(cache), len(family.waveforms)


@pytest.mark.slow
def test_ranks_share_the_sound_and_agree_with_one_process(home):
    (first, one), (second, other) = run_ranks(build_on_ranks, 2, home)
    alone = sounds(fill(look(home, windows="all", cache_dir=home / "alone"), SoundingFamily()))
    assert sorted([one, other]) == [2, 4] and torch.equal(first, alone) and torch.equal(second, alone)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["ltx2", "h3"])
def test_a_gpu_encodes_the_sound_that_a_cpu_does(home, tiny_model, variant):
    family = Variant(variant, tiny_model(variant)).family
    buckets = [{"frames": family.geometry.longest_length(25), "height": 32, "width": 32}]
    found = look(home, [home / "clips/0.mp4"], geometry=family.geometry, buckets=buckets, fps=24)
    on_cpu, on_gpu = (build_cache(found, family, home / name, device=torch.device(name)) for name in ("cpu", "cuda"))
    assert sounds(on_cpu).any()
    torch.testing.assert_close(sounds(on_gpu), sounds(on_cpu), atol=1e-2, rtol=1e-2)
