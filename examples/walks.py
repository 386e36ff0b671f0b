"""A world for the demo's miniature model: a shape that walks on a grid, a step for each latent frame."""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from finetune import load_export
from finetune.artifacts.video import write_video
from finetune.demo.scorer import MIN_CONTRAST
from finetune.demo.shapes import BACKGROUND, COLOURS, DIRECTIONS, FPS, KNOWN_SHAPES, SIDE, SPEED, paint

FRAMES_PER_STEP = 4
CLIPS, CLIP_STEPS = 256, 2


@dataclass(frozen=True)
class Walk:
    caption: str  # it names no direction, so the model can have that from the actions alone
    actions: np.ndarray  # [F,2]: the move that leads to each frame
    path: np.ndarray  # [F,2]: the shape's centre, x and y
    frames: np.ndarray  # uint8 [F,H,W,3]

    @classmethod
    def draw(cls, seed: int, steps: int) -> "Walk":
        rng = np.random.default_rng(seed)
        colour, shape = rng.choice(list(COLOURS)), rng.choice(KNOWN_SHAPES)
        first = cell = rng.integers(-1, 2, 2)
        moves = []
        for _ in range(steps):
            moves.append(rng.choice([move for move in DIRECTIONS.values() if abs(cell + move).max() <= 1]))
            cell = cell + moves[-1]
        actions = np.concatenate([np.zeros((1, 2)), np.repeat(moves, FRAMES_PER_STEP, axis=0)]).astype(np.float32)
        path = SIDE / 2 + rng.uniform(-3, 3, 2) + SPEED * (FRAMES_PER_STEP * first + actions.cumsum(0))
        canvas = np.full((len(path), SIDE, SIDE, 3), BACKGROUND, np.float32)
        paint(canvas, shape, COLOURS[colour], path, radius=14)
        return cls(f"a {colour} {shape}", actions, path, canvas.round().astype(np.uint8))

    def is_followed_by(self, video: np.ndarray) -> bool:
        """Whether every step goes at least half its length, and within 30 degrees of its action."""
        travel = np.diff(centres(video)[::FRAMES_PER_STEP], axis=0)
        along = (travel * self.actions[1::FRAMES_PER_STEP]).sum(1)
        least = np.maximum(SPEED * FRAMES_PER_STEP / 2, np.cos(np.pi / 6) * np.linalg.norm(travel, axis=1))
        return bool((along >= least).all())

    def drift(self, video: np.ndarray) -> float:
        """How many pixels from its true place the shape ends."""
        return float(np.linalg.norm(centres(video)[-1] - self.path[-1]))


def centres(video: np.ndarray) -> np.ndarray:
    """[F,2], from the pixels alone. A frame with no shape has its centre in the corner."""
    filled = np.linalg.norm(video - np.array(BACKGROUND), axis=-1) > MIN_CONTRAST
    return np.array([np.argwhere(frame).mean(0)[::-1] + 0.5 if frame.any() else (0, 0) for frame in filled])


def write_walks(folder: Path) -> None:
    for seed in range(CLIPS):
        walk = Walk.draw(seed, CLIP_STEPS)
        write_video(folder / f"{seed:03d}.mp4", walk.frames, FPS)
        (folder / f"{seed:03d}.txt").write_text(walk.caption, encoding="utf-8")
        np.save(folder / f"{seed:03d}.actions.npy", walk.actions)


def score(run: Path, count: int = 32, **settings: Any) -> tuple[float, float]:
    """Of unseen walks over three times as long as the clips: the share that is followed, and the mean drift."""
    model, followed, drifts = load_export(run / "export", run / "recipe.yaml"), [], []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(CLIPS, CLIPS + count):
            walk, first = Walk.draw(seed, 3 * CLIP_STEPS + 1), Path(folder, "first.png")
            Image.fromarray(walk.frames[0]).save(first)
            size = {"frames": len(walk.frames), "height": SIDE, "width": SIDE}
            given = {"keyframes": {0: first}, "extras": {"actions": walk.actions}}
            video = model.generate(walk.caption, seed=seed, **size | given | settings).frames
            followed.append(walk.is_followed_by(video))
            drifts.append(walk.drift(video))
    return fmean(followed), fmean(drifts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["draw", "score"], help="draw clips into the folder, or score the run in it")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, help="denoising steps for each block (default: the run's)")
    args = parser.parse_args()
    if args.action == "draw":
        write_walks(args.folder)
    else:
        share, drift = score(args.folder, steps=args.steps)
        print(f"{share:.0%} of the rollouts follow every action, and they end {drift:.1f} pixels from the true place.")
