"""Scoring a generated clip against the real one: PSNR, and the user's own metrics."""

from collections.abc import Callable, Mapping
from math import log10
from typing import Any, SupportsFloat

import numpy as np

from finetune.config.monitoring import LOSS, PSNR, STREAM_LOSSES, ValidationSettings
from finetune.core.plugins import check_takes, import_named
from finetune.errors import UserError

Metric = Callable[[np.ndarray, np.ndarray], SupportsFloat]  # of the generated and the real frames, uint8 [F,H,W,3]

MAX_PSNR = 100.0  # of equal clips, since JSON has no infinity


def psnr(generated: np.ndarray, real: np.ndarray) -> float:
    """In dB, from the mean squared error of all the frames together."""
    pairs = zip(generated, real, strict=True)
    error = sum(int(np.square(ours.astype(np.int64) - theirs).sum()) for ours, theirs in pairs) / real.size
    return min(MAX_PSNR, 10 * log10(255**2 / error)) if error else MAX_PSNR


def one_number(value: Any, subject: str) -> float:
    """From a Python number, or an array or tensor of one element."""
    try:
        return (value.item() if hasattr(value, "item") else value).__float__()
    except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
        found = f"has the shape {list(value.shape)}" if hasattr(value, "shape") else f"is {repr(value)[:80]}"
        raise UserError(f"{subject} must be one number, but it {found}.") from None


def gather_metrics(settings: ValidationSettings, given: Mapping[str, Metric] | None) -> dict[str, Metric]:
    """Those of the recipe and of `Trainer`'s argument. Refuses a `validation.best` that nothing would score."""
    if not isinstance(given, Mapping | None):
        raise UserError('`metrics` must name each function, as in metrics={"name": f}.')
    metrics = dict(given or {})
    for name, reference in settings.metrics.items():
        if name in metrics:
            raise UserError(f"Both `validation.metrics` and Trainer(metrics=...) have `{name}`. Remove one.")
        metrics[name] = import_named(reference, f"validation.metrics.{name}")
    for name, metric in metrics.items():
        if not isinstance(name, str) or name in ("", LOSS, PSNR) or name.startswith(f"{LOSS}_"):
            raise UserError(f"A metric cannot be named {name!r}. Use text other than {PSNR}, {LOSS} or {LOSS}_...")
        check_takes(metric, ("generated", "real"), f"The metric `{name}`")
    if metrics and not settings.rollouts:
        raise UserError(
            f"The metric `{next(iter(metrics))}` scores rollouts of held-out clips, and this run makes none. Set "
            "`validation.rollouts` to their number."
        )
    _check_best(settings, metrics)
    return metrics


def _check_best(settings: ValidationSettings, metrics: Mapping[str, Metric]) -> None:
    best, higher = settings.best, settings.higher_is_better
    if best in metrics:
        if higher is None:
            raise UserError(f"`validation.best` is {best}. Set `validation.higher_is_better` to true or false.")
    elif best not in (LOSS, PSNR, *STREAM_LOSSES):
        raise UserError(
            f"`validation.best` is {best}, but this run's scores are: {', '.join([LOSS, PSNR, *metrics])}. Correct it, "
            "or name that function in `validation.metrics` or Trainer(metrics=...)."
        )
    elif higher not in (None, best == PSNR):
        raise UserError(f"A {'lower' if higher else 'higher'} {best} is better. Remove `validation.higher_is_better`.")
    elif best == PSNR and not settings.rollouts:
        raise UserError("`validation.best` is psnr, which scores rollouts. Set `validation.rollouts` to their number.")
