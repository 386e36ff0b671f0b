"""What the data costs a start whose cache is full: `python -m benchmarks.start [--samples N]`.

Each sample is a tiny still with a caption file of its own, so there are four files to a sample with its two cache
entries. The entries are empty stand-ins, since a start reads none. One process does the work of all ranks.
Memory is measured on a copy of their table that is grown to a million rows.
"""

import argparse
import logging
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import torch

import finetune
from benchmarks.data import fresh, seconds_of, write_stills
from finetune import Recipe
from finetune.core.communicator import Communicator
from finetune.data import BatchSampler, Survey, build_cache, open_cache, survey
from finetune.data.inventory import Inventory
from finetune.data.table import Table
from finetune.engine.resolve import resolve
from finetune.engine.summary import warn_about_data

MILLION = 10**6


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


def grow_table(file, grown):
    """Repeat the rows, as if each were of another file."""
    random = np.random.default_rng(0)
    batch = pa.ipc.open_file(file.read_bytes()).get_batch(0)
    batch = batch.take(np.arange(MILLION) % len(batch))
    digests = np.frombuffer(random.bytes(16 * MILLION).hex().encode(), "S32")
    for name, values in {"file": np.arange(MILLION), "order": random.permutation(MILLION), "digest": digests}.items():
        column = batch.schema.field(name)
        batch = batch.set_column(batch.schema.get_field_index(name), column, pa.array(values, column.type))
    with pa.ipc.new_file(str(grown), batch.schema) as writer:
        writer.write_batch(batch)


def peak_of_a_rank(settings, file):
    """From opening the table into the third epoch, by when a rank holds all that it ever will."""
    with watching_private_memory() as memory:
        found = Survey(settings, 0, file.parent, None, Table(file))
        sampler = BatchSampler(found.samples, 0, group=64)
        assert found.fingerprint and found.holdout.buckets
        for epoch in range(3):
            sampler.batches(epoch * sampler.batches_per_epoch, 64)
    return memory.peak


def measure(home, count):
    write_stills(home / "stills", count)
    usual, frozen = load(home), load(home, frozen=True)
    pretend_to_encode(*usual)
    table = start(*usual)[0].survey.table.file
    for what, run in (("Warm start", usual), ("With `data.frozen`", frozen)):
        seconds = min(seconds_of(lambda run=run: start(*run)) for _ in range(3))
        print(f"{what}: {seconds:.2f} CPU seconds for {count:,} samples, or {seconds * MILLION / count:.1f} a million")
    grow_table(table, grown := home / "million.arrow")
    memory = fresh(peak_of_a_rank, usual[0].data, grown)
    print(f"A million samples: {memory / 1e6:.0f} MB private to a rank, {grown.stat().st_size / 1e6:.0f} MB shared")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), parser.parse_args().samples)
