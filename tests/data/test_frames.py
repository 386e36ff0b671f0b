"""Frames come out as a player shows them."""

import csv
import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from finetune.data.media import reading
from finetune.data.media.colour import tone_map
from finetune.data.media.facts import Cut, Location, Probe
from finetune.data.media.reading import frames_in, moments, shown_at
from tests.data.kit import counting, fill, look, numbers_in, pixels_of, reasons, shown
from tests.support.media import write_clip, write_frames

RED, GREEN, BLUE, WHITE = (220, 30, 30), (30, 220, 30), (30, 30, 220), (240, 240, 240)
QUARTERS = np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8).repeat(16, 0).repeat(32, 1)  # 32 high, 64 wide


def corners(frame):
    return np.asarray(frame, int)[np.ix_([3, -4], [3, -4])]


def probe(path):
    return reading.probe_media(Location(str(path)))


def flat_yuv(luma, blue, red, height, width, **tags):
    planes = np.array([luma, blue, red], np.uint8)[:, None, None].repeat(height, 1).repeat(width, 2)
    frame = av.VideoFrame.from_ndarray(planes, format="yuv444p")
    for name, value in tags.items():
        setattr(frame, name, value)
    return frame


def tagging(**tags):
    return lambda stream: [setattr(stream.codec_context, name, value) for name, value in tags.items()]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_rotation_and_mirroring_are_applied(tmp_path, degrees, mirrored):
    path = write_frames(tmp_path / "a.mp4", [QUARTERS] * 2, prepare=lambda s: s.set_display_rotation(degrees, mirrored))
    expected = np.rot90(QUARTERS, degrees // 90)[:, :: -1 if mirrored else 1]
    height, width = expected.shape[:2]
    assert probe(path)[:2] == (width, height)
    assert np.abs(corners(shown(path, 1, height, width)[0]) - corners(expected)).max() < 8


def test_non_square_pixels_widen_the_picture(tmp_path):
    squeezed = QUARTERS[:, ::2].copy()
    squeezed[:, :4] = 0  # a crop in place of the stretch would not double this stripe
    path = write_frames(tmp_path / "a.mp4", [squeezed] * 2, prepare=tagging(sample_aspect_ratio=Fraction(2)))
    frame = shown(path, 1, 32, 64)[0]
    assert probe(path)[:2] == (64, 32)
    assert frame[4, 5].max() < 30 and frame[4, 11, 0] > 190


@pytest.mark.parametrize("name", ["a.mp4", "a.MOV", "a.mkv", "a.webm", "a.avi", "a.ts", "a.flv", "a.wmv", "a.h264"])
def test_every_container_gives_each_frame_once(tmp_path, name):
    path = write_frames(tmp_path / name, counting(17), fps=25)
    assert probe(path).frames == 17
    assert numbers_in(shown(path, 17, fps=25)) == list(range(17))


def test_b_frames_in_an_avi_keep_their_times(tmp_path):
    options = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
    path = write_frames(tmp_path / "a.avi", counting(17), codec="libx264", options=options)
    assert numbers_in(shown(path, 17)) == list(range(17))


def test_frames_that_an_edit_list_hides_are_neither_counted_nor_shown(tmp_path):
    path = write_frames(tmp_path / "a.mp4", counting(13), fps=25, times=[(index - 4) / 25 for index in range(13)])
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 13
    assert probe(path).frames == 9
    assert numbers_in(shown(path, 9, fps=25)) == list(range(4, 13))


def test_a_recording_that_begins_between_keyframes_starts_at_the_next(tmp_path):
    path = write_frames(tmp_path / "a.ts", counting(33), options={"g": "8", "x264-params": "scenecut=0"})
    with av.open(str(path)) as container:
        cut = [packet.pos for packet in container.demux(video=0)][3]
    path.write_bytes(path.read_bytes()[: 3 * 188] + path.read_bytes()[cut:])  # the tables, then the fourth frame
    assert probe(path).frames == 25
    assert numbers_in(shown(path, 25)) == list(range(8, 33))


def test_time_runs_from_the_first_frame(tmp_path):
    path = write_frames(tmp_path / "a.mkv", counting(9), times=[10 + index / 16 for index in range(9)])
    assert probe(path).fps == pytest.approx(16, rel=0.01)
    assert numbers_in(shown(path, 9)) == list(range(9))


@pytest.mark.parametrize("rate", [24, 30, 60, "variable"])
def test_motion_keeps_its_speed_at_any_rate(tmp_path, rate):
    gaps = np.tile([0.01, 0.01, 0.01, 0.03], 20) if rate == "variable" else np.full(80, 1 / rate)
    gaps[40:] *= 2 if rate == "variable" else 1
    times = np.cumsum([0, *gaps])
    path = write_frames(tmp_path / "a.mkv", counting(len(times)), times=times.tolist())
    assert np.abs(times[numbers_in(shown(path, 17))] - np.arange(17) / 16).max() <= 0.61 * gaps.max() + 0.015


def test_a_slow_clip_repeats_frames_with_a_warning(tmp_path):
    write_frames(tmp_path / "clips/slow.mp4", counting(5), fps=8)
    found = look(tmp_path, default_caption="")
    assert numbers_in(pixels_of(found)[0]) == [0, 0, 1, 1, 2, 2, 3, 3, 4]
    assert any("frames repeat" in line and "slow.mp4" in line for line in found.warnings)


@given(st.lists(st.floats(0.004, 0.5), min_size=2, max_size=60), st.floats(1, 60))
def test_resampling_shows_what_is_on_screen(gaps, fps):
    times = np.cumsum([0, *gaps[:-1]]).tolist()
    source = Probe(8, 8, len(times), times[-1], times[-1] + gaps[-1])
    count = frames_in(source.duration, fps)
    picked = [n for _, n in shown_at(moments(Cut(0, fps, count, 8, 8), source), zip(times, range(99), strict=False))]
    assert len(picked) == count and picked == sorted(picked)
    for index, number in enumerate(picked):
        assert times[number] <= (index + 0.5) / fps
        assert number == len(times) - 1 or times[number + 1] > index / fps


@given(st.integers(2, 300), st.sampled_from([8, 16, 23.976, 24, 29.97, 60]), st.randoms())
def test_equal_rates_keep_every_frame_despite_jitter(count, fps, random):
    times = [0, *(round((index + random.uniform(-0.1, 0.1)) / fps, 3) for index in range(1, count))]
    source = Probe(8, 8, count, times[-1], times[-1] + 1 / fps)
    assert frames_in(source.duration, fps) == count
    picked = shown_at(moments(Cut(0, fps, count, 8, 8), source), zip(times, range(count), strict=True))
    assert [number for _, number in picked] == list(range(count))


def test_all_windows_come_from_one_pass_without_seeking(tmp_path, monkeypatch):
    write_frames(tmp_path / "clips/a.ts", counting(40), pix_fmt="yuv444p", options={"g": "7"})
    found, opened = look(tmp_path, default_caption="", windows="all"), []
    monkeypatch.setattr(av, "open", lambda *a, real=av.open, **k: opened.append(a) or real(*a, **k))
    assert [numbers_in(window) for window in pixels_of(found)] == [list(range(at, at + 9)) for at in (0, 9, 18, 27)]
    assert len(opened) == 1


@pytest.mark.parametrize(
    ("size", "tags", "yuv"),
    [
        ((48, 64), {}, (81, 90, 240)),  # BT.601's red
        ((720, 1280), {}, (63, 102, 240)),  # BT.709's
        ((48, 64), {"colorspace": 1}, (63, 102, 240)),
        ((720, 1280), {"colorspace": 6}, (81, 90, 240)),
        ((48, 64), {"colorspace": 1, "color_range": 2}, (54, 99, 255)),
    ],
    ids=["untagged-sd", "untagged-hd", "709-sd", "601-hd", "full-range"],
)
def test_colour_matrix_and_range(tmp_path, size, tags, yuv):
    path = write_frames(tmp_path / "a.mp4", [flat_yuv(*yuv, *size, **tags)], pix_fmt="yuv444p", prepare=tagging(**tags))
    assert np.abs(shown(path) - (255, 0, 0)).max() <= 3


@pytest.mark.parametrize(("transfer", "name", "signal"), [(16, "PQ", 0.38), (18, "HLG", 0.38), (18, "HLG", 0.75)])
def test_hdr_is_tone_mapped_and_noted(tmp_path, transfer, name, signal):
    # BT.2408 puts an 18% grey card at 38% of either signal, and white at 75% of HLG.
    tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9}
    frame = flat_yuv(round(16 + 219 * signal), 128, 128, 32, 32, **tags)
    path = write_frames(tmp_path / "clips/a.mp4", [frame], pix_fmt="yuv420p10le", prepare=tagging(**tags))
    assert probe(path).hdr == name
    assert np.abs(shown(path) - (255 * (26 / 203) ** (1 / 2.4) if signal < 0.5 else 205)).max() <= 3
    assert any("HDR" in line and "a.mp4" in line for line in look(tmp_path, default_caption="").warnings)


