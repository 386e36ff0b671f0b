"""What the data costs a start whose cache is full: `python -m benchmarks.start [--samples N]`.

Each sample is a tiny still with a caption file of its own, so there are four files to a sample with its two cache
entries. The entries are empty stand-ins, since a start reads none. One process does the work of all ranks.
"""

import argparse
import logging
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pyarrow  # noqa: F401 (so that its import is not measured)
import torch

import finetune
from benchmarks.data import fresh, seconds_of, write_stills
from finetune import Recipe
from finetune.core.communicator import Communicator
from finetune.data import BatchSampler, build_cache, open_cache, survey
from finetune.data.inventory import Inventory
from finetune.engine.resolve import resolve
from finetune.engine.summary import warn_about_data


def load(home, frozen=False):
    data = {"sources": [home / "stills"], "resolution": 32, "frames": 1, "holdout": 8, "workers": 0, "frozen": frozen}
    model = {"path": Path(finetune.__file__).parent / "demo/miniature"}
    logging.getLogger("finetune").setLevel(logging.ERROR)
    return resolve(Recipe.model_validate({"output_dir": home / "run", "model": model, "data": data}))


def pretend_to_encode(recipe, family):
    cache = open_cache(survey(recipe, family.geometry), family, recipe.cache_dir)
    inventory = Inventory(cache.folder, Communicator(), frozen=False)
    entries = [cache.text_entry("")]
    for sample in cache.survey.distinct:
        entries += [cache.media_entry(sample), cache.text_entry(sample.captions[0])]
    for folder in {entry.parent for entry in entries}:
        folder.mkdir(parents=True)
    with inventory.additions:
        for entry in entries:
            entry.touch()
            inventory.note_whole(entry)


def start(recipe, family):
    """All that a new run does about its data, up to the micro-batches of its first update."""
    found = survey(recipe, family.geometry)
    cache = build_cache(found, family, recipe.cache_dir, device=torch.device("cpu"))
    assert cache.encoded == 0
    warn_about_data(cache, family)
    sampler = BatchSampler(found.samples, recipe.seed)
    return cache, sampler, found.fingerprint, sampler.batches(0, 64)


def private_bytes():
    """Resident memory, without the pages of mapped files, which the ranks of a machine share."""
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)


@contextmanager
def watching_private_memory():
    before, done, memory = private_bytes(), threading.Event(), SimpleNamespace(peak=0)

    def watch():
        while not done.wait(0.002):
            memory.peak = max(memory.peak, private_bytes() - before)

    threading.Thread(target=watch).start()
    try:
        yield memory
    finally:
        memory.peak = max(memory.peak, private_bytes() - before)
        done.set()


def warm_starts(home):
    """The peak of private memory, and the CPU seconds without and with `data.frozen`."""
    usual, frozen = load(home), load(home, frozen=True)
    usual[1].text_identity(), usual[1].media_identity()  # these import the encoders' classes
    with watching_private_memory() as memory:
        start(*usual)
    return memory.peak, *(min(seconds_of(lambda run=run: start(*run)) for _ in range(3)) for run in (usual, frozen))


def measure(home, count):
    write_stills(home / "stills", count)
    pretend_to_encode(*load(home))
    start(*load(home))
    memory, usual, frozen = fresh(warm_starts, home)
    table = sum(file.stat().st_size for file in home.glob("run/cache/index/tables/*"))
    print(f"{'':<40}{f'{count:,} samples':>18}{'for each million':>18}")
    for what, figure in (
        ("Warm start, CPU seconds", usual),
        ("With `data.frozen`, CPU seconds", frozen),
        ("Peak of private memory, MB", memory / 1e6),
        ("The shared table, MB", table / 1e6),
    ):
        print(f"{what:<40}{figure:>18.2f}{figure * 1e6 / count:>18.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), parser.parse_args().samples)
