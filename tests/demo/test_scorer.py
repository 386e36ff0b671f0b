import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.demo import shapes
from finetune.demo.scorer import Reading, Score, read, score
from finetune.demo.shapes import Scene


def clip(*scene, seed=0):
    return Scene(*scene).draw(np.random.default_rng(seed))


@given(st.sampled_from(shapes.scenes(*shapes.KNOWN_SHAPES, shapes.NEW_SHAPE)), st.integers(0, 10**6))
def test_every_true_clip_is_read_rightly_through_grain(scene, seed):
    rng = np.random.default_rng(seed)
    video = scene.draw(rng)
    grainy = (video + rng.normal(0, 8, video.shape)).clip(0, 255).astype(np.uint8)
    assert read(grainy) == Reading(scene.colour, scene.direction, ring=scene.shape == "ring")


@pytest.mark.parametrize("fill", ["noise", "empty", "flat"])
def test_a_video_with_no_shape_reads_as_nothing(fill):
    video = np.random.default_rng(0).integers(0, 256, (9, 64, 64, 3), np.uint8)
    if fill != "noise":
        video[:] = shapes.BACKGROUND if fill == "empty" else shapes.COLOURS["red"]
    assert read(video) == Reading()


def test_a_hollow_middle_is_not_enough_for_a_ring():
    gaping = clip("red", "ring", "left")
    row = round(np.argwhere(gaping[0, ..., 0] > 128)[:, 0].mean())
    gaping[:, row - 4 : row + 4] = shapes.BACKGROUND
    assert not read(gaping).ring
    briefly = np.concatenate([clip("red", "ring", "left")[:4], clip("red", "ball", "left")[4:]])
    assert not read(briefly).ring


def test_a_still_shape_has_no_direction_and_a_changing_one_no_colour():
    assert read(clip("red", "ball", "up")[[0] * 9]).direction is None
    assert read(np.concatenate([clip("red", "ball", "up")[:5], clip("blue", "ball", "up")[5:]])).colour is None


def test_scores_are_shares_of_what_was_asked():
    videos = [
        clip("red", "ring", "up"),
        clip("red", "ball", "up"),
        clip("blue", "ball", "up"),
        clip("blue", "ball", "left"),
    ]
    assert score(videos, 4 * [Scene("red", "ring", "up")]) == Score(ring=0.25, colour=0.5, direction=0.75)
