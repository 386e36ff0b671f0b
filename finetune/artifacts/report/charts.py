"""Which charts a report has, and what each is for."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from finetune.artifacts.report.history import History, Trace
from finetune.artifacts.report.plot import Chart, Series, chart

LEVEL_BINS = 10
MAX_CURVES = 12
MAX_OWN_CHARTS = 48


def learning_charts(history: History) -> list[Chart]:
    held_out, by_level = Trace(), defaultdict[str, Trace](Trace)
    for line in history.validations:
        held_out.add(line.step, line.loss)
        for level, loss in line.by_level.items():
            by_level[f"level {level}"].add(line.step, loss)
    best = history.best.step if history.best else None
    charts = [
        chart(
            "Held-out loss",
            "The same files, noise and levels every time, so steps compare. A rise means overfitting.",
            _series({"held out": held_out}),
            mark=best,
        ),
        chart(
            "Held-out loss by noise level",
            "High levels decide layout and motion; low levels decide detail.",
            _series(by_level),
            mark=best,
        ),
        chart(
            "Training loss",
            "Mostly the luck of each step's noise. The line is a mean; the faint trace keeps every spike.",
            _series(history.losses, noisy=True),
        ),
        chart(
            "Training loss by noise level",
            "Mean per sample, from clean (0) to pure noise (1), early and late in the run.",
            _loss_by_level(history),
            over="level",
        ),
    ]
    charts += [
        chart(name, "Returned by your own loss function.", _series({name: trace}, noisy=True))
        for name, trace in list(history.values.items())[:MAX_OWN_CHARTS]
    ]
    return [one for one in charts if one]


def health_charts(history: History) -> list[Chart]:
    traces = history.traces
    kinds = {"clips": "grad_norm_video", "stills": "grad_norm_image", "mixed": "grad_norm_mixed"}
    norms = _series({label: traces[name] for label, name in kinds.items()}, noisy=True)
    charts = [
        chart(
            "Gradient norm",
            "Before clipping, by what the update held.",
            norms or _series({"all": traces["grad_norm"]}, noisy=True),
        ),
        chart("Learning rate", "", _series({"rate": traces["lr"]}), linear=True),
        chart("Seconds per step", "", _series({"seconds": traces["seconds"]}, noisy=True)),
        chart("Tokens per second", "", _series({"tokens": traces["tokens_per_second"]}, noisy=True)),
    ]
    occasional = (
        ("loss_scale", "Loss scale", "fp16 lowers it after an overflow."),
        ("frames_lost", "Frames lost", "Cut by parallel.frame_sync: truncate."),
        ("zeroed", "Gradient values zeroed", "Not finite, and set to zero by train.on_nonfinite: zero."),
    )
    charts += [
        chart(title, note, _series({name: traces[name]})) for name, title, note in occasional if traces[name].y.any()
    ]
    return [one for one in charts if one]


def _series(traces: Mapping[str, Trace], noisy: bool = False) -> list[Series]:
    return [Series(name, trace.x, trace.y, noisy) for name, trace in traces.items() if len(trace.x)][:MAX_CURVES]


def _loss_by_level(history: History) -> list[Series]:
    steps, levels, losses = history.draws()
    if not len(steps):
        return []
    first, last = int(steps.min()), int(steps.max())
    quarter = (last - first + 1) // 4
    spans = [(first, first + quarter - 1), (last - quarter + 1, last)] if quarter >= 5 else [(first, last)]
    series = []
    for start, end in spans:
        inside = (steps >= start) & (steps <= end)
        bins = np.clip(levels[inside] * LEVEL_BINS, 0, LEVEL_BINS - 1).astype(int)
        counts = np.bincount(bins)
        x, y = (np.bincount(bins, values[inside])[counts > 0] / counts[counts > 0] for values in (levels, losses))
        series.append(Series(f"steps {start:,} to {end:,}", x, y))
    return series
