"""Which charts a report has, and what each is for."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from finetune.artifacts.best import score_label
from finetune.artifacts.report.history import History, Points, RoleHistory
from finetune.artifacts.report.plot import Chart, Series, chart

MAX_CURVES = 12
MAX_OWN_CHARTS = 48

_HELD_OUT = "The same files, noise and levels every time, so steps compare. A rise means overfitting."
_ROLLOUTS = "The mean over held-out clips, each generated from its first frame and scored against the real one."
_DRIFT = "How far the predictions have moved from the base model's, as a share of their size. Learning moves them too."
_OF_STREAM = {"video": "The picture alone.", "audio": "The sound alone, as a mean over the clips that have any."}
_TRAINING = "Mostly the luck of each step's noise. The line is a mean; the faint trace keeps every spike."


class ExpertLoss(NamedTuple):
    name: str
    training: float  # over its last updates
    held_out: float | None  # at the last validation


def expert_losses(history: History) -> list[ExpertLoss]:
    """Empty where the model has one denoiser."""
    held_out = history.validations[-1].by_expert if history.validations else {}
    return [
        ExpertLoss(_label(name, _in_words(expert)), losses.lately(), None if name else held_out.get(expert))
        for name, role in history.roles.items()
        for denoiser, losses in role.losses.items()
        if losses and (expert := history.expert(denoiser))
    ]


def learning_charts(history: History) -> list[Chart]:
    by_level = defaultdict[str, Points](Points)
    for line in history.validations:
        for level, loss in line.by_level.items():
            by_level[f"level {level}"].add(line.step, loss)
    best = history.best.step if history.best else None
    charts = [
        chart(
            "Held-out loss",
            _HELD_OUT,
            _series(_held_out_by_expert(history) | {"held out": _held_out(history)}),
            mark=best,
        ),
        *(
            chart(f"Held-out loss, {name}", _OF_STREAM[name], _series({"held out": points}), mark=best)
            for name, points in _held_out_by_stream(history).items()
        ),
        chart(
            "Held-out loss by noise level",
            "High levels decide composition and motion; low levels decide detail.",
            _series(by_level),
            mark=best,
        ),
        *(
            chart(title, _ROLLOUTS, _series({"held out": points}), mark=best)
            for title, points in _rollout_scores(history).items()
        ),
        chart("Drift from the base model", _DRIFT, _series(_drift(history)), mark=best, linear=True),
        chart("Training loss", _TRAINING, _series(_training_losses(history), noisy=True)),
        *(
            chart(f"Training loss, {name}", _OF_STREAM[name], _series({name: points}, noisy=True))
            for name, points in _training_by_stream(history).items()
        ),
        chart(
            "Training loss by noise level",
            "The picture's mean per sample, from clean (0) to pure noise (1), early and late in the run.",
            [series for name, role in history.roles.items() for series in _loss_by_level(name, role)][:MAX_CURVES],
            over="level",
        ),
    ]
    for name in history.value_names[:MAX_OWN_CHARTS]:
        values = {_label(role, name): one.values[name] for role, one in history.roles.items() if name in one.values}
        charts.append(chart(name, "Named by your loss, your method or the optimizer.", _series(values, noisy=True)))
    for name, points in list(history.logged.items())[:MAX_OWN_CHARTS]:
        charts.append(chart(name, "Logged by your own code.", _series({name: points})))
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


def comparison_charts(runs: Mapping[str, History]) -> list[Chart]:
    """Each has a curve for each run, in the run's colour. Experts and roles get charts of their own."""
    series: dict[tuple[str, str], list[Series]] = defaultdict(list)  # by the kind of chart, and what it is of
    for place, (name, run) in enumerate(runs.items()):
        curves = {
            "Held-out loss": {"": _held_out(run)} | _held_out_by_expert(run) | _held_out_by_stream(run),
            "Drift": _drift(run),
            "Training loss": _training_losses(run, plain="") | _training_by_stream(run),
            "Gradient norm": {role or "": one.metrics["grad_norm"] for role, one in run.roles.items()},
            "Learning rate": {role or "": one.metrics["lr"] for role, one in run.roles.items()},
            "Seconds per step": {"": run.metrics["seconds"]},
        }
        for kind, parts in curves.items():
            for part, points in parts.items():
                noisy = kind not in ("Held-out loss", "Drift", "Learning rate")
                series[kind, part].append(Series(name, points.x, points.y, noisy, place))
    notes = {
        "Held-out loss": _HELD_OUT,
        "Drift": _DRIFT,
        "Training loss": _TRAINING,
        "Gradient norm": "Before clipping.",
    }
    linear = ("Drift", "Learning rate")
    charts = [
        chart(f"{kind}, {part}" if part else kind, notes.get(kind, ""), lines, linear=kind in linear)
        for (kind, part), lines in sorted(series.items(), key=lambda item: list(curves).index(item[0][0]))
    ]
    scores: dict[str, list[Series]] = defaultdict(list)
    for place, (name, run) in enumerate(runs.items()):
        for title, points in _rollout_scores(run).items():
            scores[title].append(Series(name, points.x, points.y, False, place))
    return [one for one in (*(chart(title, _ROLLOUTS, lines) for title, lines in scores.items()), *charts) if one]


