import json

import numpy as np
import pytest
import torch
from PIL import Image

from finetune.data.attachments import pool_mask
from finetune.data.blobs import BlobStore
from finetune.errors import TrainingError
from finetune.families.cogvideox import PairedFrames
from tests.data.kit import PoolingFamily, captions, counting, fill, look, numbers_in, pixels_of, reasons
from tests.data.test_formats import write_tar
from tests.support.media import write_clip, write_frames, write_still


def write_mask(path, height=32, width=32, columns=slice(0, 16), level=255):
    pixels = np.zeros((height, width), np.uint8)
    pixels[:, columns] = level
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def entries(home, sources=None, **data):
    filled = fill(look(home, sources, **data))
    assert not filled.survey.skipped
    return [filled.read(sample) for sample in filled.survey.samples]


@pytest.mark.parametrize("place", ["videos/a.mask.png", "videos/a_mask.png", "masks/a.png", "column", "tar"])
def test_a_still_mask_covers_every_frame_and_is_no_sample_itself(tmp_path, place):
    clip, source = write_clip(tmp_path / "clips/videos/a.mp4", caption="x"), tmp_path / "clips"
    mask = write_mask(source / (place if "/" in place else "drawn.png"), columns=slice(0, 12))
    if place == "column":
        (source / "metadata.csv").write_text("video,text,mask\nvideos/a.mp4,x,drawn.png\n")
    elif place == "tar":
        source = write_tar(tmp_path / "0.tar", {"0.mp4": clip.read_bytes(), "0.mask.png": mask.read_bytes()})
    (entry,) = entries(tmp_path, [source], default_caption="x")
    assert torch.equal(entry.mask, torch.tensor([1, 0.5, 0, 0]).expand(1, 3, 4, 4))


def test_a_captioned_file_named_like_a_mask_is_a_sample(tmp_path):
    write_still(tmp_path / "clips/face.png", caption="a face")
    write_still(tmp_path / "clips/face_mask.png", seed=1, caption="a face mask")
    found = look(tmp_path)
    assert len(captions(found)) == 2 and not any(sample.mask for sample in found.samples)


def test_a_mask_is_turned_resized_and_cropped_with_its_clip(tmp_path):
    stored = np.zeros((9, 64, 128, 3), np.uint8)
    stored[:, :16, 32:64] = 255
    for name, frames in (("a.mp4", stored), ("a.mask.mp4", stored[:, ::2, ::2].copy())):
        write_frames(tmp_path / "clips" / name, frames, prepare=lambda stream: stream.set_display_rotation(90))
    (entry,) = entries(tmp_path, default_caption="")
    assert entry.mask.sum() == pytest.approx(3 * 2, abs=0.4)
    assert (entry.mask - (entry.mean[:1] + 1) / 2).abs().max() < 0.08


@pytest.mark.parametrize(("mask_fps", "every"), [(32, 1), (25, 1), (16, 2)], ids=["same", "retimed", "half-rate"])
def test_a_video_mask_is_windowed_with_its_clip_and_pooled_causally(tmp_path, mask_fps, every):
    write_clip(tmp_path / "clips/a.mp4", frames=36, fps=32, caption="x")
    mask = np.zeros((36, 32, 32, 3), np.uint8)
    mask[[0, 2, 18 + 10, 18 + 12, 18 + 16]] = 255  # frames 0 and 1 of the first window; 5, 6 and 8 of the second
    write_frames(tmp_path / "clips/a.mask.mp4", mask[::every], fps=mask_fps)
    assert [entry.mask[0, :, 0, 0].tolist() for entry in entries(tmp_path, windows="all")] == [
        [1, 0.25, 0],
        [0, 0, 0.75],
    ]


def test_a_white_mask_is_exactly_ones_and_a_new_mask_redoes_only_itself(tmp_path):
    write_clip(tmp_path / "clips/a.mp4", caption="x")
    plain = fill(look(tmp_path))
    write_mask(tmp_path / "clips/a.mask.jpg", 50, 50, slice(None))
    family = PoolingFamily()
    masked = fill(look(tmp_path), family)
    assert (masked.read(masked.survey.samples[0]).mask == 1).all()
    assert (masked.encoded, family.loaded) == (1, []) and masked.survey.fingerprint != plain.survey.fingerprint


