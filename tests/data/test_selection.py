"""A row picks a part of its file: frames by number, a crop, or nothing at all."""

import csv
import json
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from finetune import UserError
from finetune.data.media.facts import Probe
from finetune.data.media.timeline import time_of, timeline_of
from finetune.data.sources.cells import guard, unguard
from tests.data.kit import captions, counting, fill, look, numbers_in, pixels_of, reasons
from tests.data.test_formats import parquet, write, write_tar
from tests.support.media import pattern, write_clip, write_frames, write_still

LOSSLESS = {"codec": "ffv1", "pix_fmt": "bgr0"}


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    return write_frames(tmp_path_factory.mktemp("counted") / "a.mp4", counting(48))


def one_row(home, clip, columns=None, **cells):
    """The survey of a manifest that has this row."""
    manifest = write(home / "rows.jsonl", json.dumps({"video": str(clip), "text": "x", **cells}))
    return look(home, [{"path": manifest, "columns": columns or {}}], windows="all")


def frames_of(found):
    return [number for pixels in pixels_of(found) for number in numbers_in(pixels)]


@pytest.mark.parametrize(
    "cells",
    [
        {"start_frame": 20, "end_frame": 38},
        {"Start Frame": "20.0", "End Frame": " 38 "},
        {"frame_start": 20.0, "frame_end": 38},
        {"cut": [20, 38]},
        {"cut": "[20, 38]"},
        {"start_frame": 20},
        {"start_frame": 20, "end_frame": 38, "start": 1.25, "end": 2.375},
    ],
)
def test_a_frame_range_gives_those_frames_under_the_keys_of_its_times(tmp_path, counted, cells):
    found = one_row(tmp_path, counted, **cells)
    assert frames_of(found) == list(range(20, 47 if len(cells) == 1 and "cut" not in cells else 38))
    assert found.samples[0].pixel_key == one_row(tmp_path, counted, start=1.25).samples[0].pixel_key
    assert not found.warnings


def test_frame_numbers_are_followed_where_the_rate_varies(tmp_path):
    times = [*np.arange(30) / 60, *(0.5 + np.arange(18) / 16)]
    clip = write_frames(tmp_path / "a.mkv", counting(48), times=times)
    assert frames_of(one_row(tmp_path, clip, cut=[33, 42])) == list(range(33, 42))


@given(st.lists(st.sampled_from([1 / 60, 1 / 30, 0.034, 1 / 24, 2.0]), min_size=1, max_size=80))
def test_a_timeline_gives_every_frames_time(gaps):
    times = [0.0, *accumulate(gaps)]
    probe, timeline = Probe(1, 1, len(times), times[-1], times[-1] + gaps[-1]), timeline_of(times)
    found = [time_of(number, probe, timeline) for number in range(len(times))]
    assert found == pytest.approx(times, abs=0.1 * np.median(gaps) + 1e-6)
    assert timeline == () or len(set(gaps)) > 1


@pytest.mark.parametrize(
    ("cells", "first", "notice"),
    [
        ({"cut": [1000, 1048]}, 0, "where that was cut from"),
        ({"cut": [20, 900]}, 20, "ends past the clip"),
        ({"cut": [20, 38], "start": 0.5}, 8, "the times are used"),
        ({"cut": "hard"}, 0, "frame range is not used"),
        ({"cut": [1.5, 3]}, 0, "frame range is not used"),
        ({"start_frame": "1.000"}, 0, "frame range is not used"),
        ({"start_frame": 9, "end_frame": -1}, 0, "frame range is not used"),
        *(({"crop": form}, 0, "`crop` is not used") for form in ([0, 16, 0, 16], "0,0,16,16", "16:16:0:0", True)),
    ],
)
def test_what_is_not_followed_gets_a_notice(tmp_path, counted, cells, first, notice):
    found = one_row(tmp_path, counted, **cells)
    assert frames_of(found)[0] == first and found.samples[0].media.crop is None
    assert len(found.warnings) == 1 and notice in found.warnings[0]


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"cut": [48, 60]}, "starts at frame 48, but the clip has 48"),
        ({"cut": [9, 9]}, "is empty"),
        ({"crop": "8:0:25:32"}, "8:0:25:32, reaches outside the picture, which is shown at 32x32"),
    ],
)
def test_a_part_that_is_not_there_skips_the_row(tmp_path, counted, cells, reason):
    rows = [{"video": counted, "text": "x"} | own for own in (cells, {})]
    assert reason in reasons(look(tmp_path, dataset=rows))["a.mp4"]


