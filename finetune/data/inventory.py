"""Finding the cache's entries that are missing or damaged, at the least cost when none is."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from finetune.core.communicator import Communicator
from finetune.core.files import atomic_file
from finetune.data.cache import read_entry
from finetune.data.file_index import FILLED, FileIndex, index_folder, stamp_of

T = TypeVar("T")
R = TypeVar("R")

_ENTRIES = "entries"  # the index of the stamp that each entry had when it was last known to be whole


class Inventory:
    """All ranks make the same calls. Rank 0 alone holds what grows with the dataset, and all share the disk's work."""

    def __init__(self, folder: Path, comm: Communicator, *, frozen: bool) -> None:
        self._folder, self._comm, self._frozen = folder, comm, frozen
        self._prefix = os.path.join(folder, "")
        self.additions = FileIndex(folder, _ENTRIES, load=False)

    def note_whole(self, entry: Path) -> None:
        self.additions.put(entry.stem, True, stamp_of(entry))

    @contextmanager
    def missing(self, name: str, wanted: Callable[[], Mapping[Path, T]]) -> Iterator[list[T]]:
        """Give rank 0 the values of the `wanted` entries that are not whole, for the block to make.

        Once all are there, they are listed under `name`. While that list holds, `wanted` is not even called.
        """
        listing = index_folder(self._folder, FILLED) / f"{name}.txt"
        if all(self._comm.each(lambda: self._holds(listing))):
            yield []
            return
        entries = self._comm.together(lambda: self._by_name(wanted()) if self._comm.rank == 0 else {})
        stamps = self._spread(list(entries), self._stamp)
        doubtful = self._comm.together(lambda: self._doubtful(stamps))
        with self.additions:
            whole = self._spread(doubtful, self._read)
        missing = [entry for entry, stamp in stamps.items() if not (stamp and whole.get(entry, True))]
        yield [entries[entry] for entry in missing]
        stamps |= self._spread(missing, self._stamp)
        self._comm.first(lambda: _write_list(listing, stamps))

    def _holds(self, listing: Path) -> bool:
        """Of this rank's share of a list. If frozen, of its first entry, which tells whether the folder was emptied."""
        with suppress(OSError, ValueError), listing.open(encoding="utf-8") as lines:
            share = islice(lines, 1) if self._frozen else islice(lines, self._comm.rank, None, self._comm.size)
            return all(self._stamp(entry) == stamp for entry, stamp in (line[:-1].split("\t") for line in share))
        return False

    def _by_name(self, entries: Mapping[Path, T]) -> dict[str, T]:
        return {os.sep.join(entry.parts[-3:]): value for entry, value in entries.items()}

    def _stamp(self, entry: str) -> str:
        try:
            return stamp_of(self._prefix + entry)
        except (FileNotFoundError, NotADirectoryError):
            return ""

    def _doubtful(self, stamps: Mapping[str, str]) -> list[str]:
        """The entries that have changed since they were last checked."""
        return [entry for entry, stamp in stamps.items() if stamp and not self._known.get(_key(entry), stamp)]

    @cached_property
    def _known(self) -> FileIndex:
        with FileIndex(self._folder, _ENTRIES) as index:  # leaving it merges the pages that the ranks have written
            return index

    def _read(self, entry: str) -> bool:
        stamp = self._stamp(entry)
        is_whole = read_entry(self._folder / entry) is not None
        if is_whole:
            self.additions.put(_key(entry), True, stamp)
        return is_whole

    def _spread(self, entries: Sequence[str], work: Callable[[str], R]) -> dict[str, R]:
        """Share `work` on rank 0's entries among the ranks. Rank 0 gets the results."""
        comm, mine = self._comm, deal(entries, self._comm)
        shares = comm.each(lambda: [work(entry) for entry in mine])
        return {entry: shares[at % comm.size][at // comm.size] for at, entry in enumerate(entries)}


def deal(values: Sequence[T], comm: Communicator) -> Sequence[T]:
    """This rank's share of rank 0's values, dealt out in turn. No other rank ever holds them all."""
    mine: Any = None
    for rank in range(comm.size):
        share = comm.first(lambda rank=rank: values[rank :: comm.size])  # type: ignore[misc]
        if rank == comm.rank:
            mine = share
    return mine


def _key(entry: str) -> str:
    return entry.rpartition(os.sep)[2].partition(".")[0]


def _write_list(listing: Path, stamps: Mapping[str, str]) -> None:
    if all(stamps.values()):
        # Without the list, the next start only takes longer.
        with suppress(OSError), atomic_file(listing) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(f"{entry}\t{stamp}\n" for entry, stamp in stamps.items())
