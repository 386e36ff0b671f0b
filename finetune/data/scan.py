"""Scanning the sources for what a recipe would train on. It loads no weights."""

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import xxhash

from finetune.config.data import DataSettings, SourceSettings
from finetune.config.recipe import Recipe
from finetune.core.communicator import Communicator
from finetune.core.geometry import Geometry
from finetune.data.attachments import attached_files, free_lengths, with_lengths
from finetune.data.buckets import bucket_sets
from finetune.data.cutting import Cutter, Item
from finetune.data.extras import usual_row_shapes
from finetune.data.file_index import FileIndex, key_of
from finetune.data.notices import about_files, frame_notices
from finetune.data.probing import ProbeRequest, probe_files
from finetune.data.sample import Sample, Skipped
from finetune.data.sampler import content_order
from finetune.data.sources.loading import read_source
from finetune.data.sources.record import Record, Unusable
from finetune.errors import UserError

ALONE = Communicator()
_FAILURES = "failures"  # the index of the keys whose frames could not be had


@dataclass(frozen=True)
class Survey:
    """The same on every rank."""

    settings: DataSettings
    seed: int
    cache_dir: Path
    geometry: Geometry
    items: list[Item]
    skipped: list[Skipped]
    notices: list[str]  # from reading the sources
    held_so_far: Mapping[str, str] | None = None  # the `held_out` of the run's last start

    @cached_property
    def samples(self) -> list[Sample]:
        """What one epoch trains on. A repeated sample is here that many times."""
        trained = (item for item in self.items if item.samples[0].media.digest not in self.held_out)
        return [sample for item in trained for sample in item.samples * item.repeats]

    @cached_property
    def holdout(self) -> list[Sample]:
        return content_order(s for item in self.items for s in item.samples if s.media.digest in self.held_out)

    @cached_property
    def distinct(self) -> list[Sample]:
        """Trained and held-out samples, without repeats."""
        return [sample for item in self.items for sample in item.samples]

    @cached_property
    def warnings(self) -> list[str]:
        return self.notices + self._holdout_changes() + frame_notices(self.distinct, self.settings, self.geometry)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the stream of samples, and not with the names or the places of their files."""
        digest = xxhash.xxh3_128()
        for sample in content_order(self.samples):
            digest.update(sample.fingerprint.encode())
        return digest.hexdigest()

    @property
    def seconds_used(self) -> float:
        return sum(item.seconds_used for item in self.items)

    @property
    def seconds_offered(self) -> float:
        return sum(item.seconds for item in self.items)

    def without(self, failures: Mapping[str, str]) -> "Survey":
        """The survey with the records skipped whose samples have one of their `keys` among `failures`."""
        items, skipped = [], list(self.skipped)
        for item in self.items:
            reasons = [failures[key] for key in _keys(item) if key in failures] if failures else []
            if reasons:
                skipped.append(Skipped(item.samples[0].path, reasons[0]))
            else:
                items.append(item)
        return replace(self, items=items, skipped=sorted(skipped))

    def check(self) -> None:
        """Raise UserError if training must not start."""
        data, total = self.settings, len(self.items) + len(self.skipped)
        listed = "".join(f"\n  {path}: {reason}" for path, reason in self.skipped[:10])
        if len(self.skipped) > 10:
            listed += f"\n  and {len(self.skipped) - 10:,} more, which `finetune plan` lists"
        if not self.items:
            raise UserError(f"None of the files in `data.sources` can be trained on:{listed}")
        if len(self.skipped) > data.max_skipped * total + 1e-9:
            raise UserError(
                f"{len(self.skipped):,} of {total:,} files were skipped, more than `data.max_skipped` "
                f"({data.max_skipped:g}) allows. Mend them, or raise it:{listed}"
            )
        if not self.samples:
            raise UserError(f"`data.holdout` is {data.holdout}, which leaves no file to train on. Lower it.")

    @cached_property
    def held_out(self) -> dict[str, str]:
        """The digest and path of each held-out file. It goes by content, so that no window or copy of one trains.

        A run keeps its choice. A file that has gone keeps its place too, since any other may have been trained on.
        """
        count = self.settings.holdout
        paths = {item.samples[0].media.digest: item.samples[0].path for item in self.items} if count else {}
        earlier = self.held_so_far or {}
        others = sorted(paths.keys() - earlier.keys(), key=lambda digest: key_of(self.seed, digest))
        return {digest: paths.get(digest) or earlier[digest] for digest in [*earlier, *others][:count]}

    def _holdout_changes(self) -> list[str]:
        if self.held_so_far is None:
            return []
        present = {sample.media.digest for sample in self.holdout}
        gone = (path for digest, path in self.held_out.items() if digest not in present)
        added = (path for digest, path in self.held_out.items() if digest not in self.held_so_far)
        return [
            *about_files(gone, "held out by this run, but gone or changed, so the held-out loss no longer compares"),
            *about_files(
                added, "held out from now on, but perhaps trained on already, which flatters the held-out loss"
            ),
        ]


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Records live on, so the garbage collector would only walk them again and again, at a cost above linear."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_rare_garbage_collection()
def survey(
    recipe: Recipe,
    geometry: Geometry,
    *,
    comm: Communicator = ALONE,
    dataset: Any = None,
    check: bool = True,
    held_so_far: Mapping[str, str] | None = None,
    letterboxed: Collection[str] = (),
) -> Survey:
    """List, probe and bucket the recipe's data, or `dataset` (a `datasets.Dataset` or a list of dicts) in its place.

    With `check=False`, too many skipped files are left for the caller to report and `Survey.check` to refuse.
    `letterboxed` names the free inputs that the model takes as one whole still on white.
    All ranks of `comm` must see the same `recipe.cache_dir`.
    """
    data, folder = recipe.data, recipe.cache_dir
    sources = data.sources if dataset is None else [SourceSettings(path="dataset")]
    if not sources:
        raise UserError("`data.sources` is empty. Name a folder of clips, such as data.sources=[my_clips].")
    cutters = [
        Cutter(source, data, geometry, bucket_sets(source, data, geometry, f"data.sources.{index}"), letterboxed)
        for index, source in enumerate(sources)
    ]
    read = partial(read_source, data=data, dataset=dataset, cache_dir=folder, output_dir=recipe.output_dir)
    contents = comm.first(lambda: [read(source) for source in sources])
    records = [record for content in contents for record in content.records]
    findings = probe_files(_files_of(records), folder, data.workers, comm)
    shapes = usual_row_shapes(records)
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
    found = Survey(data, recipe.seed, folder, geometry, items, skipped, notices, held_so_far)
    found = found.without(comm.first(lambda: _remembered(items, FileIndex(folder, _FAILURES))))
    if check:
        found.check()
    return found


def remember_failures(cache_dir: Path, failures: Mapping[str, str]) -> None:
    """Note, by key, what could not be decoded. Later surveys skip those files from the start."""
    with FileIndex(cache_dir, _FAILURES, load=False) as file_index:
        for key, reason in failures.items():
            file_index.put(key, reason)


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
