"""Which samples are kept out of training: those of holdout sources, and the files that `data.holdout` asks for."""

from collections.abc import Collection, Iterator, Mapping
from typing import Final, Literal, NamedTuple

import numpy as np
import xxhash

from finetune.data.media.facts import Cut
from finetune.data.notices import about_files
from finetune.data.sample import PROMPT
from finetune.data.table import Samples, Table, in_blocks
from finetune.errors import counted

UNRECORDED: Final = "unrecorded"
# The `files` of a run's last start; None for a new run. A run that did not record them chose them with no limit.
HeldSoFar = Mapping[str, str] | Literal["unrecorded"] | None

_GIVEN = "source:"  # before the digest of a file that a holdout source names
_ROUNDING = 0.01  # seconds, by which neighbouring shots may seem to overlap


class Split(NamedTuple):
    trained: np.ndarray  # a flag for each row of the table
    held: np.ndarray
    files: dict[str, str]  # the digest and the path of each held-out file
    notices: list[str]


def split_samples(table: Table, count: int, seed: int, so_far: HeldSoFar) -> Split:
    """`count` files are chosen by content, so that no window or copy of one trains."""
    given = _has_role(table, "holdout")
    doubles = _doubles(table, given)
    notices = about_files(
        (sample.path for sample in Samples(table, np.flatnonzero(doubles))),
        "also in a source with `role: holdout`, so not trained on",
    )
    present = {_GIVEN + sample.media.digest: sample.path for sample in Samples(table, np.flatnonzero(given))}
    before = so_far if isinstance(so_far, Mapping) else {}
    # A file that has gone keeps its place among the `count`, since any other may have been trained on.
    kept = dict([(digest, path) for digest, path in before.items() if not digest.startswith(_GIVEN)][:count])
    chosen = np.zeros(len(table), bool)
    if count:
        eligible = _has_role(table, "train") & ~doubles & ~np.char.startswith(table.digest, PROMPT.encode())
        total = int(eligible.sum())
        first_rows = _choose(table, eligible, count, seed, kept, total if so_far == UNRECORDED else total // 2)
        chosen = eligible & np.isin(table.first_row, list(first_rows.values()))
        present |= {digest: table.sample(row).path for digest, row in first_rows.items()}
        if (taken := len(kept.keys() | first_rows.keys())) < count and total:
            notices.append(
                f"`data.holdout` is {count}, but {counted(taken, 'file')} can be held out: it takes whole files, and "
                f"at most half of the {counted(total, 'sample')}. Lower it, or name the held-out footage as a source "
                "with `role: holdout`"
            )
    if isinstance(so_far, Mapping):
        expected = {key: path for key, path in so_far.items() if key in kept or key.startswith(_GIVEN)}
        notices += _changes(expected, present)
    return Split(~(given | doubles | chosen), given | chosen, kept | present, notices)


def _changes(expected: Mapping[str, str], present: Mapping[str, str]) -> list[str]:
    gone = (path for key, path in expected.items() if key not in present)
    added = (path for key, path in present.items() if key not in expected)
    return [
        *about_files(gone, "held out by this run, but gone or changed, so the held-out loss no longer compares"),
        *about_files(added, "held out from now on, but perhaps trained on already, which flatters the held-out loss"),
    ]


def _has_role(table: Table, role: str) -> np.ndarray:
    return np.array([options.role == role for options in table.facts.options], bool)[table.options]


def _doubles(table: Table, given: np.ndarray) -> np.ndarray:
    """The other rows that show frames of the `given` ones. Another shot of the same file may well be trained on."""
    doubles = ~given & np.isin(table.first_row, table.first_row[given])
    cuts: dict[str, list[Cut]] = {}
    for sample in Samples(table, np.flatnonzero(given & np.isin(table.first_row, table.first_row[doubles]))):
        cuts.setdefault(sample.media.digest, []).append(sample.cut)
    for row in np.flatnonzero(doubles).tolist():
        sample = table.sample(row)
        doubles[row] = any(_overlap(sample.cut, cut) for cut in cuts[sample.media.digest])
    return doubles


def _overlap(one: Cut, other: Cut) -> bool:
    if not (one.fps and other.fps):
        return True
    end = min(cut.start + cut.frames / cut.fps for cut in (one, other))
    return max(one.start, other.start) < end - min(_ROUNDING, 0.5 / max(one.fps, other.fps))


def _choose(
    table: Table, eligible: np.ndarray, count: int, seed: int, kept: Collection[str], most: int
) -> dict[str, int]:
    """The digest and first row of the files `kept` from before, and of further ones while `most` samples allow."""
    sizes = np.bincount(table.first_row[eligible], minlength=len(table))  # the samples of a file, at its first row
    candidates = np.flatnonzero(sizes)
    chosen = {digest: row for row, digest in _digests(table, candidates) if digest in kept} if kept else {}
    wanted, room = count - len(kept), most - sum(sizes[row] for row in chosen.values())
    if wanted:
        for row, digest in _digests(table, _shuffled(table, candidates, seed)):
            if digest not in kept and sizes[row] <= room:
                chosen[digest] = row
                wanted, room = wanted - 1, room - sizes[row]
                if not wanted:
                    break
    return chosen


def _shuffled(table: Table, rows: np.ndarray, seed: int) -> np.ndarray:
    """In the order of `key_of(seed, digest)`, which is spelt out here since that takes ten times as long."""
    keys = (xxhash.xxh3_128_intdigest(f'[{seed}, "{digest}"]'.encode()) >> 64 for _, digest in _digests(table, rows))
    return rows[np.argsort(np.fromiter(keys, np.uint64, len(rows)))]


def _digests(table: Table, rows: np.ndarray) -> Iterator[tuple[int, str]]:
    for block in in_blocks(rows):
        yield from zip(block.tolist(), map(bytes.decode, table.digest[block].tolist()), strict=True)
