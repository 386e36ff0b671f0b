"""`data.inputs`: further media that is paired, cut and cached with its clip."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pydantic import ValidationError

from finetune.config.data import DataSettings
from finetune.config.model import ModelSettings
from finetune.data import BatchSampler, build_cache
from finetune.families import load_family
from finetune.families.cogvideox import PairedFrames
from tests.data.kit import GEOMETRY, PoolingFamily, captions, counting, cut_short, fill, look, numbers_in, reasons
from tests.data.test_formats import write_tar
from tests.support.media import pattern, write_clip, write_frames, write_still
from tests.support.tiny import VARIANTS

CONTROL, REFERENCE = {"control": "aligned"}, {"reference": "free"}
BOTH = CONTROL | REFERENCE


def seen(family):
    """The numbers on the frames of each video that the encoder was given."""
    return [numbers_in(((pixels.permute(1, 2, 3, 0) + 1) * 127.5).numpy()) for pixels in family.pixels]


def counted_clip(path, frames, fps=16, first=0, side=32):
    return write_frames(path, counting(first + frames, side)[first:], fps=fps)


def warning(found, part):
    (line,) = [line for line in found.warnings if part in line]
    return line


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """The files of two samples, and the fingerprint of a run on them."""
    folder = tmp_path_factory.mktemp("originals")
    rows = [
        {
            "video": write_clip(folder / f"{name}.mp4", seed=seed),
            "control": write_clip(folder / f"{name}1.mp4", seed=seed + 1),
            "reference": write_still(folder / f"{name}2.png", seed=seed + 2),
            "caption": name,
        }
        for name, seed in (("a", 0), ("b", 10))
    ]
    found = look(folder, dataset=rows, inputs=BOTH)
    for sample, row in zip(found.samples, rows, strict=True):
        assert {one.name: Path(one.media.location.file) for one in sample.inputs} == {name: row[name] for name in BOTH}
    return rows, found.fingerprint


def lay_out(rows, folder, clip, attached):
    """Copy the files to the paths that two patterns give, and return their rows."""
    copies = []
    for row in rows:
        paths = {"video": clip.format(stem=row["caption"])}
        paths |= {name: attached.format(stem=row["caption"], name=name, Name=name.title()) for name in BOTH}
        for column, path in paths.items():
            paths[column] = path + row[column].suffix
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(row[column], folder / paths[column])
        copies.append(paths | {"caption": row["caption"]})
    return copies


def assert_same_run(found, fingerprint):
    assert (found.skipped, found.warnings, found.fingerprint) == ([], [], fingerprint)


@pytest.mark.parametrize("captioned_by", ["files", "map", "table"])
@pytest.mark.parametrize(
    ("clip", "attached"),
    [
        ("{stem}", "{stem}.{name}"),
        ("{stem}", "{stem}_{name}"),
        ("{stem}", "{stem}-{Name}"),
        ("{stem}", "{name}/{stem}"),
        ("videos/day/{stem}", "{Name}s/day/{stem}"),
    ],
)
def test_inputs_are_paired_by_name_and_are_no_samples_themselves(tmp_path, originals, clip, attached, captioned_by):
    folder = tmp_path / "clips"
    rows = lay_out(originals[0], folder, clip, attached)
    if captioned_by == "files":
        for row in rows:
            (folder / row["video"]).with_suffix(".txt").write_text(row["caption"])
    elif captioned_by == "map":
        (folder / "captions.json").write_text('{"a.mp4": "a", "b.mp4": "b"}')
    else:
        (folder / "metadata.csv").write_text("video,text\n" + "".join(f"{r['video']},{r['caption']}\n" for r in rows))
    assert_same_run(look(tmp_path, inputs=BOTH), originals[1])


@pytest.mark.parametrize("kind", ["csv", "jsonl", "renamed", "parquet", "saved", "objects", "tar", "tar.gz"])
def test_inputs_come_from_columns_and_shards(tmp_path, originals, kind):
    import datasets

    source, options = tmp_path / "clips", {"inputs": REFERENCE | CONTROL}
    rows = lay_out(originals[0], source, "{stem}", "elsewhere/{name} of {stem}")
    embedded = [row | {name: (source / row[name]).read_bytes() for name in ("video", *BOTH)} for row in rows]
    if kind in ("csv", "renamed"):
        header = "video,Control Path,REFERENCE,text" if kind == "csv" else "video,depth,image,text"
        (source / "metadata.csv").write_text("\n".join([header, *(",".join(row.values()) for row in rows)]))
        if kind == "renamed":
            source = {"path": source, "columns": {"inputs": {"control": "depth", "reference": "image"}}}
    elif kind == "jsonl":
        (source / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    elif kind == "parquet":
        datasets.Dataset.from_list(embedded).to_parquet(source := tmp_path / "0.parquet")
    elif kind == "saved":
        datasets.Dataset.from_list(embedded).save_to_disk(source := tmp_path / "saved")
    elif kind == "objects":
        options["dataset"] = datasets.Dataset.from_list(embedded)
    else:
        mode = "w:gz" if kind == "tar.gz" else "w"
        endings = {"video": "mp4", "control": "control.mp4", "reference": "reference.png"}
        members = {f"{row['caption']}.{end}": row[column] for row in embedded for column, end in endings.items()}
        source = write_tar(tmp_path / f"0.{kind}", members | {"a.txt": b"a", "b.txt": b"b"}, mode)
    if kind in ("parquet", "saved", "tar"):
        look(tmp_path, [source])  # a listing that is remembered without inputs must not serve a run with them
    for _ in ("cold", "warm"):
        assert_same_run(look(tmp_path, [source], **options), originals[1])


@pytest.mark.parametrize("attached", ["{stem}.{name}", "{name}/{stem}"])
@pytest.mark.parametrize("in_table", [False, True])
def test_an_input_that_a_tool_has_captioned_is_still_no_clip(tmp_path, originals, attached, in_table):
    folder = tmp_path / "clips"
    rows = lay_out(originals[0], folder, "{stem}", attached)
    described = {row[column]: row["caption"] for row in rows for column in ("video", *BOTH)}
    if in_table:
        (folder / "metadata.csv").write_text("video,text\n" + "\n".join(map(",".join, described.items())))
    else:
        for path, caption in described.items():
            (folder / path).with_suffix(".txt").write_text(caption)
    assert_same_run(look(tmp_path, inputs=BOTH), originals[1])


def test_clips_may_be_each_others_references(tmp_path):
    for seed, name in enumerate("abc"):
        write_clip(tmp_path / f"clips/{name}.mp4", seed=seed)
    (tmp_path / "clips/metadata.csv").write_text("video,reference,text\na.mp4,b.mp4,\nb.mp4,c.mp4,\nc.mp4,,c\n")
    found = look(tmp_path, inputs=REFERENCE, default_caption="")
    assert list(captions(found)) == ["a.mp4", "b.mp4"] and "no `reference`" in reasons(found)["c.mp4"]


@pytest.mark.parametrize(
    ("frames", "fps", "side", "per_clip_frame"),
    [(48, 32, 32, 1), (48, 25, 64, 1), (24, 16, 64, 0.5), (96, 64, 32, 2), (60, 32, 32, 1)],
    ids=["same", "retimed", "half-rate", "double-rate", "longer"],
)
def test_an_aligned_input_shows_the_moments_that_its_clip_shows(tmp_path, frames, fps, side, per_clip_frame):
    clip = counted_clip(tmp_path / "a.mp4", 48, fps=32)
    control = counted_clip(tmp_path / "b.mp4", frames, fps, first=100, side=side)
    rows = [{"video": clip, "control": control, "text": "x", "start": 0.25}]
    family, found = PoolingFamily(), look(tmp_path, dataset=rows, inputs=CONTROL, windows="all")
    fill(found, family)
    windows = [list(range(8, 26, 2)), list(range(26, 44, 2))]
    assert seen(family) == windows + [[100 + number * per_clip_frame for number in window] for window in windows]
    assert family.loaded == ["media", "text"]
    assert any("frame for frame" in line for line in found.warnings) == (fps == 25)
    assert any("longer or shorter" in line for line in found.warnings) == (frames == 60)


def test_an_input_whose_length_was_rounded_down_at_a_lower_rate_is_long_enough(tmp_path):
    write_clip(tmp_path / "clips/a.mp4", caption="x")
    counted_clip(tmp_path / "clips/a.control.mp4", 4, fps=8)
    fill(look(tmp_path, inputs=CONTROL), family := PoolingFamily())
    assert seen(family)[1] == [0, 0, 1, 1, 2, 2, 3, 3, 3]


def test_an_aligned_input_is_scaled_and_cropped_as_its_clip_and_a_still_holds(tmp_path):
    picture = np.zeros((64, 128, 3), np.uint8)
    picture[:16, 32:64] = 255
    write_frames(tmp_path / "clips/a.mp4", np.stack([picture] * 9))
    Image.fromarray(picture).resize((252, 128)).save(tmp_path / "clips/a.control.png")
    cache = fill(look(tmp_path, inputs=CONTROL, default_caption=""))
    read = cache.read(cache.survey.samples[0])
    mean, std = read.inputs["control"]
    assert mean.shape == std.shape == read.mean.shape and read.mask is None
    assert mean[0, :, 0, 0].min() > 0.8 and (mean - read.mean).abs().max() < 0.08


def test_unusable_inputs_skip_their_samples_with_the_reason(tmp_path):
    folder = tmp_path / "clips"
    expected = {
        "missing.mp4": "it has no `control`",
        "short.mp4": "its control is too short: it ends at 0.50 s",
        "shape.mp4": "its control is 64x32, but it is shown at 32x32",
        "broken.mp4": "its control cannot be used",
        "garbled.mp4": "its control cannot be used",
        "twice.mp4": "several control files",
        "still.png": "it is a still, but its control is a clip",
    }
    for seed, name in enumerate(["good.mp4", *expected]):
        (write_still if name == "still.png" else write_clip)(folder / name, seed=seed, caption="x")
    write_frames(folder / "good.control.mp4", np.zeros((9, 32, 32, 3), np.uint8))  # only a mask may not be black
    write_clip(folder / "short.control.mp4", frames=8)
    write_clip(folder / "shape.control.mp4", width=64)
    (folder / "broken.control.mp4").write_text("x")
    cut_short(write_frames(folder / "garbled.control.mp4", counting(9), options={"g": "1"}), 6)
    for name in ("twice.control.mp4", "twice_control.mp4", "still.control.mp4", "orphan.control.mp4"):
        write_clip(folder / name)
    assert "garbled.mp4" in captions(look(tmp_path, inputs=CONTROL))
    found = fill(look(tmp_path, inputs=CONTROL)).survey
    for name, reason in (expected | {"orphan.control.mp4": "named as a control"}).items():
        assert reason in reasons(found)[name]
    assert list(captions(found)) == ["good.mp4"] and look(tmp_path, inputs=CONTROL).skipped == found.skipped


def test_a_free_input_plays_from_its_own_start_and_has_one_length_in_a_bucket(tmp_path):
    clip, wide = write_clip(tmp_path / "a.mp4", frames=27), write_clip(tmp_path / "wide.mp4", width=64)
    long, short = counted_clip(tmp_path / "long.mp4", 40, fps=32, side=64), counted_clip(tmp_path / "short.mp4", 5)
    still = write_still(tmp_path / "still.png", height=64, width=64)
    pairs = [(clip, long), (clip, short), (wide, still)]
    rows = [{"video": video, "reference": reference, "text": "x", "start": 0} for video, reference in pairs]
    buckets = [{"frames": 9, "height": 32, "width": width} for width in (32, 64)]
    family, found = PoolingFamily(), look(tmp_path, dataset=rows, inputs=REFERENCE, windows="all", buckets=buckets)
    cache = fill(found, family)
    shapes = [tuple(cache.read(sample).inputs["reference"][0].shape) for sample in found.samples]
    assert shapes == [(3, 3, 4, 4)] * 6 + [(3, 1, 4, 8)]
    # Four windows of clips, then each reference once, however many windows share it.
    assert len(family.pixels) == 7 and seen(family)[4:6] == [list(range(0, 18, 2)), [0, 1, 2, 3, 4, 4, 4, 4, 4]]
    assert "a.mp4" in warning(found, "`reference` loses its end") and "a.mp4" in warning(found, "last frame is held")
    assert warning(found, "cropped about the centre").startswith("1 file: `reference`")


def test_an_input_that_many_clips_share_reaches_each_of_them(tmp_path):
    control = counted_clip(tmp_path / "control.mp4", 18, fps=32)
    rows = [{"video": write_clip(tmp_path / f"{n}.mp4", seed=n), "control": control, "text": "x"} for n in range(3)]
    fill(look(tmp_path, dataset=rows, inputs=CONTROL), family := PoolingFamily())
    assert seen(family)[3:] == [list(range(0, 18, 2))] * 3


def encode_with_real_vae(home, model, device):
    """A clip whose inputs are the clip itself, and its first frame."""
    family = load_family(ModelSettings(path=model))
    geometry = family.geometry
    frames = geometry.longest_length(max(9, geometry.min_frames))
    height, width = geometry.fixed_size or [2 * step for step in geometry.multiple]
    pixels = pattern(frames, height, width)
    clip = write_frames(home / "a.mkv", pixels, codec="ffv1", pix_fmt="bgr0")
    Image.fromarray(pixels[0]).save(home / "first.png")
    rows = [{"video": clip, "control": clip, "reference": home / "first.png", "text": "x"}]
    buckets = [{"frames": frames, "height": height, "width": width}]
    found = look(home, geometry=geometry, dataset=rows, inputs=BOTH, buckets=buckets)
    read = build_cache(found, family, found.cache_dir, device=torch.device(device)).read(found.samples[0])
    torch.testing.assert_close(read.inputs["control"], (read.mean, read.std))
    alone = family.media_encoder(torch.device(device))(torch.from_numpy(pixels[:1]).permute(3, 0, 1, 2) / 127.5 - 1)
    torch.testing.assert_close(read.inputs["reference"], (alone["mean"], alone["std"]), rtol=1e-3, atol=1e-3)
    assert read.inputs["reference"][0].shape[1:] == geometry.latent_size((1, height, width))


@pytest.mark.full
@pytest.mark.parametrize("variant", [name for name in VARIANTS if "vace" not in name])  # VACE has its own way
def test_every_family_encodes_inputs_as_it_encodes_clips(tmp_path, tiny_model, variant):
    encode_with_real_vae(tmp_path, tiny_model(variant), "cpu")


@pytest.mark.gpu
def test_inputs_are_encoded_on_a_gpu(tmp_path, tiny_model):
    encode_with_real_vae(tmp_path, tiny_model("wan21-i2v"), "cuda")


@pytest.mark.parametrize("paired", [False, True])
def test_an_image_to_video_encoder_is_never_given_a_still(tmp_path, paired):
    class ImageToVideo(PoolingFamily):
        def encode_pixels(self, pixels):
            assert pixels.shape[1] >= 9
            encoded = super().encode_pixels(pixels)
            repeated = {name: torch.cat([value[:, :paired], value], 1) for name, value in encoded.items()}
            return repeated | {"image_latents": encoded["mean"][:, :1]}

    geometry = replace(GEOMETRY, min_frames=9, frame_step=8)
    if paired:
        geometry = PairedFrames(**vars(geometry) | {"patch": (2, 2, 2), "largest": (32, 32)})
    write_clip(tmp_path / "clips/a.mp4", caption="x")
    for name in BOTH:
        write_still(tmp_path / f"clips/a.{name}.png", seed=1)
    ImageToVideo.geometry = geometry
    cache = fill(look(tmp_path, geometry=geometry, inputs=BOTH), ImageToVideo(task="i2v"))
    read = cache.read(cache.survey.samples[0])
    (control, _), (reference, std) = read.inputs["control"], read.inputs["reference"]
    assert control.shape == read.mean.shape and list(read.conditions) == ["image_latents"]
    assert reference.shape == std.shape and torch.equal(reference, control[:, : 1 + paired])


def test_a_changed_input_encodes_only_itself_and_changes_the_run(tmp_path, originals):
    lay_out(originals[0], tmp_path / "clips", "{stem}", "{stem}.{name}")
    caches = [fill(look(tmp_path, inputs=BOTH, default_caption=""))]
    for write, name in ((write_clip, "a.control.mp4"), (write_still, "b.reference.png")):
        write(tmp_path / "clips" / name, seed=99)
        caches.append(fill(look(tmp_path, inputs=BOTH, default_caption=""), family := PoolingFamily()))
        assert (caches[-1].encoded, len(family.pixels), family.loaded) == (1, 1, ["media"])
    assert len({cache.survey.fingerprint for cache in caches}) == 3
    assert fill(caches[-1].survey, family := PoolingFamily()).encoded == 0 and family.loaded == []
    (tmp_path / "vae").write_text("other weights")
    assert fill(caches[-1].survey, PoolingFamily(vae=[tmp_path / "vae"])).encoded == 6


def test_samples_that_differ_only_in_an_input_are_different_samples(tmp_path):
    clip = write_clip(tmp_path / "a.mp4")
    rows = [{"video": clip, "control": write_clip(tmp_path / f"{n}.mp4", seed=n), "text": "x"} for n in (1, 2, 3)]
    caches = [fill(look(tmp_path, dataset=listed, inputs=CONTROL)) for listed in (rows, rows[::-1])]
    orders = []
    for cache in caches:
        batches = BatchSampler(cache.survey.samples, seed=0).batches(0, 3)
        orders.append(torch.stack([cache.read(batch.samples[0]).inputs["control"][0] for batch in batches]))
    assert torch.equal(*orders) and len(orders[0].unique(dim=0)) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *(({"inputs": {name: "free"}}, "part of a file's name") for name in ("", "a.b", "../a", "a b", "é", "a" * 41)),
        ({"inputs": {"Mask": "aligned"}}, "the loss mask"),
        ({"inputs": {"video": "aligned"}}, "`video` would be mistaken"),
        ({"inputs": {"file-name": "aligned"}}, "the media column"),
        ({"inputs": {"clip": "aligned"}}, "a folder of clips"),
        ({"inputs": {"prompt": "free"}}, "the caption column"),
        ({"inputs": {"pose": "aligned"}, "extras": {"Pose": "per_frame"}}, "`Pose` in `data.extras`"),
        ({"inputs": {"pose": "aligned", "pose_path": "free"}}, "the input `pose`"),
        ({"inputs": CONTROL, "sources": [{"path": "a", "columns": {"media": "Control"}}]}, "both `media` and"),
        ({"sources": [{"path": "a", "columns": {"inputs": {"control": "depth"}}}]}, "`data.inputs` lacks"),
    ],
)
def test_a_name_that_could_mean_something_else_is_refused(data, message):
    with pytest.raises(ValidationError, match=message):
        DataSettings.model_validate(data)
    DataSettings.model_validate({"inputs": dict.fromkeys(["edit_mask", "rejected", "last-frame"], "aligned")})
