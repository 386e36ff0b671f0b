"""How long ranks wait for each other, on stills and clips of three lengths: `python -m benchmarks.idle [--quick]`.

First the planned share for Wan 1.3B's config, which is arithmetic. Then the plan against the clock, on two real ranks
that train a small Wan of the same proportions with one thread each. That needs two idle cores.
"""

import argparse
import json
import logging
import os
import random
import tempfile
import time
from pathlib import Path

os.environ["TQDM_DISABLE"] = os.environ["OMP_NUM_THREADS"] = "1"

from diffusers import WanPipeline

from finetune import Recipe, Trainer
from finetune.data import survey
from finetune.data.buckets import BatchSizes, choose_bucket, source_buckets
from finetune.engine.batching import idle_share
from finetune.engine.resolve import resolve
from finetune.families.cost import cost_of
from finetune.parallel.layout import Layout
from tests.support.media import write_clip, write_still
from tests.support.ranks import run_ranks
from tests.support.samples import survey_of
from tests.support.tiny import wan

BATCH_SIZES = (1, "auto")
SHAPES = ((720, 1280), (1280, 720), (1080, 1080), (960, 1280))  # of the planned files


def save_wan(folder, **config):
    WanPipeline(**wan.common(), transformer=wan.transformer(**config)).save_pretrained(folder)
    return folder


def planned(model, lengths, files, batch_size, ranks):
    """Each file is as likely to be a still as to have any of the lengths, and has one of four shapes."""
    keys = {"model.path": model, "data.sources": ["clips"], "data.frames": lengths, "data.batch_size": batch_size}
    recipe, family = resolve(Recipe.load("wan21-t2v-1.3b-lora", keys | {"train.batches_per_step": ranks}))
    data, geometry, source = recipe.data, family.geometry, recipe.data.sources[0]
    sizes, allowed = (
        BatchSizes([source], data, geometry, cost_of(family, recipe)),
        source_buckets(source, data, geometry, ""),
    )
    kinds = [choose_bucket(allowed, (frames, *shape), geometry) for frames in lengths for shape in SHAPES]
    found = survey_of(random.Random(0).choices([sizes.settle(source, bucket) for bucket in kinds], k=files))
    return idle_share(recipe, family, found, Layout(replicas=ranks))


def timed_recipe(home, batch_size, quick):
    size = "32x32" if quick else "256x192"
    data = {"sources": [{"path": home / "clips", "repeats": 16}], "resolution": size, "frames": [1, 9, 17, 33]}
    return Recipe.model_validate(
        {
            "output_dir": home / f"run-{batch_size}",
            "model": {"path": home / "small"},
            "lora": {"rank": 8},
            "data": data | {"batch_size": batch_size, "cache_dir": home / "cache", "workers": 0},
            "train": {"batches_per_step": 2, "activation_checkpointing": "attention", "compile": False},
        }
    )


def time_steps(recipes, steps):
    """For each recipe and step: the seconds that this rank computes, and those that pass."""
    logging.getLogger("finetune").setLevel(logging.ERROR)
    results = []
    for recipe in recipes:
        with Trainer(recipe) as trainer:
            results.append([])
            for _ in range(steps):
                busy, wall = time.thread_time(), time.perf_counter()
                trainer.step()
                results[-1].append((time.thread_time() - busy, time.perf_counter() - wall))
    return results


def against_the_clock(home, quick):
    height, width, steps = (32, 32, 2) if quick else (192, 256, 24)
    save_wan(home / "small", num_layers=2, num_attention_heads=2, attention_head_dim=128, ffn_dim=1496)
    write_still(home / "clips/still.png", height, width, caption="a still")
    for frames in (9, 17, 33):
        write_clip(home / f"clips/{frames}.mp4", frames, height, width, seed=frames, caption="waves")
    recipes = [timed_recipe(home, batch_size, quick) for batch_size in BATCH_SIZES]
    ranks = run_ranks(time_steps, 2, recipes, steps, timeout=1200)
    print(f"\nTwo ranks, {steps} steps. The last column has CPU time only: a step lasts as long as its busier rank.")
    print(f"{'batch size':<12}{'planned':>10}{'by the clock':>14}{'by CPU time':>14}")
    for asked, first, second in zip(recipes, *ranks, strict=True):
        recipe, family = resolve(asked)
        found = survey(recipe, family.geometry, cost=cost_of(family, recipe))
        plan = idle_share(recipe, family, found, Layout(replicas=2), steps)
        busy, wall = (sum(column) for column in zip(*first, *second, strict=True))
        longest = sum(max(one[0], other[0]) for one, other in zip(first, second, strict=True))
        print(f"{recipe.data.batch_size:<12}{plan:>10.1%}{1 - busy / wall:>14.1%}{1 - busy / (2 * longest):>14.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        large = save_wan(home / "large")
        config = large / "transformer/config.json"  # A plan reads no weights.
        config.write_text(json.dumps(json.loads(config.read_text()) | wan.SMALL | {"attention_head_dim": 128}))
        print(f"{'Planned: frames':<20}{'files':>8}{'batch size':>12}{'8 ranks':>10}{'64 ranks':>10}")
        for lengths in ([1, 17, 33, 49], [1, 49, 65, 81]):
            for files, batch_size in [(100, "auto")] if quick else [(10_000, 1), (10_000, "auto"), (1_000, "auto")]:
                few, many = (planned(large, lengths, files, batch_size, ranks) for ranks in (8, 64))
                print(f"{lengths!s:<20}{files:>8,}{batch_size:>12}{few:>10.1%}{many:>10.1%}")
        against_the_clock(home, quick)


if __name__ == "__main__":
    main()