def test_unusable_masks_are_named_and_skipped(tmp_path):
    folder = tmp_path / "clips"
    for seed, name in enumerate(["good", "empty", "cropped", "shape", "length", "broken", "twice"]):
        write_clip(folder / f"{name}.mp4", width=64, seed=seed, caption="x")
    write_mask(folder / "empty.mask.png", 32, 64, level=2)
    write_mask(folder / "cropped.mask.png", 32, 64, slice(0, 8))
    write_frames(folder / "length.mask.mp4", np.full((30, 32, 64, 3), 255, np.uint8))
    (folder / "broken.mask.png").write_text("x")
    for name in ("shape.mask.png", "twice.mask.png", "twice_mask.png", "orphan.mask.png"):
        write_mask(folder / name)
    assert "empty" in reasons(look(tmp_path))["empty.mp4"]
    found = fill(look(tmp_path)).survey
    expected = {
        "cropped": "empty within",
        "shape": "32x32",
        "length": "30 frames",
        "broken": "decoded",
        "twice": "several",
    }
    assert all(part in reasons(found)[f"{name}.mp4"] for name, part in expected.items())
    assert "named as a mask" in reasons(found)["orphan.mask.png"]
    assert list(captions(found)) == ["good.mp4"] and look(tmp_path).skipped == found.skipped


EXTRAS = {"speed": "scalar", "pose": "per_frame"}
POSES = np.arange(40)[:, None, None] * np.array([[1.0, -1.0]])  # [40,1,2]


@pytest.mark.parametrize("form", ["jsonl", "csv", "npy-column", "sidecars", "tar", "objects"])
def test_extras_follow_the_very_frames_that_are_shown(tmp_path, form):
    times = np.cumsum([0, *np.random.default_rng(0).uniform(0.02, 0.06, 39)]).tolist()
    clip = write_frames(tmp_path / "clips/a.mkv", counting(40), times=times)
    folder, options = clip.parent, {"extras": EXTRAS, "windows": "all", "default_caption": ""}
    np.save(folder / "a.pose.npy", POSES)
    if form == "jsonl":
        (folder / "metadata.jsonl").write_text(json.dumps({"video": "a.mkv", "speed": 2.5, "pose": POSES.tolist()}))
    elif form in ("csv", "npy-column"):
        pose = POSES.tolist() if form == "csv" else "a.pose.npy"
        (folder / "metadata.csv").write_text(f"video;Speed;pose\na.mkv;2,5;{pose}\n")
    elif form == "objects":
        options["dataset"] = [{"video": clip, "speed": np.float32(2.5), "pose": torch.from_numpy(POSES)}]
    else:
        (folder / "a.json").write_text('{"speed": 2.5}')
    if form == "tar":
        options["sources"] = [
            write_tar(tmp_path / "0.tar", {path.name: path.read_bytes() for path in folder.iterdir()})
        ]
    windows = [numbers_in(window) for window in pixels_of(look(tmp_path, **options))]
    assert len(windows) == 3 and windows[1] != list(range(9, 18))
    for entry, numbers in zip(entries(tmp_path, **options), windows, strict=True):
        assert torch.equal(entry.extras["speed"], torch.tensor(2.5))
        assert torch.equal(entry.extras["pose"], torch.from_numpy(POSES[numbers]).float())


def test_bad_extras_cost_their_row_and_changed_ones_encode_nothing(tmp_path):
    good = {"video": write_clip(tmp_path / "a.mp4"), "text": "x", "speed": 1, "pose": [[0, 0]] * 9}
    bad = {
        "has 8 rows, but the file has 9": {"pose": [[0, 0]] * 8},
        "shape [3]; most have [2]": {"pose": [[0, 0, 0]] * 9},
        "not an array": {"pose": [[0, 0], [0]]},
        "finite numbers": {"pose": [[0, float("nan")]] * 9},
        "missing": {"pose": "gone.npy"},
        "not a finite number": {"speed": "fast"},
        "no `speed`": {"speed": None},
    }
    for reason, change in bad.items():
        found = look(tmp_path, dataset=[good, good | change, good], extras=EXTRAS)
        assert len(found.samples) == 2 and reason in found.skipped[0].reason
    first, second = (fill(look(tmp_path, dataset=[good | {"pose": [[n, n]] * 9}], extras=EXTRAS)) for n in (1, 2))
    assert second.encoded == 0 and first.survey.fingerprint != second.survey.fingerprint
    (sample,) = second.survey.samples
    with open(BlobStore(second.folder).path(sample.extras[1].value), "r+b") as file:
        file.write(b"rot")
    with pytest.raises(TrainingError, match="`pose` is missing or damaged"):
        second.read(sample)
    look(tmp_path, dataset=[good | {"pose": [[2, 2]] * 9}], extras=EXTRAS)
    assert (second.read(sample).extras["pose"] == 2).all()


def test_a_mask_covers_a_latent_whose_first_frame_is_repeated():
    geometry = PairedFrames(channels=4, time=4, space=8, patch=(2, 2, 2), frame_step=8, fps=16, largest=(16, 16))
    weights = np.repeat(np.float32([1, 0.5, 0]), [1, 4, 4])[:, None, None] * np.ones((16, 16), np.float32)
    assert pool_mask(weights, geometry)[0, :, 0, 0].tolist() == [1, 1, 0.5, 0]
