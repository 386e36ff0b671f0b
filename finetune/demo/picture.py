"""Make the README's animation from a finished demo."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from finetune.artifacts.run_folder import RunFolder
from finetune.demo import lesson, showing
from finetune.demo.shapes import FPS


def write_picture(demo: Path, path: Path) -> None:
    """The top rows of `before.mp4` and `after.mp4`, one above the other, as a GIF."""
    halves = []
    for title, lora in (("Before finetuning", None), ("After finetuning", RunFolder(demo).export)):
        videos = showing.generate(showing.stock_pipeline(lora), lesson.UNSEEN, showing.SEED)
        halves.append(showing.contact_sheet(title, videos, lesson.UNSEEN))
    frames = np.concatenate(halves, axis=1)
    # One palette for all frames, so that what stands still is stored once.
    palette = Image.fromarray(np.concatenate(list(frames))).quantize(96, Image.Quantize.FASTOCTREE)
    first, *rest = (Image.fromarray(frame).quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(path, save_all=True, append_images=rest, duration=1000 / FPS, loop=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m finetune.demo.picture", description=__doc__)
    parser.add_argument("demo", type=Path, help="the demo's folder")
    parser.add_argument("gif", type=Path, help="the file to write")
    args = parser.parse_args()
    write_picture(args.demo, args.gif)
