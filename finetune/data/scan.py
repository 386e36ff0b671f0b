"""Scanning the sources: listing, probing and cutting every file. It loads no weights."""

import gc
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from glob import glob
from pathlib import Path
from typing import Any

from finetune.config.data import SourceSettings
from finetune.config.recipe import Recipe
from finetune.core.communicator import Communicator
from finetune.core.geometry import Geometry
from finetune.data.attachments import attached_files, free_lengths, with_lengths
from finetune.data.blobs import BlobStore
from finetune.data.buckets import BatchSizes, SampleCost, bucket_sets
from finetune.data.cutting import Cutter, Item
from finetune.data.extras import usual_row_shapes
from finetune.data.file_index import FAILURES, FileIndex, folder_stamp
from finetune.data.notices import about_files
from finetune.data.probing import Findings, ProbeRequest, Trouble, probe_files
from finetune.data.sample import Skipped
from finetune.data.sources.loading import Contents, read_source
from finetune.data.sources.record import Record, Unusable
from finetune.errors import UserError


@dataclass(frozen=True)
class Scan:
    items: list[Item] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # The stamp of each folder that it depends on. None if a file could not be read, which the next scan may manage.
    folders: Mapping[str, str] | None = None

    def without(self, failures: Mapping[str, str]) -> "Scan":
        """With the records skipped whose samples have one of their `keys` among `failures`."""
        items, skipped = [], list(self.skipped)
        for item in self.items:
            reasons = [failures[key] for key in _keys(item) if key in failures] if failures else []
            if reasons:
                skipped.append(Skipped(item.samples[0].path, reasons[0]))
            else:
                items.append(item)
        return replace(self, items=items, skipped=sorted(skipped))


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    """Records live on, so the garbage collector would only walk them again and again, at a cost above linear."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def scan(
    recipe: Recipe,
    geometry: Geometry,
    comm: Communicator,
    dataset: Any,
    letterboxed: Collection[str],
    cost: SampleCost | None,
) -> Scan:
    """All ranks probe files, but only rank 0 lists them and gets the result. That of the others is empty."""
    data, folder = recipe.data, recipe.cache_dir
    sources = data.sources if dataset is None else [SourceSettings(path="dataset")]
    if not sources:
        raise UserError("`data.sources` is empty. Name a folder of clips, such as data.sources=[my_clips].")
    sizes = BatchSizes(sources, data, geometry, cost)
    cutters = [
        Cutter(source, data, geometry, bucket_sets(source, data, geometry, f"data.sources.{index}"), sizes, letterboxed)
        for index, source in enumerate(sources)
    ]
    prompts = recipe.objective.student_steps is not None
    read = partial(
        read_source, data=data, dataset=dataset, cache_dir=folder, output_dir=recipe.output_dir, prompts=prompts
    )
    contents = comm.together(lambda: [read(source) for source in sources] if comm.rank == 0 else [])
    records = [record for content in contents for record in content.records]
    findings = probe_files(_files_of(records), folder, data.workers, comm)
    return comm.together(lambda: _cut(cutters, contents, findings, folder) if comm.rank == 0 else Scan())


def remember_failures(cache_dir: Path, failures: Mapping[str, str]) -> None:
    """Note, by key, what could not be decoded. Later scans skip those files from the start."""
    with FileIndex(cache_dir, FAILURES, load=False) as file_index:
        for key, reason in failures.items():
            file_index.put(key, reason)


def _cut(cutters: Sequence[Cutter], contents: Sequence[Contents], findings: Findings, cache_dir: Path) -> Scan:
    shapes = usual_row_shapes(record for content in contents for record in content.records)
    items, skipped = [], []
    of_items: dict[str, list[str]] = {}
    for cutter, content in zip(cutters, contents, strict=True):
        for record in content.records:
            try:
                items.append(cutter.cut(record, findings, shapes))
            except Unusable as reason:
                skipped.append(Skipped(record.path, str(reason)))
                continue
            for what in items[-1].notices:
                of_items.setdefault(what, []).append(record.path)
    groups = [*(content.notices for content in contents), of_items]
    notices = list(dict.fromkeys(line for cutter in cutters for line in cutter.notices))
    notices += [line for group in groups for what, paths in group.items() for line in about_files(paths, what)]
    if lengths := free_lengths(sample for item in items for sample in item.samples):
        items = [replace(item, samples=tuple(with_lengths(s, lengths) for s in item.samples)) for item in items]
    had_trouble = any(isinstance(finding, Trouble) for finding in findings.values())
    had_trouble |= not all(stamp for content in contents for stamp in content.folders.values())  # `Disk.look_again`
    found = Scan(items, skipped, notices, None if had_trouble else _folders(contents, cache_dir))
    return found.without(_remembered(items, FileIndex(cache_dir, FAILURES)))


def _folders(contents: Sequence[Contents], cache_dir: Path) -> dict[str, str]:
    """Those of the sources, each as it was first seen, and those that hold what was unpacked from them."""
    seen = {folder: stamp for content in reversed(contents) for folder, stamp in content.folders.items()}
    blobs = BlobStore(cache_dir).folder
    unpacked = (os.path.join(blobs, name) for name in glob("??", root_dir=blobs))
    return seen | {folder: folder_stamp(folder) for folder in unpacked}


def _files_of(records: Sequence[Record]) -> Iterator[ProbeRequest]:
    for record in records:
        if record.location and not record.problem:
            yield ProbeRequest(record.location)
            yield from attached_files(record).values()


def _keys(item: Item) -> Iterator[str]:
    return (key for sample in item.samples for key in sample.keys)


def _remembered(items: Sequence[Item], failures: FileIndex) -> dict[str, str]:
    if len(failures) == 0:  # as is usual, and then no key need be hashed
        return {}
    keys = (key for item in items for key in _keys(item))
    return {key: reason for key in keys if (reason := failures.get(key))}
