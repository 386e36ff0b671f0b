"""How the report's cost follows the length of a run: `python benchmarks/report.py [--samples N] [--steps A B]`.

Times are CPU seconds. The made-up runs validate and save every 250 steps, and never train on a file twice.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import median

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np

from finetune.artifacts.report.history import History
from finetune.artifacts.report.page import write_history
from finetune.artifacts.run_folder import RunFolder

VALIDATE_EVERY = 250
NEW_STEPS = 10  # between two refreshes
REFRESHES = 15


def train(folder: RunFolder, steps: range, samples: int) -> None:
    """Write what a run writes in these steps."""
    rng = np.random.default_rng(steps.start)
    with folder.metrics.path.open("a", encoding="utf-8") as metrics:
        for step in steps:
            levels = rng.random(samples)
            losses = (0.1 + levels**2) * rng.lognormal(0, 0.2, samples)
            names = ("loss", "grad_norm", "grad_norm_video", "lr", "seconds", "tokens_per_second")
            line = dict(zip(names, rng.lognormal(0, 0.2, len(names)).tolist(), strict=True))
            line |= {"step": step, "epoch": step / 1e6, "levels": levels.tolist(), "losses": losses.tolist()}
            line["samples"] = [f"data/part{step // 1000:04d}/clip_{step:08d}_{at}.mp4" for at in range(samples)]
            metrics.write(json.dumps(line) + "\n")
            if step % VALIDATE_EVERY == 0:
                validate(folder, step, rng.random())


def validate(folder: RunFolder, step: int, loss: float) -> None:
    folder.snapshot(step).mkdir(parents=True)
    videos = [folder.sample_video(step, prompt) for prompt in range(4)]
    videos[0].parent.mkdir(parents=True)
    for video in videos:
        video.touch()
    samples = [{"prompt": video.stem, "file": video.relative_to(folder.path).as_posix()} for video in videos]
    by_level = {str(level): loss + level for level in (0.1, 0.3, 0.5, 0.7, 0.9)}
    folder.validation.append({"step": step, "loss": loss, "by_level": by_level, "samples": samples})


def measure(root: Path, lengths: list[int], samples: int) -> None:
    histories, first, refreshes = {}, {}, {steps: [] for steps in lengths}
    for steps in lengths:
        (root / str(steps)).mkdir()
        train(RunFolder(root / str(steps)), range(1, steps + 1), samples)
        started = time.process_time()
        histories[steps] = History(root / str(steps))
        write_history(histories[steps])
        first[steps] = time.process_time() - started
    for _ in range(REFRESHES):
        for steps, history in histories.items():
            train(history.folder, range(history.step + 1, history.step + 1 + NEW_STEPS), samples)
            started = time.process_time()
            history.update()
            write_history(history)
            refreshes[steps].append(time.process_time() - started)
    for steps in lengths:
        print(f"{steps:>9,} steps: first reading {first[steps]:.2f} s, refresh {median(refreshes[steps]):.3f} s")
    short, long = (median(refreshes[steps]) for steps in lengths)
    print(f"A refresh at {lengths[1]:,} steps, against {lengths[0]:,}: {long / short:.2f}")
    print(f"A refresh at {lengths[1]:,} steps, against reading the whole run: {long / first[lengths[1]]:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=16, help="in each step")
    parser.add_argument("--steps", type=int, nargs=2, default=[10_000, 100_000], help="the two lengths")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), args.steps, args.samples)
