import av
import numpy as np
import pytest
import torch

from finetune.artifacts.video import write_video
from finetune.demo.shapes import Scene
from tests.support.videos import read_sound

COLOURS = np.array([(230, 30, 30), (30, 200, 60), (40, 60, 220), (0, 0, 0), (255, 255, 255)], np.uint8)


def flat_frames(height, width):
    return np.broadcast_to(COLOURS[:, None, None], (len(COLOURS), height, width, 3))


def read(path, format="rgb24"):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format=format) for frame in container.decode(video=0)])


def test_the_stored_values_are_bt709_and_tagged_so(tmp_path):
    write_video(tmp_path / "a.mp4", flat_frames(32, 48), 16)
    luma = 16 + 219 * (COLOURS / 255) @ [0.2126, 0.7152, 0.0722]
    assert np.abs(read(tmp_path / "a.mp4", "yuv420p")[:, 8, 8] - luma).max() <= 1.5
    with av.open(str(tmp_path / "a.mp4")) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 13, 1)


@pytest.mark.parametrize(("count", "height", "width"), [(5, 32, 48), (5, 33, 47), (1, 16, 16), (1, 1, 1)])
def test_every_frame_comes_back_at_any_size(tmp_path, count, height, width):
    write_video(tmp_path / "new" / "a.mp4", torch.tensor(flat_frames(height, width)[:count]), 8)
    frames = read(tmp_path / "new" / "a.mp4")
    assert frames.shape == (count, height + height % 2, width + width % 2, 3)
    assert np.abs(frames.astype(int) - COLOURS[:count, None, None]).max() <= 4


@pytest.mark.parametrize("fps", [8, 12.5, 30000 / 1001])
def test_frames_are_timed_at_the_rate(tmp_path, fps):
    write_video(tmp_path / "a.mp4", flat_frames(16, 16), fps)
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx(np.arange(5) / fps)


def test_equal_frames_give_equal_files_whatever_was_written_before(tmp_path):
    clip = Scene("red", "ring", "left").draw(np.random.default_rng(0))
    rng, files = np.random.default_rng(0), set()
    for index in range(12):
        write_video(tmp_path / "other.mp4", rng.integers(0, 256, (5, 16 * (index % 5 + 2), 80, 3), np.uint8), 8)
        write_video(tmp_path / "a.mp4", clip, 8)
        files.add((tmp_path / "a.mp4").read_bytes())
    assert len(files) == 1


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "a.mp4"
    path.write_bytes(b"old")

    def fail(*args, **kwargs):
        raise OSError("disk full")

    monkeypatch.setattr(np, "pad", fail)
    with pytest.raises(OSError, match="disk full"):
        write_video(path, flat_frames(16, 16), 8)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize(
    "frames", [np.zeros((2, 8, 8, 3)), np.zeros((3, 2, 8, 8), np.uint8), np.zeros((0, 8, 8, 3), np.uint8)]
)
def test_other_arrays_are_refused(tmp_path, frames):
    with pytest.raises(ValueError, match=r"uint8 \[F,H,W,3\]"):
        write_video(tmp_path / "a.mp4", frames, 8)


@pytest.mark.parametrize(
    ("fps", "rate", "stored"), [(24, 48000, 48000), (30000 / 1001, 24000, 24000), (8, 5000, 48000)]
)
def test_a_click_is_heard_with_its_flash_and_on_its_side(tmp_path, fps, rate, stored):
    frames, audio = np.zeros((25, 16, 16, 3), np.uint8), torch.zeros(2, round(25 / fps * rate))
    frames[17], audio[1, round(17 / fps * rate)] = 255, 1.0
    write_video(tmp_path / "a.mp4", frames, fps, audio=audio, sample_rate=rate)
    with av.open(str(tmp_path / "a.mp4")) as container:
        flash = max(container.decode(video=0), key=lambda frame: frame.to_ndarray().mean()).time
        assert container.streams.audio[0].codec_context.profile == "LC"
    (left, right), heard_rate = read_sound(tmp_path / "a.mp4")
    assert heard_rate == stored
    assert right.argmax() / stored == pytest.approx(flash, abs=1 / rate)
    assert np.abs(left).max() < 0.05 * right.max()


@pytest.mark.parametrize("seconds", [0, 0.3, 3])
def test_the_sound_lasts_as_long_as_the_picture(tmp_path, seconds):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(16000 * seconds)) / 16000)
    write_video(tmp_path / "a.mp4", flat_frames(16, 16), 5, audio=tone[None], sample_rate=16000)
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert [float(one.duration * one.time_base) for one in container.streams] == pytest.approx([1, 1], abs=1e-3)
    (heard,), _ = read_sound(tmp_path / "a.mp4")
    assert np.abs(heard[:16000] - np.pad(tone, (0, 16000))[:16000]).mean() < 0.01


def test_sound_that_is_not_finite_does_not_cost_the_picture(tmp_path):
    audio = np.tile([np.nan, np.inf, -np.inf, 7.0], (1, 4000))
    write_video(tmp_path / "a.mp4", flat_frames(16, 16), 5, audio=audio, sample_rate=16000)
    assert len(read(tmp_path / "a.mp4")) == 5
    assert np.isfinite(read_sound(tmp_path / "a.mp4")[0]).all()


@pytest.mark.parametrize(
    ("audio", "rate"),
    [(np.zeros((800, 2)), 8000), (np.zeros(800), 8000), (np.zeros((1, 800), np.int16), 8000), (np.zeros((1, 8)), None)],
)
def test_other_sound_is_refused(tmp_path, audio, rate):
    with pytest.raises(ValueError, match="Audio"):
        write_video(tmp_path / "a.mp4", flat_frames(16, 16), 8, audio=audio, sample_rate=rate)
    assert not any(tmp_path.iterdir())
