from dataclasses import replace
from itertools import pairwise
from math import log

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import Recipe, UserError
from finetune.data import Bucket
from finetune.data.buckets import aspect_sizes, choose_bucket, window_offsets
from tests.data.kit import GEOMETRY, counting, look, numbers_in, pixels_of, reasons, recipe_for
from tests.support.media import write_clip, write_frames, write_still

lengths, sides = st.integers(0, 20).map(lambda k: 4 * k + 1), st.integers(1, 40).map(lambda k: 16 * k)
buckets = st.lists(st.builds(Bucket, lengths, sides, sides, st.integers(1, 4)), min_size=1, max_size=6)
sizes = st.tuples(st.integers(1, 200), st.integers(1, 2000), st.integers(1, 2000))


def mismatch(bucket, size):
    return abs(log(bucket.width / bucket.height * size[1] / size[2]))


@given(buckets, sizes)
def test_the_choice_is_valid_filled_and_of_the_nearest_aspect(buckets, size):
    chosen = choose_bucket(buckets, size, GEOMETRY)
    assert GEOMETRY.problem(chosen.size) is None and chosen.frames <= size[0]
    rivals = [bucket for bucket in buckets if (bucket.frames == 1) == (size[0] < 5)] or buckets
    assert mismatch(chosen, size) <= min(mismatch(bucket, size) for bucket in rivals) + 0.041
    nearest = min(rivals, key=lambda bucket: mismatch(bucket, size))
    assert nearest.frames > size[0] or chosen.frames >= nearest.frames
    if chosen not in buckets:
        assert size[0] - chosen.frames < 4 and nearest.frames > size[0]


@given(st.integers(16, 2000), st.sampled_from([8, 16, 32]), st.sampled_from([None, 640, 1024]))
def test_automatic_sizes_are_valid_and_near_the_area(resolution, space, max_side):
    geometry = replace(GEOMETRY, space=space, max_side=max_side)
    sizes = aspect_sizes(resolution, geometry)
    assert all(geometry.problem((1, *size)) is None for size in sizes)
    if max_side is None and resolution >= 16 * space:
        assert all(0.85 < height * width / resolution**2 < 1.15 for height, width in sizes)
        assert set(sizes) == {size[::-1] for size in sizes}


