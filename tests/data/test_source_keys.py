"""Lists of lengths and resolutions, each source's own keys, and inputs that are fitted whole."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from finetune import Recipe, UserError
from finetune.config.data import DataSettings
from finetune.data import survey
from finetune.data.attachments import decode_attachments
from finetune.data.media.facts import Location
from finetune.data.media.reading import read_letterboxed
from tests.data.kit import GEOMETRY, captions, look, reasons, recipe_for
from tests.support.media import write_clip, write_still


def sizes(found):
    return sorted((Path(sample.path).stem, *sample.bucket.size) for sample in found.samples)


def test_a_file_trains_once_at_the_longest_listed_length_that_it_fills(tmp_path):
    write_still(tmp_path / "clips/still.png", caption="x")
    for frames in (5, 9, 16, 40):
        write_clip(tmp_path / f"clips/{frames}.mp4", frames=frames, caption="x")
    lengths = {name: frames for name, frames, _, _ in sizes(look(tmp_path, resolution=32, frames=[17, 1, 9]))}
    assert lengths == {"still": 1, "5": 1, "9": 9, "16": 9, "40": 17}
    found = look(tmp_path, resolution=32, frames=[9, 17])
    assert [frames for _, frames, _, _ in sizes(found)] == [9, 17, 5, 9, 1]
    with pytest.raises(UserError, match=r"`data.frames` lists 10, but frames must be 4k\+1"):
        look(tmp_path, resolution=32, frames=[9, 10])


def test_every_file_trains_at_each_resolution(tmp_path):
    write_clip(tmp_path / "clips/a.mp4", frames=18, height=64, width=64, caption="x")
    write_still(tmp_path / "own/b.png", height=64, width=64, caption="x")
    sources = [tmp_path / "clips", {"path": tmp_path / "own", "resolution": 48}]
    found = look(tmp_path, sources, resolution=None, resolutions=[32, 64, 33], frames=9)
    assert sizes(found) == [("a", 9, 32, 32), ("a", 9, 64, 64), ("b", 1, 48, 48)]
    assert found.seconds_used == pytest.approx(9 / 16) and not found.warnings
    alone = look(tmp_path, resolution=64, frames=9)
    assert alone.samples[0].pixel_key in [sample.pixel_key for sample in found.samples]


def test_two_numbers_in_resolution_are_one_size_with_a_notice(tmp_path):
    write_still(tmp_path / "clips/a.png", height=64, width=32, caption="x")
    recipe = recipe_for(tmp_path, [tmp_path / "clips"], resolution=[32, 64], frames=1).with_overrides({"seed": 0})
    listed, spelt = survey(recipe, GEOMETRY), look(tmp_path, resolution="32x64", frames=1)
    assert listed.fingerprint == spelt.fingerprint and not spelt.warnings
    assert len(listed.warnings) == 1 and "`resolutions: [32, 64]`" in listed.warnings[0]
    (tmp_path / "saved.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
    assert Recipe.load(tmp_path / "saved.yaml").data.resolution == "32x64"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"resolution": [512, 768, 1024]}, "list them in `resolutions`"),
        ({"resolution": ["480p", "720p"]}, "list them in `resolutions`"),
        ({"resolution": 512, "resolutions": [768]}, "keep one"),
        ({"resolutions": "512,768"}, r"as \[512,768\]"),
        ({"resolutions": [512], "buckets": [{"frames": 1, "height": 32, "width": 32}]}, "remove `buckets`"),
        ({"frames": []}, "at least 1 item"),
        ({"sources": [{"path": "a", "weight": -1}]}, "greater than or equal to 0"),
    ],
)
def test_keys_that_cannot_be_followed_are_refused(data, message):
    with pytest.raises(ValidationError, match=message):
        DataSettings.model_validate(data)


def test_options_reach_samples_and_the_fingerprint_but_no_cache_key(tmp_path):
    folder = write_still(tmp_path / "clips/a.png", caption="x").parent
    keys = [{}, {"weight": 1, "role": "train"}, {"weight": 0.5}, {"role": "preserve"}, {"caption_dropout": 0}]
    samples = [look(tmp_path, [{"path": folder, **own}]).samples[0] for own in keys]
    assert [tuple(sample.options) for sample in samples[2:]] == [
        ("train", 0.5, None),
        ("preserve", 1, None),
        ("train", 1, 0),
    ]
    assert len({sample.pixel_key for sample in samples}) == 1
    assert samples[0].fingerprint == samples[1].fingerprint and len({sample.fingerprint for sample in samples}) == 4


def test_a_source_has_its_own_default_caption(tmp_path):
    for seed, name in enumerate("abc"):
        write_still(tmp_path / name / f"{name}.png", seed=seed)
    (tmp_path / "b/metadata.csv").write_text("image\nb.png\n")
    own = [{"path": tmp_path / "a", "default_caption": "a man"}, {"path": tmp_path / "b", "default_caption": ""}]
    found = look(tmp_path, [*own, tmp_path / "c"])
    assert captions(found) == {"a.png": ("a man",), "b.png": ("",)} and "no caption" in reasons(found)["c.png"]
    found = look(tmp_path, [*own, tmp_path / "c"], default_caption="any")
    assert captions(found) == {"a.png": ("a man",), "b.png": ("",), "c.png": ("any",)}


def test_a_letterboxed_input_is_whole_on_white(tmp_path):
    write_clip(tmp_path / "clips/a.mp4", caption="x")
    picture = np.zeros((128, 64, 3), np.uint8)
    picture[:16] = 255, 0, 0  # which a crop would lose
    Image.fromarray(picture).save(path := tmp_path / "clips/a.reference.png")
    recipe = recipe_for(tmp_path, [tmp_path / "clips"], inputs={"reference": "free"})
    found, cropped = survey(recipe, GEOMETRY, letterboxed=["reference"]), survey(recipe, GEOMETRY)
    (sample,) = found.samples
    ((_, pixels),) = decode_attachments([(sample, sample.inputs[0])], None, 0)
    assert pixels.shape == (1, 32, 32, 3) and (pixels[0, :, :8] == 255).all() and (pixels[0, :, 24:] == 255).all()
    assert (pixels[0, 0, 8:24] == (255, 0, 0)).all() and not pixels[0, 8:, 8:24].any()
    assert np.array_equal(pixels, read_letterboxed(Location(str(path)), 32, 32))
    assert sample.keys[1] != cropped.samples[0].keys[1] and found.fingerprint != cropped.fingerprint
    assert not found.warnings and "cropped" in cropped.warnings[0]
