"""Which sound goes with a sample: its time beside the picture, its mix, and where there is none."""

import json
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune.data.media.sound import Window, _cut, _Piece
from finetune.data.sound_notices import SoundChecks
from finetune.data.sounds import decode_sounds
from tests.data.kit import CPU, SOUND, SoundingFamily, fill, look
from tests.data.test_formats import parquet, write_tar
from tests.support.media import write_clip, write_frames, write_still
from tests.support.sounds import RATE, add_track, click, tone
from tests.support.variants import Variant

FPS, FRAMES, SECONDS = 24, 25, 4
KEYS = {"fps": FPS, "buckets": [{"frames": FRAMES, "height": 32, "width": 32}], "default_caption": "", "workers": 0}
LATENT = 1 / SOUND.latent_rate  # seconds; the shorter of the two models'
# The times of frames that come twice as fast in one half of each second as in the other.
VARIABLE = np.concatenate([second + np.r_[0:0.5:24j, 0.54:0.96:11j] for second in range(SECONDS)]).round(3)


def frame_times(fps):
    return VARIABLE if fps == "variable" else np.arange(round(SECONDS * fps)) / fps


def write_flash(path, at, fps=24, codec=None, channels=2, start=0.0, rate=RATE, **track):
    """A clip that is white for a tenth of a second from the frame nearest to `at`, and clicks as that appears."""
    times = frame_times(fps)
    moment = times[np.abs(times - at).argmin()]
    pixels = np.zeros((len(times), 32, 32, 3), np.uint8)
    pixels[(times >= moment) & (times < moment + 0.1)] = 255
    write_frames(path, pixels, codec=codec, **({"times": times} if fps == "variable" else {"fps": fps}))
    sound = click(SECONDS - start, moment - start, channels=channels, rate=rate)
    return add_track(path, sound, start=start, rate=rate, **track)


def flashes_and_clicks(found):
    """For each sample that has either, when the encoders got them, in seconds from its start."""
    family = SoundingFamily()
    cache, moments = fill(found, family), []
    for sample, pixels in zip(found.samples, family.pixels, strict=True):
        read = cache.read(sample)
        white, loud = pixels.mean((0, 2, 3)) > 0, read.sound.latents[0, :, 0, 0] > 0.3
        assert white.any() == loud.any() == read.sound.heard.any()
        if white.any():
            latent = int(loud.int().argmax())
            (waveform,) = family.waveforms
            exact = int((waveform[0].abs() > 0.3).int().argmax()) / SOUND.sample_rate
            assert latent == int(exact / LATENT)
            moments.append((int(white.int().argmax()) / FPS, exact))
    return moments


TIMINGS = {
    "24 fps": {},
    "30 fps": {"fps": 30},
    "NTSC at 44.1 kHz": {"fps": 30000 / 1001, "rate": 44_100},
    "variable rate": {"fps": "variable"},
    "edit list": {"shift": -0.375},
    "edit list at 30 fps": {"fps": 30, "shift": -0.4},
    "edit list of the sound alone": {"start": -0.3},
    "late sound": {"start": 0.3},
    "late picture": {"start": -0.3, "shift": 1},
    "both start at 10 s": {"shift": 10},
    "gap": {"gap": (0.1, 0.4)},
    "mono": {"channels": 1},
    "5.1": {"channels": 6},
}


@pytest.mark.parametrize("window", [pytest.param(0, marks=pytest.mark.full), 2])
@pytest.mark.parametrize("timing", TIMINGS)
def test_a_flash_and_a_click_stay_within_one_latent(tmp_path, timing, window):
    write_flash(tmp_path / "clips/a.mp4", 0.83 + window * FRAMES / FPS, **TIMINGS[timing])
    found = look(tmp_path, windows="all", **KEYS)
    ((flash, sound),) = flashes_and_clicks(found)
    assert len(found.samples) == 3 and abs(flash - sound) <= LATENT


