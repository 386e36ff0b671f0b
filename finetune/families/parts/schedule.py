"""The shift that a checkpoint's scheduler samples with, and how to give it another."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from finetune.errors import UserError

_LEAST_LEVEL = 0.001  # of a stock flow scheduler, before its shift


@dataclass(frozen=True)
class Student:
    """How a distilled model samples."""

    steps: int
    shift: float
    scheduler: Mapping[str, Any]  # the FlowMatchEulerDiscreteScheduler with which its stock pipeline does the same

    def stock_scheduler(self) -> Any:
        from diffusers import FlowMatchEulerDiscreteScheduler

        return FlowMatchEulerDiscreteScheduler(**self.scheduler)


def few_step_settings(steps: int, shift: float) -> dict[str, Any]:
    """For a pipeline that leaves the spacing to its scheduler, so that it visits 1, 1 - 1/steps, ... after `shift`.

    Left alone, the scheduler would spend its last step at a level near 0. `shift_terminal` stretches its levels to end
    at ours, and one smaller shift makes all the others ours too.
    """
    if steps == 1:
        return {"shift": shift, "stochastic_sampling": True}
    bend = (1 - 1 / shift) * (1 - 1 / steps)
    # The root of (1 - 1/s) * (1 - the least level after a shift by s) = bend, as a quadratic in s.
    a, b, c = bend * _LEAST_LEVEL, (bend - 1) * (1 - _LEAST_LEVEL), 1 - _LEAST_LEVEL
    if b * b < 4 * a * c:
        raise UserError(f"No stock scheduler takes {steps} steps at a shift of {shift:g}. Lower `objective.shift`.")
    smaller = 2 * c / (math.sqrt(b * b - 4 * a * c) - b)
    return {"shift": smaller, "shift_terminal": shift / (steps + shift - 1), "stochastic_sampling": True}


def scheduler_shift(config: Mapping[str, Any]) -> Callable[[int], float]:
    """The shift for a sample of so many tokens, from a scheduler's config. 1 where it is not a flow scheduler."""
    if not config.get("use_dynamic_shifting") or "base_shift" not in config:
        shift = config["flow_shift"] if config.get("use_flow_sigmas") else config.get("shift", 1.0)
        return lambda tokens: float(shift)
    start, end = config["base_image_seq_len"], config["max_image_seq_len"]
    slope = (config["max_shift"] - config["base_shift"]) / (end - start)

    def dynamic(tokens: int) -> float:
        # The stock pipelines extend this line beyond both of its ends.
        mu = config["base_shift"] + slope * (tokens - start)
        return mu if config.get("time_shift_type") == "linear" else math.exp(mu)

    return dynamic


def shift_settings(config: Mapping[str, Any], shift: float) -> dict[str, Any] | None:
    """What makes a scheduler of this config sample with `shift`. None if it spaces its steps by another rule."""
    if any(config.get(f"use_{rule}_sigmas") for rule in ("karras", "exponential", "beta")):
        return None
    fixed = {"use_dynamic_shifting": False} if config.get("use_dynamic_shifting") else {}
    if config.get("use_flow_sigmas"):
        return {"flow_shift": shift, **fixed}
    return {"shift": shift, **fixed} if "shift" in config else None


def shifted_scheduler(scheduler: Any, shift: float | None) -> Any:
    """A fresh copy of the scheduler that samples with `shift`, or with its own if that is None."""
    settings = {} if shift is None else shift_settings(scheduler.config, shift)
    if settings is None:
        raise ValueError(f"This {type(scheduler).__name__} has no shift.")
    return type(scheduler).from_config(scheduler.config, **settings)