@pytest.mark.parametrize("transfer", ["PQ", "HLG"])
def test_tone_mapping_spans_black_to_white_and_narrows_the_gamut(transfer):
    ramp = tone_map(np.linspace(0, 65535, 500).astype(np.uint16)[None, :, None].repeat(3, 2), transfer)[0, :, 0]
    assert ramp[0] == 0 and ramp[-1] == 255 and (np.diff(ramp.astype(int)) >= 0).all()
    reddish = np.array([[[26000, 20000, 20000]]], np.uint16)
    assert np.ptp(tone_map(reddish, transfer)) > 1.3 * np.ptp(tone_map(reddish, transfer, bt2020=False))


def test_interlaced_video_loses_its_combing(tmp_path):
    frames = np.zeros((9, 64, 64, 3), np.uint8)
    for index, frame in enumerate(frames):
        frame[0::2, : 6 * index + 4] = frame[1::2, : 6 * index + 7] = 255

    def combing(name, options):
        pixels = shown(write_frames(tmp_path / name, frames, options=options), 9, 64, 64)[1:-1]
        return np.abs(np.diff(pixels, axis=1)).mean()

    assert combing("interlaced.mp4", {"x264-params": "tff=1"}) < combing("progressive.mp4", {}) / 5


def test_downscaling_does_not_alias_and_crops_the_centre(tmp_path):
    fine = np.zeros((330, 990, 3), np.uint8)
    fine[:, 300:690:2] = 255
    Image.fromarray(fine).save(tmp_path / "a.png")
    for path in (tmp_path / "a.png", write_frames(tmp_path / "b.mp4", [fine])):
        assert np.abs(shown(path) - 127).max() < 8


