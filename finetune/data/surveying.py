"""What a recipe trains on: the table of its sources, and which of its rows train and which are held out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from finetune.config.data import DataSettings
from finetune.config.recipe import Recipe
from finetune.core.communicator import Communicator
from finetune.core.geometry import Geometry
from finetune.data.buckets import SampleCost
from finetune.data.cutting import Item
from finetune.data.holdout import HeldSoFar, Split, split_samples
from finetune.data.last_scan import LastScan
from finetune.data.notices import frame_notices
from finetune.data.sample import Skipped
from finetune.data.scan import Scan, rare_garbage_collection, scan
from finetune.data.table import Samples, Stored, Table, store_table, table_bytes
from finetune.errors import UserError

ALONE = Communicator()


@dataclass(frozen=True)
class Survey:
    """The same on every rank."""

    settings: DataSettings
    seed: int
    cache_dir: Path
    geometry: Geometry
    table: Table
    held_so_far: HeldSoFar = None  # the `held_out` of the run's last start

    @cached_property
    def samples(self) -> Samples:
        """What one epoch trains on. A repeated sample is here that many times."""
        rows = np.arange(len(self.table), dtype=np.int32)
        return Samples(self.table, rows.repeat(self.table.repeats * self._split.trained))

    @cached_property
    def holdout(self) -> Samples:
        return Samples(self.table, np.flatnonzero(self._split.held)).in_content_order()

    @cached_property
    def distinct(self) -> Samples:
        """Trained and held-out samples, without repeats."""
        return Samples(self.table, np.arange(len(self.table), dtype=np.int32))

    @cached_property
    def items(self) -> list[Item]:
        """The usable records. This makes every sample, which training has no need to do."""
        return self.table.items()

    @cached_property
    def skipped(self) -> list[Skipped]:
        return self.table.skipped()

    @property
    def held_out(self) -> dict[str, str]:
        """The digest and the path of each held-out file. A run stores them, and so keeps its choice."""
        return self._split.files

    @property
    def notices(self) -> list[str]:
        """From reading the sources."""
        return list(self.table.facts.notices)

    @property
    def warnings(self) -> list[str]:
        return [*self.notices, *self._split.notices, *self.table.facts.frame_notices]

    @property
    def fingerprint(self) -> str:
        """Changes with the stream of samples, and not with the names or the places of their files."""
        return self.samples.fingerprint

    @property
    def seconds_used(self) -> float:
        return sum(item.seconds_used for item in self.items)

    @property
    def seconds_offered(self) -> float:
        return sum(item.seconds for item in self.items)

    def without(self, failures: Mapping[str, str], comm: Communicator = ALONE) -> "Survey":
        """The survey with the records skipped whose samples have one of their `keys` among `failures`."""

        @rare_garbage_collection()
        def store_rest() -> Stored:
            rest = Scan(self.table.items(), self.skipped, self.notices).without(failures)
            return _store(rest, self.settings, self.geometry, self.cache_dir)

        return replace(self, table=Table(comm.first(store_rest))) if failures else self

    def check(self) -> None:
        """Raise UserError if training must not start."""
        data, files, skipped = self.settings, self.table.facts.files, self.table.facts.skipped
        if not files:
            raise UserError(f"None of the files in `data.sources` can be trained on:{self._first_skipped()}")
        if skipped > data.max_skipped * (files + skipped) + 1e-9:
            raise UserError(
                f"{skipped:,} of {files + skipped:,} files were skipped, more than `data.max_skipped` "
                f"({data.max_skipped:g}) allows. Mend them, or raise it:{self._first_skipped()}"
            )
        if not self.samples and any(options.role == "train" for options in self.holdout.options):
            raise UserError(f"`data.holdout` is {data.holdout}, which leaves no file to train on. Lower it.")
        if not self.samples:
            raise UserError(
                "Every usable sample is in a source with `role: holdout`, which leaves none to train on. Add a source "
                "with other files."
            )

    @cached_property
    def _split(self) -> Split:
        return split_samples(self.table, self.settings.holdout, self.seed, self.held_so_far)

    def _first_skipped(self) -> str:
        listed = "".join(f"\n  {path}: {reason}" for path, reason in self.skipped[:10])
        if len(self.skipped) > 10:
            listed += f"\n  and {len(self.skipped) - 10:,} more, which `finetune plan` lists"
        return listed


@rare_garbage_collection()
def survey(
    recipe: Recipe,
    geometry: Geometry,
    *,
    comm: Communicator = ALONE,
    dataset: Any = None,
    check: bool = True,
    held_so_far: HeldSoFar = None,
    letterboxed: Collection[str] = (),
    cost: SampleCost | None = None,
) -> Survey:
    """List, probe and bucket the recipe's data, or `dataset` (a `datasets.Dataset` or a list of dicts) in its place.

    Sources that have not changed since the last time are not read again.
    With `check=False`, too many skipped files are left for the caller to report and `Survey.check` to refuse.
    `letterboxed` names the free inputs that the model takes as one whole still on white.
    `batch_size: auto` needs the model's `cost`.
    All ranks of `comm` must see the same `recipe.cache_dir`.
    """
    last = LastScan(recipe, geometry, letterboxed, cost) if dataset is None else None

    def store(found: Scan) -> Stored:
        stored = _store(found, recipe.data, geometry, recipe.cache_dir)
        if last:
            last.record(stored, found.folders)
        return stored

    stored: Stored | None = comm.first(last.table) if last else None
    if stored is None:
        found = scan(recipe, geometry, comm, dataset, letterboxed, cost)
        stored = comm.first(lambda: store(found))
    result = Survey(recipe.data, recipe.seed, recipe.cache_dir, geometry, Table(stored), held_so_far)
    if check:
        result.check()
    return result


def _store(found: Scan, data: DataSettings, geometry: Geometry, cache_dir: Path) -> Stored:
    frames = frame_notices([sample for item in found.items for sample in item.samples], data, geometry)
    return store_table(table_bytes(found.items, found.skipped, found.notices, frames), cache_dir)