def _rollout_scores(history: History) -> dict[str, Points]:
    """By the title of their chart."""
    curves = defaultdict[str, Points](Points)
    for line in history.validations:
        for name, score in line.scores.items():
            curves[f"Rollouts: {score_label(name)}"].add(line.step, score)
    return dict(list(curves.items())[:MAX_OWN_CHARTS])


def _held_out(history: History) -> Points:
    points = Points()
    for line in history.validations:
        points.add(line.step, line.loss)
    return points


def _held_out_by_expert(history: History) -> dict[str, Points]:
    """Empty unless two experts train, since the loss of one is the whole loss."""
    curves = defaultdict[str, Points](Points)
    for line in history.validations:
        for expert, loss in line.by_expert.items():
            curves[_in_words(expert)].add(line.step, loss)
    return curves if len(curves) > 1 else {}


def _held_out_by_stream(history: History) -> dict[str, Points]:
    curves = {name: Points() for name in _OF_STREAM}
    for line in history.validations:
        for name, points in curves.items():
            points.add(line.step, line.by_stream.get(name))
    return {name: points for name, points in curves.items() if points}


def _drift(history: History) -> dict[str, Points]:
    """By stream."""
    curves = defaultdict[str, Points](Points)
    for line in history.validations:
        for name, drift in line.drift.items():
            curves[name].add(line.step, drift)
    return dict(list(curves.items())[:MAX_CURVES])


def _training_by_stream(history: History) -> dict[str, Points]:
    """Of the first role, which is the one that is validated."""
    return next((role.streams for role in history.roles.values()), {})


def _training_losses(history: History, plain: str | None = None) -> dict[str, Points]:
    """`plain` is what to call a denoiser that is no expert, in place of its name."""
    curves = {}
    for name, role in history.roles.items():
        for denoiser, losses in role.losses.items():
            expert = history.expert(denoiser)
            curves[_label(name, _in_words(expert) if expert else denoiser if plain is None else plain)] = losses
    return curves


def _in_words(expert: str) -> str:
    return expert.replace("_", " ")


def _norms(role: RoleHistory) -> dict[str, Points]:
    kinds = {"clips": "grad_norm_video", "stills": "grad_norm_image", "mixed": "grad_norm_mixed"}
    norms = {label: role.metrics[name] for label, name in kinds.items() if role.metrics[name]}
    return norms or {"all": role.metrics["grad_norm"]}


def _label(role: str | None, name: str) -> str:
    return ": ".join(filter(None, (role, name)))


def _by_role(
    history: History, curves_of: Callable[[RoleHistory], Mapping[str, Points]], noisy: bool = False
) -> list[Series]:
    curves: dict[str, Points] = {}
    for name, role in history.roles.items():
        curves |= {_label(name, label): points for label, points in curves_of(role).items()}
    return _series(curves, noisy)


def _series(curves: Mapping[str, Points], noisy: bool = False) -> list[Series]:
    return [Series(name, one.x, one.y, noisy) for name, one in curves.items() if one][:MAX_CURVES]


def _loss_by_level(name: str | None, role: RoleHistory) -> list[Series]:
    return [
        Series(_label(name, f"steps {span.first:,} to {span.last:,}"), span.levels, span.losses)
        for span in role.by_level.early_and_late()
    ]
