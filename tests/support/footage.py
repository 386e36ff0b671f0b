"""Edited videos whose shots are known."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.media import write_frames


def scene(seed, frames=24, height=48, width=64, speed=0.5):
    """uint8 [F,H,W,3]: a pan over coloured blotches, by `speed` pixels a frame."""
    cell = height / 6
    blotches = np.random.default_rng(seed).integers(40, 230, (6, int((width + frames * speed) / cell) + 1, 3), np.uint8)
    wall, lefts = Image.fromarray(blotches), np.arange(frames) * speed
    return np.stack([wall.resize((width, height), box=(left / cell, 0, (left + width) / cell, 6)) for left in lefts])


def boxed(frames, rows=0, columns=0):
    return np.pad(frames, ((0, 0), (rows, rows), (columns, columns), (0, 0)))


def blend(first, second):
    """From the frames of one to as many of the other, or to a level. No frame is either alone."""
    count = len(first if np.ndim(first) else second)
    share = np.linspace(0, 1, count + 2)[1:-1, None, None, None]
    return (first * (1 - share) + second * share).round().astype(np.uint8)


def write_edit(path, *parts, fps=16):
    return write_frames(path, np.concatenate(parts), fps=fps)


def read_rows(folder):
    with Path(folder, "metadata.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(folder, rows, encoding="utf-8", **dialect):
    with Path(folder, "metadata.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
