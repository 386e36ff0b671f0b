"""Nothing in a source is dropped, changed or mistaken for a clip without a word."""

import io
import json
import struct
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from finetune import UserError
from tests.data.kit import captions, counting, fill, look, numbers_in, pixels_of, reasons, shown
from tests.data.test_formats import parquet, write, write_tar
from tests.data.test_frames import QUARTERS, corners, probe, tagging
from tests.support.media import pattern, write_clip, write_frames, write_still


def only_warning(found):
    (line,) = found.warnings
    return line


def joined(path, parts, *, restart=False):
    """One MPEG-TS file of several recordings, each given as its frames and the arguments of `write_frames`."""
    data, count = b"", 16
    for pixels, arguments in parts:
        data += write_frames(path, pixels, times=(count + np.arange(len(pixels))) / 16, **arguments).read_bytes()
        count += 0 if restart else len(pixels)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("names", "named", "notice"),
    [
        (["b.jxl", "b.txt"], "b.jxl", "format that is not read"),
        (["deep/more.zip"], "more.zip", "format that is not read"),
        (["b", "b.txt"], "b", "format that is not read"),
        (["a (1).txt"], "a (1).txt", "no clip or still"),
        (["captions/c.txt", "terms/c.txt"], "c.txt", "no clip or still"),
    ],
)
def test_a_file_that_nothing_reads_is_named(tmp_path, names, named, notice):
    folder = write_still(tmp_path / "clips/a.png", caption="x").parent
    for name in ("a.dng", "a.npz", "README.txt", "LICENSE", "Thumbs.db", "config.toml", *names):
        write(folder / name, "x")
    line = only_warning(look(tmp_path, max_skipped=0))
    assert line.startswith("1 file") and notice in line and line.endswith(f"{named})")


@pytest.mark.parametrize(
    "name", ["videos/a.control.mp4", "videos/a_depth.png", "videos/a-condlabel.png", "controls/a.mp4", "mask/a.png"]
)
@pytest.mark.parametrize("by_map", [False, True])
def test_a_companion_that_nothing_reads_is_no_clip(tmp_path, name, by_map):
    write_clip(tmp_path / "clips/videos/a.mp4", caption=None if by_map else "x")
    if by_map:
        write(tmp_path / "clips/captions.json", '{"videos/a.mp4": "x"}')
    (write_clip if name.endswith("mp4") else write_still)(tmp_path / "clips" / name, seed=1)
    found = look(tmp_path, default_caption="ohwx")
    assert [sample.captions for sample in found.samples] == [("x",)] and not found.skipped
    assert "of another file, so not used" in only_warning(found) and str(Path(name)) in only_warning(found)


def test_a_file_that_is_only_named_like_a_companion_trains(tmp_path):
    for seed, (name, caption) in enumerate({"yoga": "x", "yoga_pose": "y", "remote_control": None}.items()):
        write_still(tmp_path / f"clips/{name}.png", seed=seed, caption=caption)
    assert len(look(tmp_path, default_caption="z").samples) == 3


def test_an_input_that_found_no_place_is_still_no_clip(tmp_path):
    names = ["a", "control/a", "control/orphan", "b", "b.control", "b_control"]
    for seed, name in enumerate(names):
        write_clip(tmp_path / f"clips/{name}.mp4", seed=seed)
    found = look(tmp_path, inputs={"control": "aligned"}, default_caption="x")
    assert list(captions(found)) == ["a.mp4"] and sorted(reasons(found)) == ["b.mp4", "orphan.mp4"]
    assert "named as a control" in reasons(found)["orphan.mp4"] and "b_control.mp4" in found.warnings[0]


def test_a_mask_label_is_the_loss_mask(tmp_path):
    write_still(tmp_path / "clips/a.jpg")
    for name in ("a", "gone"):
        write_still(tmp_path / f"clips/{name}-masklabel.png", seed=1)
    found = look(tmp_path, default_caption="x")
    assert [Path(sample.mask.media.location.file).name for sample in found.samples] == ["a-masklabel.png"]
    assert "named as a mask" in reasons(found)["gone-masklabel.png"]