@pytest.mark.parametrize(
    ("cells", "columns"),
    [
        ({"start_frame": 0, "end_frame": 48, "crop": "0:0:32:32", "skip": "no"}, {}),
        ({"start_frame": "", "cut": None, "crop": ""}, {}),
        ({"start_frame": 20, "end_frame": 30, "cut": [20, 30]}, {"start_frame": "", "end_frame": ""}),
        ({"start_frame": 20, "end_frame": 30, "cut": [20, 30]}, {"start": "", "end": ""}),
        ({"cut": [20, 30], "crop": "0:0:8:8", "skip": 2}, {"cut": "", "crop": "", "skip": ""}),
    ],
)
def test_samples_whose_pixels_do_not_change_keep_their_keys(tmp_path, counted, cells, columns):
    bare, found = one_row(tmp_path, counted), one_row(tmp_path, counted, columns, **cells)
    assert [sample.keys for sample in found.samples] == [sample.keys for sample in bare.samples]
    assert found.fingerprint == bare.fingerprint and not found.warnings


def test_an_input_or_an_extra_keeps_a_column_of_such_a_name(tmp_path, counted):
    row = {"video": counted, "text": "x", "end_frame": write_still(tmp_path / "b.png"), "skip": 2, "crop": 0.5}
    found = look(tmp_path, dataset=[row], inputs={"end_frame": "free"}, extras={"skip": "scalar", "crop": "scalar"})
    assert len(found.samples[0].inputs) == 1 and not found.warnings


def test_a_crop_decides_the_bucket_and_leaves_no_trace_of_a_bar(tmp_path):
    frames = np.zeros((9, 128, 128, 3), np.uint8)
    frames[:, 32:96] = 200
    rows = [{"video": write_frames(tmp_path / "a.mkv", frames, **LOSSLESS), "text": "x", "crop": "0:32:128:64"}]
    found = look(tmp_path, dataset=rows, buckets=[{"frames": 9, "height": 32, "width": side} for side in (32, 64)])
    (pixels,) = pixels_of(found)
    assert pixels.shape == (9, 32, 64, 3) and (pixels == 200).all() and not found.warnings


@pytest.mark.parametrize("form", ["csv", "parquet", "tar"])
def test_each_crop_of_a_turned_photo_is_a_sample_and_its_mask_follows(tmp_path, form):
    folder, exif, picture = tmp_path / "clips", Image.Exif(), pattern(1, 32, 64)[0]
    exif[0x0112] = 6
    folder.mkdir()
    Image.fromarray(np.rot90(picture)).save(folder / "a.png", exif=exif)
    mask = np.zeros((64, 128), np.uint8)
    mask[:32, :64] = mask[32:, 64:] = 255
    Image.fromarray(mask).save(folder / "a.mask.png")
    rows = [{"image": "a.png", "text": "x", "crop": f"{x}:0:32:32"} for x in (0, 32)]
    if form == "csv":
        source = write(folder / "metadata.csv", "\n".join(["image,text,crop", *(",".join(r.values()) for r in rows)]))
    elif form == "parquet":
        parquet(source := folder / "metadata.parquet", rows)
    else:
        members = {f"{n}.{end}": (folder / f"a.{end}").read_bytes() for n in range(2) for end in ("png", "mask.png")}
        members |= {f"{n}.json": json.dumps(row).encode() for n, row in enumerate(rows)}
        source = {"path": write_tar(tmp_path / "0.tar", members), "columns": {"crop": "crop"}}
    for _ in ("cold", "warm"):
        found = look(tmp_path, [source])
        assert np.array_equal(np.concatenate(pixels_of(found), 2)[0], picture)
        left, right = (fill(found).read(sample).mask[0, 0] for sample in found.samples)
        assert left[:2].min() > 0.95 and left[2:].max() < 0.05 and right[:2].max() < 0.05 and right[2:].min() > 0.95


def test_rows_that_are_left_out_are_named_and_are_no_skipped_files(tmp_path):
    for seed, name in enumerate("abc"):
        write_clip(tmp_path / f"clips/{name}.mp4", seed=seed)
    table = "file_name,caption,skip,flags\na.mp4,a,{},like b.mp4\nb.mp4,,duplicate,\nc.mp4,c,yes,\ngone.mp4,d,x,\n"
    write(tmp_path / "clips/metadata.csv", table.format("FALSE"))
    found = look(tmp_path, max_skipped=0)
    assert list(captions(found)) == ["a.mp4"] and not found.skipped
    assert len(found.warnings) == 1 and "3 rows left out by the `skip` column" in found.warnings[0]
    write(tmp_path / "clips/metadata.csv", table.format("TRUE"))
    with pytest.raises(UserError, match="leaves out every row"):
        look(tmp_path)


@given(st.text("='+-@ a1", max_size=5))
def test_a_guarded_cell_is_no_formula_and_comes_back(text):
    assert unguard(guard(text)) == text and not guard(text).startswith(tuple("=+-@"))


@pytest.mark.parametrize("caption", ["=1+1", '="007"', "'=x", "'tis a fox", "- a list"])
def test_a_guarded_caption_trains_as_written(tmp_path, caption):
    write_still(tmp_path / "clips/-a.png")
    with (tmp_path / "clips/metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["file_name", "caption"], [guard("-a.png"), guard(caption)]])
    assert captions(look(tmp_path)) == {"-a.png": (caption,)}
