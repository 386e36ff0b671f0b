"""The shift that a checkpoint's scheduler samples with."""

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