def test_what_a_shard_holds_besides_its_samples_is_named(tmp_path):
    clip, still = write_clip(tmp_path / "a.mp4").read_bytes(), write_still(tmp_path / "a.png").read_bytes()
    members = {"0.mp4": clip, "0.txt": b"x", "0.control.mp4": clip, "0.png": still, "0-masklabel.png": still}
    shard = write_tar(tmp_path / "0.tar", members | {"1.jxl": b"?", "1.txt": b"y"})
    for _ in ("cold", "warm"):
        found = look(tmp_path, [shard], default_caption="z")
        assert captions(found) == {"0.mp4": ("x",)} and found.samples[0].mask
        assert sorted(line.rpartition("/")[2] for line in found.warnings) == ["0.control.mp4)", "0.png)", "1.txt)"]


def test_the_samples_of_another_run_are_no_data(tmp_path):
    write_clip(tmp_path / "clips/a.mp4", caption="x")
    write_clip(tmp_path / "clips/old/samples/step-1/0.mp4", seed=1)
    for name in ("recipe.yaml", "status.json"):
        write(tmp_path / "clips/old" / name, "{}")
    found = look(tmp_path, default_caption="y")
    assert list(captions(found)) == ["a.mp4"] and "the folder of a run" in only_warning(found)
    assert list(captions(look(tmp_path, [tmp_path / "clips/old/samples"], default_caption="y"))) == ["0.mp4"]


@pytest.mark.parametrize("column", ["control_path", "image"])
@pytest.mark.parametrize("form", ["csv", "json", "parquet", "embedded", "dataset"])
def test_a_column_of_media_that_nothing_reads_is_named(tmp_path, form, column):
    import datasets

    files = {"video": write_clip(tmp_path / "a.mp4"), column: write_still(tmp_path / "b.png")}
    row = {name: path.read_bytes() if form == "embedded" else str(path) for name, path in files.items()}
    row |= {"text": "x", "path": "a.mp4", "url": "https://clips.invalid/a.mp4", "size": "12"}
    source, options = tmp_path / f"rows.{form}", {}
    if form == "csv":
        write(source, ",".join(row) + "\n" + ",".join(row.values()))
    elif form == "json":
        write(source, json.dumps([row]))
    elif form == "dataset":
        options["dataset"] = datasets.Dataset.from_list([row])
    else:
        parquet(source, [row])
    for _ in ("cold", "warm"):
        assert f"the column `{column}` holds media that nothing reads" in only_warning(
            look(tmp_path, [source], **options)
        )
    if column == "control_path":
        assert not look(tmp_path, [source], inputs={"control": "aligned"}, **options).warnings


def test_only_a_table_that_is_used_gives_notices(tmp_path):
    write_clip(tmp_path / "clips/a.mp4", caption="x")
    write_clip(tmp_path / "clips/b.mp4", seed=1)
    table = write(tmp_path / "clips/origins.csv", "video,text,origin\na.mp4,y,film.mkv")
    assert not look(tmp_path).warnings
    write(table, "video,text,origin\nb.mp4,y,film.mkv")
    assert "`origin`" in only_warning(look(tmp_path))


def test_rows_that_pick_scenes_by_unknown_columns_get_a_notice(tmp_path):
    write_clip(tmp_path / "clips/a.mp4", frames=32)
    write(tmp_path / "clips/metadata.csv", "video,text,from,to\na.mp4,red,0,1\na.mp4,blue,1,2")
    assert "(`from`, `to`) picks a part" in only_warning(look(tmp_path))
    assert not look(tmp_path, [{"path": tmp_path / "clips", "columns": {"start": "from", "end": "to"}}]).warnings


def test_a_manifest_whose_files_lie_deeper_finds_them_by_name(tmp_path):
    for seed, name in enumerate(["part_0/a.mp4", "part_1/b.mp4", "part_0/c.mp4", "part_1/c.mp4"]):
        write_clip(tmp_path / "clips" / name, seed=seed)
    manifest = write(tmp_path / "clips/list.json", json.dumps([{"file_path": f"{n}.mp4", "text": n} for n in "abc"]))
    for source in (manifest, manifest.parent):
        found = look(tmp_path, [source])
        assert captions(found) == {"a.mp4": ("a",), "b.mp4": ("b",)} and list(reasons(found)) == ["c.mp4"]
        assert "found by name" in found.warnings[0]
    write_clip(tmp_path / "clips/c.mp4")  # with one path right, the others are missing files
    assert list(captions(look(tmp_path, [manifest]))) == ["c.mp4"]


