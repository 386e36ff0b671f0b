"""What the losses of single samples say: how the loss depends on the noise level, and which files are hard.

Both summaries have a bounded size. They depend on the lines alone, and not on when those were read.
"""

import heapq
from collections.abc import Iterable
from math import exp, isfinite, isqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.artifacts.report.journal import MetricsLine

LEVEL_BINS = 10
MAX_MARKS = 512
BLOCK = 2048  # samples that are scored at once
MAX_FILES = 20_000
_FEWEST = 8  # samples from which the usual loss is judged
_REFITS = 8


class Draw(NamedTuple):
    """One sample in one update."""

    level: float
    loss: float  # without its source's weight
    file: str | None
    model: tuple[str | None, str | None]  # the role and the denoiser


def draws(line: MetricsLine) -> list[Draw]:
    """Those with a finite loss. Preserved samples have another target, so their losses do not compare."""
    count, model = len(line.losses), (line.role, line.denoiser)
    files = line.samples if len(line.samples) == count else [None] * count
    columns = line.levels, line.losses, files, line.weights or [1.0] * count, line.preserved or [False] * count
    if any(len(column) != count for column in columns):
        return []
    return [
        Draw(level, loss / weight, file, model)
        for level, loss, file, weight, preserved in zip(*columns, strict=True)
        if level is not None and loss is not None and isfinite(level + loss) and weight > 0 and not preserved
    ]


class Span(NamedTuple):
    """The mean level and loss in each bin of levels, over some steps."""

    first: int
    last: int
    levels: NDArray[np.float64]
    losses: NDArray[np.float64]


class LossByLevel:
    """Running totals by bin of levels. Copies from along the way give the totals of any part of the run."""

    def __init__(self) -> None:
        self._totals = [[0.0, 0.0, 0.0] for _ in range(LEVEL_BINS)]  # count, levels, losses
        self._marks: list[tuple[int, int, NDArray[np.float64]]] = []  # two steps, and the totals between them
        self._updates, self._stride, self._step = 0, 1, 0

    def add(self, step: int, drawn: list[Draw]) -> None:
        if not drawn:
            return
        if self._updates % self._stride == 0:
            self._marks.append((self._step, step, np.array(self._totals)))
            if len(self._marks) > MAX_MARKS:
                self._marks, self._stride = self._marks[::2], 2 * self._stride
        self._updates, self._step = self._updates + 1, step
        for level, loss, _, _ in drawn:
            totals = self._totals[int(level * LEVEL_BINS) if 0 <= level < 1 else -1 if level >= 1 else 0]
            totals[0] += 1
            totals[1] += level
            totals[2] += loss

    def early_and_late(self) -> list[Span]:
        """The first and the last quarter of the run, or all of a short one."""
        if not self._marks:
            return []
        first, now, quarter = self._marks[0][1], np.array(self._totals), len(self._marks) // 4
        if quarter < 5:
            return [_span(first, self._step, now)]
        (end, _, early), (_, start, before) = self._marks[quarter], self._marks[-quarter]
        return [_span(first, end, early), _span(start, self._step, now - before)]


def _span(first: int, last: int, totals: NDArray[np.float64]) -> Span:
    counts, levels, losses = totals[totals[:, 0] > 0].T
    return Span(first, last, levels / counts, losses / counts)


class HardFile(NamedTuple):
    path: str
    ratio: float  # its loss over the usual one, as a geometric mean
    draws: int


Scores = dict[str, tuple[float, int]]  # by file: the sum of its log ratios, and their number


class FileScores:
    """Each file's loss against that of other samples at the same noise level, around the same time of the run."""

    def __init__(self) -> None:
        self._settled: Scores = {}
        self._recent: list[Draw] = []

    def add(self, drawn: list[Draw]) -> None:
        self._recent += [draw for draw in drawn if draw.loss > 0 and draw.file is not None]
        # A block is settled only once another follows it, so that the newest samples always have enough company.
        while len(self._recent) >= 2 * BLOCK:
            _score(self._recent[:BLOCK], self._settled)
            del self._recent[:BLOCK]
            if len(self._settled) > MAX_FILES:
                self._settled = dict(_highest(self._settled, MAX_FILES // 2))

    def hardest(self, count: int) -> list[HardFile]:
        """The files above the usual loss, from the highest down."""
        scores = self._settled.copy()
        _score(self._recent, scores)
        if len(scores) < 2:
            return []
        files = [HardFile(path, exp(total / draws), draws) for path, (total, draws) in _highest(scores, count)]
        return [file for file in files if round(file.ratio, 2) > 1]


def _highest(scores: Scores, count: int) -> Iterable[tuple[str, tuple[float, int]]]:
    return heapq.nlargest(count, scores.items(), key=lambda item: item[1][0] / item[1][1])


def _score(drawn: list[Draw], scores: Scores) -> None:
    for model in dict.fromkeys(draw.model for draw in drawn):
        levels, losses, files, _ = zip(*(draw for draw in drawn if draw.model == model), strict=True)
        if len(files) >= _FEWEST:
            for file, excess in zip(files, _excess(np.array(levels), np.log(losses)).tolist(), strict=True):
                total, count = scores.get(file, (0.0, 0))
                scores[file] = total + excess, count + 1


def _excess(levels: NDArray[np.float64], log_losses: NDArray[np.float64]) -> NDArray[np.float64]:
    """What a curve over the levels, and a steady trend over time, leave unexplained. Its median is 0."""
    levels = levels.clip(1e-3, 1 - 1e-3)
    logits = np.log(levels / (1 - levels))  # losses are steep near both ends of the levels, and less so over these
    pieces = isqrt(len(levels)) // 2  # of a broken line, with equally many samples under each
    knots = np.unique(np.quantile(logits, np.linspace(0, 1, pieces + 1)))
    hats = [np.interp(logits, knots, peak) for peak in np.eye(len(knots))]
    terms = np.column_stack([*hats, np.linspace(-1, 1, len(levels))])
    weights = np.ones(len(levels))
    for _ in range(_REFITS):  # towards the least absolute errors, so that a hard file does not lift the curve
        weighted = terms.T * weights
        excess = log_losses - terms @ np.linalg.lstsq(weighted @ terms, weighted @ log_losses, rcond=1e-10)[0]
        weights = 1 / np.maximum(np.abs(excess), 0.02)
    return excess - np.median(excess)
