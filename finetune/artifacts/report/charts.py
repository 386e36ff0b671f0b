"""Which charts a report has, and what each is for."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from finetune.artifacts.report.history import History, Points, RoleHistory
from finetune.artifacts.report.plot import Chart, Series, chart

LEVEL_BINS = 10
MAX_CURVES = 12
MAX_OWN_CHARTS = 48


def learning_charts(history: History) -> list[Chart]:
    held_out, by_level = Points(), defaultdict[str, Points](Points)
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
            "High levels decide composition and motion; low levels decide detail.",
            _series(by_level),
            mark=best,
        ),
        chart(
            "Training loss",
            "Mostly the luck of each step's noise. The line is a mean; the faint trace keeps every spike.",
            _by_role(history, lambda role: role.losses, noisy=True),
        ),
        chart(
            "Training loss by noise level",
            "Mean per sample, from clean (0) to pure noise (1), early and late in the run.",
            [series for name, role in history.roles.items() for series in _loss_by_level(name, role)][:MAX_CURVES],
            over="level",
        ),
    ]
    for name in history.value_names[:MAX_OWN_CHARTS]:
        values = {_label(role, name): one.values[name] for role, one in history.roles.items() if name in one.values}
        charts.append(chart(name, "Named by your loss, your method or the optimizer.", _series(values, noisy=True)))
    return [one for one in charts if one]


def health_charts(history: History) -> list[Chart]:
    metrics = history.metrics
    charts = [
        chart("Gradient norm", "Before clipping, by what the update held.", _by_role(history, _norms, noisy=True)),
        chart("Learning rate", "", _by_role(history, lambda role: {"rate": role.metrics["lr"]}), linear=True),
        chart("Seconds per step", "", _series({"seconds": metrics["seconds"]}, noisy=True)),
        chart("Tokens per second", "", _series({"tokens": metrics["tokens_per_second"]}, noisy=True)),
    ]
    occasional = (
        ("loss_scale", "Loss scale", "fp16 lowers it after an overflow."),
        ("frames_lost", "Frames lost", "Cut by parallel.frame_sync: truncate."),
        ("zeroed", "Gradient values zeroed", "Not finite, and set to zero by train.on_nonfinite: zero."),
    )
    charts += [
        chart(title, note, _series({name: metrics[name]})) for name, title, note in occasional if metrics[name].y.any()
    ]
    return [one for one in charts if one]


def _norms(role: RoleHistory) -> dict[str, Points]:
    kinds = {"clips": "grad_norm_video", "stills": "grad_norm_image", "mixed": "grad_norm_mixed"}
    norms = {label: role.metrics[name] for label, name in kinds.items() if len(role.metrics[name].x)}
    return norms or {"all": role.metrics["grad_norm"]}


def _label(role: str | None, name: str) -> str:
    return f"{role}: {name}" if role else name


def _by_role(
    history: History, curves_of: Callable[[RoleHistory], Mapping[str, Points]], noisy: bool = False
) -> list[Series]:
    curves: dict[str, Points] = {}
    for name, role in history.roles.items():
        curves |= {_label(name, label): points for label, points in curves_of(role).items()}
    return _series(curves, noisy)


def _series(curves: Mapping[str, Points], noisy: bool = False) -> list[Series]:
    return [Series(name, one.x, one.y, noisy) for name, one in curves.items() if len(one.x)][:MAX_CURVES]


def _loss_by_level(name: str | None, role: RoleHistory) -> list[Series]:
    steps, levels, losses = role.sample_losses()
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
        series.append(Series(_label(name, f"steps {start:,} to {end:,}"), x, y))
    return series