def test_a_json_table_with_an_unknown_media_column_names_the_remedy(tmp_path):
    write_clip(tmp_path / "clips/a.mp4")
    write(tmp_path / "clips/list.json", '[{"clip_file": "a.mp4", "text": "x"}]')
    with pytest.raises(UserError, match=r"list\.json.*clip_file.*media: NAME"):
        look(tmp_path)


@pytest.mark.parametrize(
    ("frames", "fps", "notice"),
    [
        (17, 24, "long enough for 17 frames at its own rate, but not once"),
        (13, 16, "too short for 17 frames at 16 fps"),
    ],
)
def test_a_clip_that_trains_shorter_than_was_asked_says_why(tmp_path, frames, fps, notice):
    write_clip(tmp_path / "clips/a.mp4", frames=frames, fps=fps, caption="x")
    write_still(tmp_path / "clips/b.png", caption="x")
    line = only_warning(look(tmp_path, resolution=32, frames=17))
    assert line.startswith("1 file") and notice in line


@pytest.mark.parametrize(
    ("later", "arguments", "change"),
    [((64, 32), {}, "64x32 to 32x64"), ((32, 64), {"prepare": tagging(sample_aspect_ratio=Fraction(2))}, "to 128x32")],
)
def test_frames_that_change_shape_are_never_stretched(tmp_path, later, arguments, change):
    clip = joined(tmp_path / "a.ts", [(pattern(16, 32, 64), {}), (pattern(16, *later), arguments)])
    found = fill(
        look(
            tmp_path,
            dataset=[{"video": clip, "text": "x", "start": 1}, {"video": write_clip(tmp_path / "b.mp4"), "text": "x"}],
        )
    )
    assert change in reasons(found.survey)["a.ts"]
    assert shown(clip, 9, 32, 64).shape == (9, 32, 64, 3), "what comes before the change is of use"


def test_a_stream_that_changes_only_its_size_is_read_on(tmp_path):
    clip = joined(tmp_path / "a.ts", [(counting(4), {}), (counting(9, 64)[4:], {})])
    assert numbers_in(shown(clip, 9)) == list(range(9))


def test_interlacing_that_starts_later_is_removed(tmp_path):
    combed = np.zeros((9, 64, 64, 3), np.uint8)
    for index, frame in enumerate(combed):
        frame[0::2, : 6 * index + 4] = frame[1::2, : 6 * index + 7] = 255

    def combing(name, options):
        clip = joined(tmp_path / name, [(np.zeros_like(combed[:4]), {}), (combed, {"options": options})])
        return np.abs(np.diff(shown(clip, 13, 64, 64)[5:-1], axis=1)).mean()

    assert combing("interlaced.ts", {"x264-params": "tff=1"}) < combing("progressive.ts", {}) / 5


def test_odd_timestamps_get_a_notice(tmp_path):
    gap = write_frames(tmp_path / "a.mkv", counting(60), times=[*np.arange(4) / 32, *(0.5 + np.arange(56) / 32)])
    assert "stands still at a gap" in only_warning(look(tmp_path, dataset=[{"video": gap, "text": "x"}]))
    assert not look(tmp_path, dataset=[{"video": gap, "text": "x", "start": 0.5}]).warnings
    twice = joined(tmp_path / "b.ts", [(counting(16), {})] * 2, restart=True)
    assert "timestamps go back" in only_warning(look(tmp_path, dataset=[{"video": twice, "text": "x"}]))


