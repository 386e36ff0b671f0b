"""What the demo teaches, and what it asks afterwards."""

import json
from importlib import resources
from pathlib import Path
from string import Template

import numpy as np

from finetune.artifacts.video import write_video
from finetune.core.files import write_text
from finetune.demo.shapes import COLOURS, DIRECTIONS, FPS, KNOWN_SHAPES, NEW_SHAPE, Scene, scenes

MINIATURE = Path(__file__).resolve().with_name("miniature")

# Each colour and each direction once. No clip shows these pairs, so the model cannot pass by recall.
UNSEEN = [Scene(colour, NEW_SHAPE, direction) for colour, direction in zip(COLOURS, DIRECTIONS, strict=True)]


def taught_scenes() -> list[Scene]:
    """One per clip. The known shapes are there to keep the hole tied to the word "ring"."""
    unseen = {(scene.colour, scene.direction) for scene in UNSEEN}
    candidates = 6 * scenes(NEW_SHAPE) + scenes(*KNOWN_SHAPES)
    return [scene for scene in candidates if (scene.colour, scene.direction) not in unseen]


def write_clips(folder: Path) -> None:
    """Write the clips and their captions. A file that is there already stays as it is."""
    for index, scene in enumerate(taught_scenes()):
        clip = folder / f"{index:02d}-{scene.colour}-{scene.shape}-{scene.direction}.mp4"
        if not clip.exists():
            write_video(clip, scene.draw(np.random.default_rng(index)), FPS)
        if not clip.with_suffix(".txt").exists():
            write_text(clip.with_suffix(".txt"), scene.caption + "\n")


def recipe_text(clips: Path) -> str:
    template = Template(resources.files(__package__).joinpath("starter.yaml").read_text(encoding="utf-8"))
    # JSON's quoting is valid YAML, whatever a path holds.
    paths = {"model": MINIATURE, "clips": clips}
    return template.substitute({name: json.dumps(str(path), ensure_ascii=False) for name, path in paths.items()})