@pytest.mark.parametrize(("fps", "most"), [(24, 0.001), (30, LATENT), ("variable", 1 / FPS)])
def test_a_flash_between_two_picked_frames_is_off_by_less_than_a_frame(tmp_path, fps, most):
    """Every seventh frame begins one, so that they fall at all distances from the frames that are picked."""
    times = frame_times(fps)
    pixels = np.zeros((len(times), 32, 32, 3), np.uint8)
    pixels[np.arange(len(times)) % 7 > 3] = 255
    path = write_frames(tmp_path / "a.mp4", pixels, **({"times": times} if fps == "variable" else {"fps": fps}))
    add_track(path, sum(click(SECONDS, moment) for moment in times[4::7]))
    family, bucket = SoundingFamily(), {"frames": 89, "height": 32, "width": 32}
    fill(look(tmp_path, [path], **KEYS | {"buckets": [bucket]}), family)
    flashes = np.flatnonzero(np.diff((family.pixels[0].mean((0, 2, 3)) > 0).int()) > 0) + 1
    loud = np.flatnonzero(family.waveforms[0][0].abs() > 0.3) / SOUND.sample_rate
    clicks = loud[np.diff(loud, prepend=0) > 0.05]
    worst = np.abs(flashes / FPS - clicks[: len(flashes)]).max()
    print(f"{fps}: {len(flashes)} flashes, at most {1000 * worst:.2f} ms from their clicks")
    assert len(flashes) > 10 and worst <= most


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("a.mov", {"shift": -0.375}),
        ("a.mkv", {"start": 0.3}),
        ("a.webm", {}),
        ("a.ts", {"shift": 10, "gap": (0.1, 0.4)}),
        ("a.mpg", {}),
        ("a.avi", {"codec": "libx264"}),  # its decoder holds two frames back
    ],
)
def test_every_container_keeps_them_within_a_millisecond(tmp_path, name, keys):
    ((flash, sound),) = flashes_and_clicks(look(tmp_path, [write_flash(tmp_path / name, 0.83, **keys)], **KEYS))
    assert abs(flash - sound) < 0.001


def test_the_window_of_a_row_a_shard_and_a_table_is_cut_alike(tmp_path):
    clip = write_flash(tmp_path / "a.mp4", 2.5).read_bytes()
    row, columns = {"text": "a flash", "start": 2, "end": 3.5}, {"start": "start", "end": "end"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row | {"video": "a.mp4"}))
    write_tar(tmp_path / "shard.tar", {"0.json": json.dumps(row).encode(), "0.mp4": clip})
    parquet(tmp_path / "table.parquet", [row | {"video": {"bytes": clip, "path": "a.mp4"}}])
    for name in ("rows.jsonl", "shard.tar", "table.parquet"):
        found = look(tmp_path / "runs" / name, [{"path": tmp_path / name, "columns": columns}], **KEYS)
        assert flashes_and_clicks(found) == [(0.5, pytest.approx(0.5, abs=0.001))]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 9)), max_size=8),
    st.lists(st.tuples(st.integers(0, 50), st.integers(1, 20)), min_size=1, max_size=5),
)
def test_windows_are_slices_of_the_whole_track(gaps_and_lengths, spans):
    whole, pieces, at = np.zeros(200, np.float32), [], -5
    for gap, length in gaps_and_lengths:
        first, at = at + gap, at + gap + length
        pieces.append(_Piece(first, np.arange(first, at, dtype=np.float32)[None] + 10))
        whole[first + 10 : at + 10] = pieces[-1].waveform
    excerpts = list(_cut(pieces, [Window(*span) for span in spans], rate=1, channels=2))
    assert sorted(index for index, _ in excerpts) == list(range(len(spans)))
    for index, excerpt in excerpts:
        expected = whole[10 + spans[index][0] :][: spans[index][1]]
        assert (excerpt.waveform == expected).all() and (excerpt.covered == (expected > 0)).all()


def with_tracks(path, *waveforms, seed=0, **track):
    write_clip(path, FRAMES, fps=FPS, seed=seed)
    for waveform in waveforms:
        add_track(path, waveform, **track)
    return path


def decoded(path, audio=SOUND):
    ((_, verdict, sound),) = decode_sounds(look(path.parent, [path], **KEYS).samples, audio, 0)
    return verdict, sound


def lossless(tmp_path, waveform, audio=SOUND, **track):
    return decoded(with_tracks(tmp_path / "a.mkv", waveform, codec="pcm_s16le", **track), audio)[1].waveform


@pytest.mark.parametrize("rate", [8000, 32_000, 44_100, 96_000])
def test_a_tone_is_resampled_without_a_seam_or_a_delay(tmp_path, rate):
    waveform = lossless(tmp_path, tone(1.1, rate=rate), rate=rate)
    expected = tone(FRAMES / FPS, rate=SOUND.sample_rate, channels=2)
    assert waveform.shape == expected.shape and np.abs(waveform - expected)[:, 100:].max() < 1e-3


def test_what_the_models_rate_cannot_hold_is_filtered_out(tmp_path):
    waveform = lossless(tmp_path, tone(1.1, 440, level=0.4) + tone(1.1, 21_000, level=0.4))
    assert np.abs(waveform - tone(FRAMES / FPS, rate=SOUND.sample_rate, level=0.4))[:, 100:].max() < 1e-3