@pytest.mark.parametrize(("background", "level"), [("white", 255), ("black", 0)])
@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.webp", "a.webm", "a.mov"])
def test_transparency_is_composited_on_the_stated_background(tmp_path, name, background, level):
    picture, path = np.zeros((32, 32, 4), np.uint8), tmp_path / name
    picture[:, :16], picture[:, 16:] = (*RED, 255), (*GREEN, 0)
    if name == "a.webm":
        write_frames(path, [picture] * 2, pix_fmt="yuva420p")
    elif name == "a.mov":
        write_frames(path, [picture] * 2, codec="qtrle", pix_fmt="argb")
    else:
        Image.fromarray(picture).save(path)
    frame = shown(path, background=background)[0]
    assert np.abs(frame[8, 4] - RED).max() < 10 and np.abs(frame[8, 28] - level).max() < 4
    assert any(
        background in line for line in look(tmp_path, [path], default_caption="", background=background).warnings
    )


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_animated_images_follow_their_own_delays(tmp_path, name):
    first, *rest = map(Image.fromarray, counting(3))
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=[100, 300, 100], lossless=True)
    assert probe(tmp_path / name).frames == 3
    assert numbers_in(shown(tmp_path / name, 5, fps=10)) == [0, 1, 1, 1, 2]


@pytest.mark.parametrize(
    ("orientation", "store"),
    [(2, np.fliplr), (3, lambda a: np.rot90(a, 2)), (5, lambda a: a.swapaxes(0, 1)), (6, np.rot90)],
)
def test_exif_orientation_is_applied(tmp_path, orientation, store):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(store(QUARTERS)).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert probe(tmp_path / "a.jpg")[:2] == (64, 32)
    assert np.abs(corners(shown(tmp_path / "a.jpg", 1, 32, 64)[0]) - corners(QUARTERS)).max() < 10


