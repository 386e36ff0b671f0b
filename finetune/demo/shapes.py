"""The demo's world: one coloured shape that crosses a dark square."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

FRAMES, SIDE, FPS = 9, 64, 8
BACKGROUND = (24, 26, 36)
COLOURS = {"red": (235, 64, 60), "green": (60, 205, 90), "blue": (64, 120, 240), "yellow": (240, 210, 56)}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
KNOWN_SHAPES = ("ball", "square")
NEW_SHAPE = "ring"

SPEED = 3.0  # pixels per frame


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    direction: str

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} moving {self.direction}"

    def draw(self, rng: np.random.Generator) -> NDArray[np.uint8]:
        """A clip of this scene, [F,H,W,3]. `rng` picks the shape's size and its path."""
        heading = np.array(DIRECTIONS[self.direction])
        middle = SIDE / 2 + rng.uniform(-1, 1, 2) * np.where(heading, 4, 12)
        path = middle + np.outer(np.arange(FRAMES) - FRAMES // 2, heading * SPEED)
        canvas = np.full((FRAMES, SIDE, SIDE, 3), BACKGROUND, np.float32)
        paint(canvas, self.shape, COLOURS[self.colour], path, radius=rng.uniform(13, 15))
        return canvas.round().astype(np.uint8)


def scenes(*shapes: str) -> list[Scene]:
    """These shapes in every colour and direction."""
    return [Scene(colour, shape, direction) for shape in shapes for colour in COLOURS for direction in DIRECTIONS]


def paint(canvas: NDArray[np.float32], shape: str, colour: ArrayLike, path: NDArray, radius: float) -> None:
    """Paint a shape with soft edges onto `canvas` [F,H,W,3]. `path` [F,2] holds its centre's x and y."""
    x = np.arange(canvas.shape[2]) + 0.5 - path[:, 0, None, None]
    y = np.arange(canvas.shape[1])[:, None] + 0.5 - path[:, 1, None, None]
    depth = 0.88 * radius - np.maximum(abs(x), abs(y)) if shape == "square" else radius - np.hypot(x, y)
    if shape == "ring":
        depth = np.minimum(depth, 0.48 * radius - depth)
    cover = np.clip(depth / 1.5 + 0.5, 0, 1).astype(np.float32)[..., None]
    canvas += cover * (np.asarray(colour, np.float32) - canvas)