@pytest.mark.parametrize(
    ("levels", "mixed"),
    [
        ([0.5], [0.5, 0.5]),
        ([0.5], [0.5]),
        ([0.5, 0.1], [0.5, 0.1]),
        ([0.5, 0.1], [0.3]),
        ([0, 0, 0.5, 0.9, 0, 0], [0.354, 0.354]),  # the centre, and no LFE
        ([0.2, 0, 0, 0, 0, 0.5], [0.2, 0.354]),  # front left, and back right
        ([0.9, 0, 0.9, 0, 0.9, 0], [1.0, 0.293]),  # too loud, so turned down as a whole
        ([0, 0, 0.5, 0, 0, 0, 0, 0], [0.354, 0.354]),
    ],
)
def test_channels_are_mixed_to_the_models(tmp_path, levels, mixed):
    audio = replace(SOUND, waveform_channels=len(mixed))
    waveform = lossless(tmp_path, np.array(levels)[:, None] * tone(1.1, level=1), audio)
    assert waveform.max(1).tolist() == pytest.approx(mixed, abs=0.005)


def test_the_default_track_is_taken_and_the_others_are_mentioned(tmp_path):
    path = with_tracks(tmp_path / "a.mkv", tone(1.05, level=0.2), codec="flac")
    verdict, sound = decoded(add_track(path, tone(1.05, level=0.6), codec="flac", default=True))
    assert sound.waveform.max() == pytest.approx(0.6, abs=0.01) and "several audio tracks" in verdict.notes[0]


@pytest.mark.parametrize(
    ("seconds", "track", "unheard"),
    [(0.5, {}, range(20, 42)), (0.8, {"start": 0.25}, range(10)), (1.05, {"gap": (0.28, 0.57)}, range(12, 23))],
)
def test_what_the_track_does_not_cover_is_masked(tmp_path, seconds, track, unheard):
    verdict, sound = decoded(with_tracks(tmp_path / "a.mkv", tone(seconds), codec="flac", **track))
    assert len(sound.heard) == 42 and np.flatnonzero(~sound.heard).tolist() == list(unheard)
    assert "only part of a window, since its audio track starts late, ends early or has a gap" in verdict.notes[0]


def garble_track(path, start=0.0, end=np.inf):
    with av.open(str(path)) as container:
        packets = [p for p in container.demux(audio=0) if p.size and start <= max(0, p.pts * p.time_base) < end]
    data = bytearray(path.read_bytes())
    for packet in packets:
        data[packet.pos : packet.pos + packet.size] = b"\x5a" * packet.size
    path.write_bytes(data)
    return path


def test_sound_after_damage_is_still_in_time(tmp_path):
    path = garble_track(write_flash(tmp_path / "a.mp4", 0.83), 0.2, 0.5)
    verdict, sound = decoded(path)
    assert sound.heard[:8].all() and not sound.heard[9:20].any() and sound.heard[21:].all()
    assert verdict.notes == ("sound is trained in only part of a window, since its audio track cannot be decoded",)
    ((flash, heard),) = flashes_and_clicks(look(tmp_path, [path], **KEYS))
    assert abs(flash - heard) < 0.001


def test_a_joined_recording_gives_sound_only_up_to_the_join(tmp_path):
    first = add_track(write_clip(tmp_path / "first.ts", 18, fps=24), tone(0.75, level=0.25))
    second = add_track(write_clip(tmp_path / "second.ts", 48, fps=24), tone(2, level=0.75))
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    verdict, sound = decoded(tmp_path / "joined.ts")
    before, _at_the_join, after = np.split(sound.waveform, [round(at * SOUND.sample_rate) for at in (0.7, 0.8)], 1)
    assert before.max() == pytest.approx(0.25, abs=0.02) and not after.any() and not sound.heard[32:].any()
    assert "as in joined files" in verdict.notes[0]


def test_a_picture_that_was_slowed_without_its_sound_gets_a_notice(tmp_path):
    """150 frames at 25 fps, played at 24. The first window is covered, so only the ends can tell."""
    slowed = add_track(write_clip(tmp_path / "slowed.mp4", 150, fps=24), tone(6))
    assert "if only one was sped up or slowed" in decoded(slowed)[0].notes[0]
    assert decoded(add_track(write_clip(tmp_path / "kept.mp4", 150, fps=25), tone(6)))[0].notes == ()