def test_odd_kinds_of_still(tmp_path):
    Image.fromarray(np.full((32, 32), 0x4040, np.uint16)).save(tmp_path / "grey16.png")
    assert (shown(tmp_path / "grey16.png") == 0x40).all()
    red, green = Image.new("RGB", (32, 32), RED), Image.new("RGB", (32, 32), GREEN)
    red.convert("CMYK").save(tmp_path / "cmyk.jpg")
    red.save(tmp_path / "two.jpg", "MPO", save_all=True, append_images=[green])
    red.save(tmp_path / "misnamed.mp4", "PNG")
    for name in ("cmyk.jpg", "two.jpg", "misnamed.mp4"):
        assert probe(tmp_path / name).frames == 1
        assert np.abs(shown(tmp_path / name) - RED).max() < 4


def test_a_colour_profile_is_converted_to_srgb(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    Image.new("RGB", (32, 32), RED).save(tmp_path / "a.png", icc_profile=swapped)
    assert np.abs(shown(tmp_path / "a.png") - GREEN).max() < 4


def test_bad_files_are_each_skipped_with_their_reason(tmp_path, monkeypatch):
    folder = write_clip(tmp_path / "clips/good.mp4", caption="good").parent
    monkeypatch.chdir(folder)  # where FFmpeg would find what the playlist names
    with av.open(str(folder / "audio.mp4"), "w") as container:
        stream, sound = (
            container.add_stream("aac"),
            av.AudioFrame.from_ndarray(np.zeros((1, 2048), "f4"), "fltp", "mono"),
        )
        sound.sample_rate = 48000
        container.mux([*stream.encode(sound), *stream.encode()])
    write_frames(folder / "clock.mkv", counting(2), times=[0, 10**6])
    huge = io.BytesIO()
    Image.new("RGB", (1, 1)).save(huge, "BMP")
    contents = {
        "empty.mp4": (b"", "empty"),
        "noise.mp4": (np.random.default_rng(0).bytes(5000), "cannot be decoded"),
        "cut.mp4": ((folder / "good.mp4").read_bytes()[:900], "cannot be decoded"),
        "torn.png": (b"\x89PNG\r\n\x1a\n", "cannot be decoded"),
        "pointer.mp4": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        "phone.heic": (b"\0\0\0\x18ftypheic" + bytes(40), "cannot be decoded"),
        "new.png": (b"\xff\x0a" + bytes(40), "JPEG XL"),
        "playlist.mp4": (b"ffconcat version 1.0\nfile good.mp4\n", "cannot be decoded"),
        "huge.bmp": (huge.getvalue()[:18] + struct.pack("<ii", 12_000, 12_000) + huge.getvalue()[26:], "limit"),
    }
    for name, (data, _) in contents.items():
        (folder / name).write_bytes(data)
    found = look(tmp_path, default_caption="other")
    assert [sample.captions for sample in found.samples] == [("good",)]
    assert "only audio" in reasons(found)["audio.mp4"] and "timestamps" in reasons(found)["clock.mkv"]
    for name, (_, reason) in contents.items():
        assert reason in reasons(found)[name], name


@pytest.mark.slow
def test_real_files_agree_with_their_manifest_and_decode(tmp_path, real_media):
    found = look(tmp_path, [real_media], default_caption="", buckets=[{"frames": 5, "height": 32, "width": 32}])
    probes = {sample.path: sample.media.probe for sample in fill(found).survey.samples}
    with (real_media / "manifest.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["frames"] != "0"]
    assert len(probes) == len(rows) and list(reasons(found)) == ["audio_only.mp4"]
    for row in rows:
        facts = probes[str(real_media / row["file"])]
        assert facts[:3] == (int(row["display_width"]), int(row["display_height"]), int(row["frames"])), row["file"]
        assert facts.fps == (pytest.approx(float(row["fps"]), rel=1e-3) if row["fps"] else None), row["file"]