@given(st.integers(1, 500), st.integers(1, 50), st.sampled_from(["first", "all"]) | st.integers(1, 12))
def test_windows_fit_and_never_overlap(spare, length, windows):
    available = length + spare - 1
    offsets = window_offsets(available, length, windows)
    assert offsets[0] == 0 and offsets[-1] + length <= available
    assert all(later - earlier >= length for earlier, later in pairwise(offsets))
    assert len(offsets) == min(available // length, {"first": 1, "all": 10**9}.get(windows, windows))


def test_of_two_resolutions_a_clip_gets_the_largest_that_needs_no_upscaling():
    small, large = Bucket(9, 480, 832), Bucket(9, 720, 1280)
    chosen = [choose_bucket([small, large], (9, height, height * 16 // 9), GEOMETRY) for height in (360, 540, 1080)]
    assert chosen == [small, small, large]


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        (512, (512, 512)),
        ("512px", (512, 512)),
        ("832x480", (480, 832)),
        ("480 \u00d7 832", (480, 832)),
        ("832*480", (832, 480)),
        ([480, 832], (480, 832)),
        ("720P", (720, 1280)),
    ],
)
def test_resolution_may_be_typed_in_the_usual_ways(tmp_path, typed, size):
    recipe = recipe_for(tmp_path, "clips", resolution=typed)
    (tmp_path / "saved.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
    assert size in aspect_sizes(recipe.data.resolution, GEOMETRY)
    assert Recipe.load(tmp_path / "saved.yaml") == recipe


@pytest.mark.parametrize(("typed", "message"), [("16:9", "is a shape"), ("large", "not a size"), ("0", "not a size")])
def test_a_resolution_that_is_no_size_is_refused(tmp_path, typed, message):
    (tmp_path / "r.yaml").write_text(f"output_dir: o\nmodel: {{path: m}}\ndata:\n  resolution: {typed}\n")
    with pytest.raises(UserError, match=f"`data.resolution`: .*{message}"):
        Recipe.load(tmp_path / "r.yaml")


def test_portrait_stays_portrait_and_stills_train_beside_clips(tmp_path):
    write_clip(tmp_path / "clips/tall.mp4", height=128, width=72, caption="a")
    write_clip(tmp_path / "clips/wide.mp4", height=72, width=128, caption="b")
    write_still(tmp_path / "clips/x.png", height=80, width=80, caption="c")
    found = look(tmp_path, resolution=64, frames=9, batch_size=2)
    assert [sample.bucket for sample in found.samples] == [
        Bucket(9, 80, 48, 2),
        Bucket(9, 48, 80, 2),
        Bucket(1, 64, 64, 2),
    ]


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_a_clip_of_exactly_the_length_fits_and_a_shorter_one_still_trains(tmp_path, suffix):
    for frames in (33, 32, 9, 4):
        write_clip(tmp_path / f"clips/{frames:02}{suffix}", frames=frames, caption="a")
    found = look(tmp_path, buckets=[{"frames": 33, "height": 32, "width": 32}])
    assert [sample.bucket.frames for sample in found.samples] == [1, 9, 29, 33]


@pytest.mark.parametrize(("windows", "starts"), [(None, [0]), ("all", [0, 9, 18, 27, 36]), (3, [0, 20, 41])])
def test_windows_of_a_long_clip(tmp_path, windows, starts):
    write_frames(tmp_path / "clips/a.mp4", counting(50))
    found = look(tmp_path, [{"path": tmp_path / "clips", "windows": windows}], default_caption="")
    assert [numbers_in(window) for window in pixels_of(found)] == [list(range(at, at + 9)) for at in starts]


def test_a_row_may_give_a_start_and_an_end(tmp_path):
    write_frames(tmp_path / "clips/a.mp4", counting(50))
    rows = ["a.mp4;x;1;", "a.mp4;y;0:00:02;2,35", "a.mp4;late;9;", "a.mp4;backwards;2;1", "a.mp4;word;soon;"]
    (tmp_path / "clips/metadata.csv").write_text("\n".join(["video;text;Start Time;end", *rows]))
    found = look(tmp_path)
    assert [numbers_in(window) for window in pixels_of(found)] == [list(range(16, 25)), list(range(32, 37))]
    assert all(any(part in reason for _, reason in found.skipped) for part in ("past the end", "not after", "'soon'"))


def test_an_impossible_shape_is_refused_before_any_file_is_read(tmp_path):
    with pytest.raises(UserError, match=r"`data\.buckets\.0`.*4k\+1, such as 13 or 17"):
        look(tmp_path, buckets=[{"frames": 16, "height": 32, "width": 32}])
    with pytest.raises(UserError, match=r"`data\.sources\.0\.buckets\.0`.*multiple of 16"):
        look(tmp_path, [{"path": "x", "buckets": [{"frames": 1, "height": 30, "width": 32}]}])
    with pytest.raises(UserError, match=r"`data\.frames` is 16"):
        look(tmp_path, resolution=64, frames=16)
    with pytest.raises(ValueError, match="`batch_size` is for automatic buckets"):
        look(tmp_path, batch_size=2)


def test_image_to_video_skips_a_clip_too_short_and_refuses_stills(tmp_path):
    geometry = replace(GEOMETRY, min_frames=5)
    write_clip(tmp_path / "clips/a.mp4", caption="a")
    write_clip(tmp_path / "clips/short.mp4", frames=3, caption="b")
    assert "need 5" in reasons(look(tmp_path, geometry=geometry))["short.mp4"]
    write_still(tmp_path / "clips/photo.png", caption="c")
    with pytest.raises(UserError, match=r"photo\.png is a still, but image-to-video"):
        look(tmp_path, geometry=geometry)


def test_an_image_model_takes_single_frames_of_a_clip_and_says_so(tmp_path):
    write_frames(tmp_path / "clips/a.mp4", counting(21))
    geometry = replace(GEOMETRY, max_frames=1)
    found = look(tmp_path, geometry=geometry, resolution=32, frames=1, windows=3, default_caption="")
    assert [numbers_in(window) for window in pixels_of(found)] == [[0], [10], [20]]
    assert any("single frames" in line for line in found.warnings)