def test_samples_without_sound_train_their_picture_and_say_why(tmp_path):
    clips, dither = tmp_path / "clips", np.random.default_rng(0).integers(-1, 2, (2, RATE)) / 2**15
    with_tracks(clips / "quiet.mp4", tone(1.05, level=0.001))
    with_tracks(clips / "no track.mp4")
    with_tracks(clips / "zeros.mp4", np.zeros((2, RATE)))
    with_tracks(clips / "dither.mkv", dither, codec="pcm_s16le")
    with_tracks(clips / "late.mp4", tone(1), start=2)
    with_tracks(clips / "a moment.mkv", tone(0.005), codec="pcm_s16le")
    with_tracks(clips / "not numbers.mkv", tone(1) * np.nan, codec="pcm_f32le")
    garble_track(with_tracks(clips / "damaged.mp4", tone(1)))
    unknown = with_tracks(clips / "unknown.mkv", tone(1), codec="flac")
    unknown.write_bytes(unknown.read_bytes().replace(b"A_FLAC", b"A_NEXT"))
    write_still(clips / "still.png")
    found = look(tmp_path, **KEYS)
    checks, cache = SoundChecks(found, SOUND), fill(found, SoundingFamily())
    assert {Path(sample.path).stem: checks.verdict(sample).reason for sample in cache.survey.samples} == {
        "quiet": None,
        "no track": "it has no audio track",
        "zeros": "its audio track is digital silence within the window",
        "dither": "its audio track is digital silence within the window",
        "late": "its audio track has nothing within the window",
        "a moment": "its audio track has next to nothing within the window",
        "not numbers": "its audio track cannot be decoded: it holds values that are not numbers",
        "damaged": "its audio track cannot be decoded",
        "unknown": "FFmpeg has no decoder for its audio track; convert it to AAC",
        "still": "it is a still",
    }
    for sample in found.samples:
        latents, heard = cache.read(sample).sound
        assert latents.shape == SOUND.latent_shape(sample.bucket.frames, FPS)
        has_sound = Path(sample.path).stem == "quiet"
        assert torch.equal(heard, torch.full_like(heard, has_sound)) and latents.any() == has_sound


@pytest.mark.slow
def test_a_worker_gives_the_same_sound(tmp_path):
    samples = look(tmp_path, [with_tracks(tmp_path / "a.mp4", tone(0.5))], **KEYS).samples
    ((_, _, here),), ((_, verdict, there),) = (decode_sounds(samples, SOUND, workers) for workers in (0, 1))
    assert all(map(np.array_equal, here, there)) and len(verdict.notes) == 2


def test_real_footage_gives_its_sound_without_a_gap(tmp_path, real_media):
    found = look(tmp_path, [real_media / "natural", real_media / "awkward"], **KEYS)
    clips = [sample for sample in found.samples if sample.bucket.frames > 1]
    sounds = {Path(one.path).name: (verdict, sound) for one, verdict, sound in decode_sounds(clips, SOUND, 0)}
    for name in ("bunny_forest.webm", "stream.mp4", "editlist_preroll.mp4", "iphone_rot90_hlg_editlist.mp4"):
        verdict, sound = sounds[name]
        assert not verdict.notes and sound.heard[:-1].all()
    assert {name for name, (verdict, _) in sounds.items() if "silence" in str(verdict.reason)} == {
        "cars.mp4",
        "flower.webm",
        "alpha_vp9.webm",
        "no_duration.webm",
    }


@pytest.mark.parametrize("variant", ["ltx2", pytest.param("h3", marks=pytest.mark.full)])
def test_a_models_own_encoder_gets_a_later_window_to_the_sample(tmp_path, tiny_model, variant):
    family = Variant(variant, tiny_model(variant)).family
    frames, rate = family.geometry.longest_length(25), family.audio.sample_rate
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 3 * rate)).astype(np.float32)
    add_track(write_clip(tmp_path / "clips/a.mkv", 90, fps=30), noise, rate=rate, codec="pcm_f32le", start=0.25)
    keys = KEYS | {"buckets": [{"frames": frames, "height": 32, "width": 32}], "windows": "all"}
    found = look(tmp_path, geometry=family.geometry, **keys)
    latents, heard = fill(found, family).read(found.samples[1]).sound
    window = noise[:, round((frames / FPS - 0.25) * rate) :][:, : round(frames / FPS * rate)]
    assert heard.all() and latents.shape == family.audio.latent_shape(frames, FPS)
    torch.testing.assert_close(latents, family.audio_encoder(CPU)(torch.from_numpy(window.copy()), len(heard)))
