"""What the losses of single samples say: how the loss depends on the noise level, and which files are hard.

Both summaries have a bounded size. They depend on the lines alone, and not on when those were read.
"""

from dataclasses import dataclass, field
from itertools import compress
from math import exp, isqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.artifacts.report.journal import MetricsLine

LEVEL_BINS = 10
MAX_MARKS = 512
BLOCK = 2048  # samples that are scored at once
MAX_FILES = 20_000
_FEWEST = 8  # samples from which the usual loss is judged
_REFITS = 6


class Draws(NamedTuple):
    """Some samples of one model's updates. A long run has millions, so they are kept as columns."""

    model: tuple[str | None, str | None]  # the role and the denoiser
    levels: list[float]
    losses: list[float]  # without their sources' weights
    files: list[str]  # empty if the line does not say


def draws(line: MetricsLine) -> Draws:
    """Of the picture alone: with its sound's loss added, every clip that has sound would seem hard."""
    return _draws(line, line.video_losses, []) if line.video_losses else _draws(line, line.losses, line.weights)


def audio_draws(line: MetricsLine) -> Draws:
    return _draws(line, line.audio_losses, [])


def _draws(line: MetricsLine, weighted: list[float | None], by: list[float]) -> Draws:
    """Those with a finite loss. Preserved samples have another target, so their losses do not compare."""
    count, model = len(weighted), (line.role, line.denoiser)
    columns = line.levels, weighted, by or [1.0] * count, line.preserved or [False] * count
    if not count or any(len(column) != count for column in columns):
        return Draws(model, [], [], [])
    levels, losses, weights, preserved = np.array(columns, float)  # None becomes NaN
    usable = np.isfinite(levels) & np.isfinite(losses) & (weights > 0) & (preserved == 0)
    files = list(compress(line.samples, usable.tolist())) if len(line.samples) == count else []
    return Draws(model, levels[usable].tolist(), (losses[usable] / weights[usable]).tolist(), files)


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

    def add(self, step: int, drawn: Draws) -> None:
        if not drawn.losses:
            return
        if self._updates % self._stride == 0:
            self._marks.append((self._step, step, np.array(self._totals)))
            if len(self._marks) > MAX_MARKS:
                self._marks, self._stride = self._marks[::2], 2 * self._stride
        self._updates, self._step = self._updates + 1, step
        for level, loss in zip(drawn.levels, drawn.losses, strict=True):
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


class FileScores:
    """Each file's loss against that of other samples at the same noise level, around the same time of the run."""

    def __init__(self) -> None:
        self._settled = _Tally()
        self._recent: dict[object, Draws] = {}  # by model

    def add(self, drawn: Draws) -> None:
        if not drawn.files:
            return
        recent = self._recent.setdefault(drawn.model, Draws(drawn.model, [], [], []))
        recent.levels.extend(drawn.levels)
        recent.losses.extend(drawn.losses)
        recent.files.extend(drawn.files)
        # A block is settled only once another follows it, so that the newest samples always have enough company.
        while len(recent.files) >= 2 * BLOCK:
            self._settled.score(recent, BLOCK)
            del recent.levels[:BLOCK], recent.losses[:BLOCK], recent.files[:BLOCK]
            if len(self._settled.counts) > MAX_FILES:
                self._settled = self._settled.highest(MAX_FILES // 2)

    def hardest(self, count: int) -> list[HardFile]:
        """The files above the usual loss, from the highest down."""
        tally = _Tally(self._settled.totals.copy(), self._settled.counts.copy())
        for recent in self._recent.values():
            tally.score(recent, len(recent.files))
        if len(tally.counts) < 2:
            return []
        top = tally.highest(count)
        files = [HardFile(path, exp(top.totals[path] / draws), draws) for path, draws in top.counts.items()]
        return [file for file in files if round(file.ratio, 2) > 1]


@dataclass
class _Tally:
    """By file, in one order: the sum of the logarithms of its loss over the usual one, and their number."""

    totals: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def score(self, drawn: Draws, first: int) -> None:
        levels, losses = np.array(drawn.levels[:first]), np.array(drawn.losses[:first])
        positive = losses > 0
        if positive.sum() < _FEWEST:
            return
        excesses = _excess(levels[positive], np.log(losses[positive])).tolist()
        for file, excess in zip(compress(drawn.files, positive.tolist()), excesses, strict=True):
            self.totals[file] = self.totals.get(file, 0.0) + excess
            self.counts[file] = self.counts.get(file, 0) + 1

    def highest(self, count: int) -> "_Tally":
        """From the highest mean down."""
        means = np.fromiter(self.totals.values(), float) / np.fromiter(self.counts.values(), float)
        files = list(self.totals)
        top = [files[place] for place in np.argsort(-means, kind="stable")[:count].tolist()]
        return _Tally({file: self.totals[file] for file in top}, {file: self.counts[file] for file in top})


def _excess(levels: NDArray[np.float64], log_losses: NDArray[np.float64]) -> NDArray[np.float64]:
    """What a curve over the levels, and a steady trend over time, leave unexplained. Its median is 0."""
    levels = levels.clip(1e-3, 1 - 1e-3)
    logits = np.log(levels / (1 - levels))  # losses are steep near both ends of the levels, and less so over these
    pieces = isqrt(len(levels)) // 2  # of a broken line, with equally many samples under each
    knots = np.unique(np.quantile(logits, np.linspace(0, 1, pieces + 1)))
    hats = [np.interp(logits, knots, peak) for peak in np.eye(len(knots))]
    terms = np.column_stack([*hats, np.linspace(-1, 1, len(levels))])
    weights, ridge = np.ones(len(levels)), 1e-9 * np.eye(terms.shape[1])
    for _ in range(_REFITS):  # towards the least absolute errors, so that a hard file does not lift the curve
        weighted = terms.T * weights
        excess = log_losses - terms @ np.linalg.solve(weighted @ terms + ridge, weighted @ log_losses)
        weights = 1 / np.maximum(np.abs(excess), 0.02)
    return excess - np.median(excess)
