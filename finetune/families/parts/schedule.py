"""The shift that a checkpoint's scheduler samples with, and how to give it another."""

import math
from collections.abc import Callable, Mapping
from typing import Any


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
