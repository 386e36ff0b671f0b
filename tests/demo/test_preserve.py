"""`role: preserve` on the miniature, judged by pixels."""

import numpy as np
import pytest

from finetune import Recipe, fit
from finetune.artifacts.video import write_video
from finetune.demo import lesson, scorer, shapes, showing

pytestmark = [pytest.mark.slow, pytest.mark.full]

KNOWN = shapes.scenes(*shapes.KNOWN_SHAPES)


def write_scenes(folder, scenes):
    for index, scene in enumerate(scenes):
        write_video(folder / f"{index}.mp4", scene.draw(np.random.default_rng(index)), shapes.FPS)
        (folder / f"{index}.txt").write_text(scene.caption, encoding="utf-8")
    return str(folder)


def rings_after(folder, sources, steps):
    """The share of videos that show a ring: of prompts that ask for one, and of prompts that ask for another shape."""
    file = folder.parent / "starter.yaml"
    file.write_text(lesson.recipe_text(folder), encoding="utf-8")
    keys = {"output_dir": folder, "data.sources": sources, "data.holdout": 0, "validation.prompts": []}
    fit(Recipe.load(file, keys | {"train.steps": steps, "data.cache_dir": folder.parent / "cache"}))
    pipeline = showing.stock_pipeline(folder / "export")
    return [scorer.score(showing.generate(pipeline, asked, 5000), asked).ring for asked in (8 * lesson.UNSEEN, KNOWN)]


def test_it_keeps_a_new_shape_from_bleeding_into_the_known_ones(tmp_path):
    taught = lesson.taught_scenes()
    rings = write_scenes(tmp_path / "rings", [scene for scene in taught if scene.shape == shapes.NEW_SHAPE])
    others = write_scenes(tmp_path / "others", [scene for scene in taught if scene.shape != shapes.NEW_SHAPE])
    # Both runs see each ring equally often.
    _, bleeding = rings_after(tmp_path / "plain", [rings], 600)
    learned, left = rings_after(tmp_path / "preserved", [rings, {"path": others, "role": "preserve"}], 800)
    print(
        f"Rings among balls and squares: {bleeding:.0%}, and {left:.0%} with preserve. Rings asked for: {learned:.0%}."
    )
    assert bleeding > 0.5 and left <= bleeding / 2 and learned > 0.8
