"""Kill a LoRA run with SIGKILL at seeded random moments, and resume it on another layout each time."""

import random
import time

from finetune.cli import main
from tests.support.launches import recipe_file, steps_logged, wait_until
from tests.support.ranks import DDP, FSDP2, HSDP, Ranks
from tests.support.runs import status

LAYOUTS = [
    (2, FSDP2, []),
    (1, DDP, []),
    (2, FSDP2, ["parallel.pipeline=2"]),
    (3, DDP, []),
    (2, FSDP2, ["parallel.context=2"]),
    (4, HSDP, []),
    (2, DDP, []),
]


def kill_and_resume(recipe, kills, seed):
    """Run it to its end. Returns how many kills left a save half done."""
    chance, folder, during_saves = random.Random(seed), recipe.output_dir, 0
    steps = sorted(chance.choices(range(1, recipe.train.steps - 3), k=kills))
    for attempt, step in enumerate([*steps, None]):
        processes, environment, overrides = LAYOUTS[attempt % len(LAYOUTS)]
        started = time.time()
        ranks = Ranks(main, processes, ["train", "--recipe", str(recipe_file(recipe)), *overrides], env=environment)
        if step is None:
            assert ranks.results() == [0] * processes
            break

        def fresh(pattern, started=started):
            return [path for path in folder.glob(pattern) if _modified(path) > started]

        try:
            wait_until(lambda: fresh("summary.json") and fresh("metrics.jsonl") and steps_logged(folder) >= step)  # noqa: B023
            if attempt % 2 == 0:
                wait_until(lambda: fresh("checkpoints/.step-*.partial"), pause=0.001)
                time.sleep(chance.uniform(0, 0.05))
            else:
                time.sleep(chance.uniform(0, 0.3))
        finally:
            ranks.kill()
        assert status(folder)["state"] == "running"
        during_saves += bool(fresh("checkpoints/.step-*.partial"))
    return during_saves


def _modified(path):
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0