def test_further_tracks_and_pages_get_a_notice(tmp_path):
    with av.open(str(tmp_path / "two.mkv"), "w") as container:
        streams = [container.add_stream("ffv1", rate=16, width=32, height=32) for _ in range(2)]
        for stream in streams:
            container.mux([*stream.encode(av.VideoFrame.from_ndarray(counting(1)[0].copy())), *stream.encode()])
    Image.new("RGB", (32, 32)).save(tmp_path / "two.tif", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    for name, notice in {"two.mkv": "several video tracks", "two.tif": "several pages"}.items():
        assert notice in only_warning(look(tmp_path, dataset=[{"video": tmp_path / name, "text": "x"}]))


def test_a_crop_in_the_container_gets_a_notice(tmp_path):
    data = bytearray(write_clip(tmp_path / "a.mov", height=64, width=64).read_bytes())
    aperture, at = struct.pack(">I4s8i", 40, b"clap", 48, 1, 48, 1, 0, 1, 0, 1), data.index(b"avcC") - 4
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        size = data.rindex(box, 0, at) - 4
        struct.pack_into(">I", data, size, struct.unpack_from(">I", data, size)[0] + len(aperture))
    (tmp_path / "a.mov").write_bytes(data[:at] + aperture + data[at:])
    assert "hide the edges" in only_warning(look(tmp_path, dataset=[{"video": tmp_path / "a.mov", "text": "x"}]))
    assert av.logging.get_level() is None


def saved(form, pixels=QUARTERS, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def with_chunk(kind, data, *, at=33, damage=0):
    png, chunk = saved("PNG"), kind + data
    return png[:at] + struct.pack(">I", len(data)) + chunk + struct.pack(">I", zlib.crc32(chunk) ^ damage) + png[at:]


def with_workflow():
    info, exif = PngImagePlugin.PngInfo(), Image.Exif()
    info.add_text("workflow", "node " * 300_000, zip=True)
    exif[0x0112] = 6
    return saved("PNG", np.rot90(QUARTERS), pnginfo=info, exif=exif)


def with_text_for_a_number():
    tags = struct.pack("<HHHIHHHHI4sI", 2, 274, 3, 1, 6, 0, 282, 2, 3, b"72", 0)
    return saved("JPEG", np.rot90(QUARTERS), exif=b"Exif\0\0II*\0\x08\0\0\0" + tags, quality=95)


BAD_METADATA = {
    "huge text": with_workflow,
    "huge text at the end": lambda: with_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(1 << 21)), at=-12),
    "wrong checksum": lambda: with_chunk(b"pHYs", bytes(9), damage=1),
    "empty exif": lambda: with_chunk(b"eXIf", bytes(16)),
    "cut JFIF": lambda: b"\xff\xd8\xff\xe0\0\x06JFIF" + saved("JPEG", quality=95)[2:],
    "mistyped exif": with_text_for_a_number,
}


@pytest.mark.parametrize("fault", BAD_METADATA)
def test_bad_metadata_costs_no_picture(tmp_path, fault):
    (path := tmp_path / "a.png").write_bytes(BAD_METADATA[fault]())
    found = look(tmp_path, dataset=[{"image": path, "text": "x"}], buckets=[{"frames": 1, "height": 32, "width": 64}])
    assert np.abs(corners(pixels_of(found)[0][0]) - corners(QUARTERS)).max() < 10
    assert any("metadata" in line for line in found.warnings) == (fault != "mistyped exif")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_heic_photo_is_read_upright(tmp_path, workers):
    exif = Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(Image.fromarray(np.rot90(QUARTERS))).save(tmp_path / "a.HEIC", exif=exif.tobytes())
    assert probe(tmp_path / "a.HEIC")[:3] == (64, 32, 1)
    assert np.abs(corners(shown(tmp_path / "a.HEIC", 1, 32, 64, workers=workers)[0]) - corners(QUARTERS)).max() < 12


def test_an_hdr_heif_photo_is_tone_mapped(tmp_path):
    grey = pillow_heif.from_bytes("RGB;16", (32, 32), np.full((32, 32, 3), 0.38 * 65535, np.uint16).tobytes())
    grey.save(tmp_path / "a.hif", transfer_characteristics=16, color_primaries=9, matrix_coefficients=9, quality=90)
    assert probe(tmp_path / "a.hif").hdr == "PQ"
    assert np.abs(shown(tmp_path / "a.hif") - 255 * (26 / 203) ** (1 / 2.4)).max() <= 3


def test_footage_beside_a_table_has_short_paths_and_needs_no_word_for_a_listed_length(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "footage/a.mp4", 17, fps=24)
    write(tmp_path / "dataset/metadata.csv", "file_name,caption\n../footage/a.mp4,a fox\n")
    found = look(tmp_path, ["dataset"], resolution=32, frames=[1, 9, 17])
    assert [(Path(sample.path), sample.bucket.frames) for sample in found.samples] == [(Path("footage/a.mp4"), 9)]
    assert not found.warnings
