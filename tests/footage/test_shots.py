"""Finding shots and bars, in files that were encoded as real ones are."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from finetune.data.media.facts import Location
from finetune.data.media.reading import probe_media
from finetune.footage.duplicates import find_duplicates
from finetune.footage.shots import scan_job
from finetune.footage.transitions import split_into_shots
from tests.support.footage import blend, boxed, scene, write_edit
from tests.support.media import pattern, write_frames


def shots_of(path):
    *_, last = scan_job([str(path)], probe_media(Location(str(path))), None)
    return last.value


@pytest.fixture
def found(tmp_path):
    return lambda *parts, fps=16: shots_of(write_edit(tmp_path / "edit.mp4", *parts, fps=fps))


def spans(shots, fps=16):
    return [(round(shot.start * fps), round(shot.end * fps)) for shot in shots]


@given(st.lists(st.integers(8, 30), min_size=1, max_size=5), st.integers(0, 1000), st.sampled_from([0, 0.5, 1]))
def test_hard_cuts_are_found_at_their_frames(lengths, seed, speed):
    frames = np.concatenate([scene(seed + index, length, 32, 32, speed) for index, length in enumerate(lengths)])
    assert [len(shot) for shot in split_into_shots(list(frames), 24)] == lengths


def test_cuts_are_found_between_dark_scenes_and_inside_wide_bars(found):
    assert spans(found(scene(0) // 4, scene(1) // 4)) == [(0, 24), (24, 48)]
    assert spans(found(*(boxed(scene(seed, width=28) // 3, columns=28) for seed in (0, 1)))) == [(0, 24), (24, 48)]


def test_a_cut_is_found_beside_fast_motion(found):
    assert spans(found(scene(0, speed=0), scene(1, speed=2.5))) == [(0, 24), (24, 48)]


def test_times_follow_a_variable_frame_rate(tmp_path):
    times = [*np.arange(20) / 10, *(2 + np.arange(30) / 30)]
    path = write_frames(tmp_path / "a.mp4", [*scene(0, 20), *scene(1, 30)], times=times)
    assert [shot.start for shot in shots_of(path)] == pytest.approx([0, 2])


def with_flash(frames):
    frames[10:12] = frames[10:12] // 4 + 180
    return frames


@pytest.mark.parametrize(
    "frames",
    [
        scene(0, 48, speed=6),
        np.repeat(scene(0, 16, speed=4), 3, axis=0),
        with_flash(scene(0, 48)),
        (scene(0, 48) * np.linspace(1, 0.4, 48)[:, None, None, None]).astype(np.uint8),
        pattern(48, 48, 64, seed=3),
    ],
    ids=["fast pan", "each frame three times", "flash", "falling light", "waves"],
)
def test_one_take_is_not_split(found, frames):
    assert spans(found(frames)) == [(0, 48)]


@pytest.mark.parametrize("level", [0, 255])
def test_a_fade_belongs_to_no_shot(found, level):
    one, other = scene(0, 40), scene(1, 40)
    parts = one[:30], blend(one[30:], level), np.full_like(one[:1], level), blend(level, other[:10]), other[10:]
    first, second = spans(found(*(boxed(part, rows=8) for part in parts)))
    assert first == pytest.approx((0, 30), abs=1) and second == pytest.approx((51, 81), abs=1)


def test_black_frames_between_cuts_cost_no_picture(found):
    assert spans(found(scene(0), scene(0, 8) * 0, scene(1))) == [(0, 24), (32, 56)]
    [only] = found(scene(0) * 0)
    assert only.is_blank and not any(only.bars)


@pytest.mark.parametrize("length", [8, 16])
def test_a_dissolve_belongs_to_no_shot(found, length):
    one, other = scene(0, 30 + length, speed=0.2), scene(1, 30 + length, speed=0.2)
    (_, end), (start, _) = spans(found(one[:30], blend(one[30:], other[:length]), other[length:]))
    assert 24 <= end <= 31 and 29 + length <= start <= 36 + length


def test_each_shot_has_its_own_bars(found):
    parts = (
        boxed(scene(0, height=36, width=96), rows=14),
        scene(1, height=64, width=96),
        boxed(scene(2, height=64, width=36), columns=30),
        boxed(scene(3, height=52, width=80), rows=6, columns=8),
    )
    assert [shot.bars for shot in found(*parts)] == [(14, 14, 0, 0), (0, 0, 0, 0), (0, 0, 30, 30), (6, 6, 8, 8)]


def test_subtitles_and_darkness_do_not_hide_a_bar(found):
    subtitled, night = boxed(scene(0), rows=16), boxed(scene(1) // 12, rows=16)
    subtitled[:, 70:75, 20:44] = 255
    night[:, 34:46, 20:40] = 200
    assert [shot.bars for shot in found(subtitled, night)] == [(16, 16, 0, 0)] * 2


def test_a_dark_picture_has_no_bars(found, tmp_path):
    on_black = np.zeros((24, 48, 64, 3), np.uint8)
    on_black[:, 14:34, 22:42] = scene(0, height=20, width=20)
    skyline = scene(0) * (np.arange(48)[:, None] > 10 + np.arange(64) // 3)[None, ..., None].astype(np.uint8)
    vignette = (scene(0) * np.sin(np.linspace(0, np.pi, 48))[:, None, None]).astype(np.uint8)
    assert [any(found(frames)[0].bars) for frames in (on_black, skyline, vignette)] == [False] * 3
    opaque = np.dstack([scene(0)[0], np.full((48, 64), 255, np.uint8)])
    Image.fromarray(boxed(opaque[None], rows=8)[0]).save(tmp_path / "margin.png")
    assert not any(shots_of(tmp_path / "margin.png")[0].bars)


def with_actor(column):
    frames = scene(0, speed=0)
    for frame in range(24):
        frames[frame, 10 + frame // 4 : 20 + frame // 4, column : column + 8] = 255
    return frames


def test_only_a_shot_without_any_motion_is_still(found):
    assert [shot.is_still for shot in found(scene(1, speed=0), with_actor(8))] == [True, False]


def test_a_copy_is_a_duplicate_and_another_take_is_not(found, tmp_path):
    larger = np.stack([np.asarray(Image.fromarray(frame).resize((128, 96))) for frame in with_actor(8)])
    copy = shots_of(write_frames(tmp_path / "copy.webm", larger))
    shots = found(with_actor(8), scene(1), with_actor(40), scene(1), with_actor(8)[:12])
    assert find_duplicates(shots + copy) == {3: 1, 5: 0}
