"""The learning rate, as a pure function of how many updates have been applied.

The schedules are our own because torch's and diffusers' are objects that count their own steps and remember their first
rate. A function has nothing to save, and a rate or a length that changes at a resume simply takes effect.
"""

import math

from finetune.config.training import OptimizerSettings


def learning_rate(settings: OptimizerSettings, applied: int, steps: int) -> float:
    """The rate of the update that follows `applied` others, in a run of `steps`."""
    assert settings.lr is not None
    if applied < settings.warmup_steps:
        return settings.lr * (applied + 1) / settings.warmup_steps
    if settings.schedule == "multistep":
        passed = sum(applied >= milestone for milestone in settings.milestones)
        return max(settings.min_lr, settings.lr * settings.gamma**passed)
    span = max(1, steps - settings.warmup_steps)
    done = min(applied - settings.warmup_steps, span)
    match settings.schedule:
        case "constant":
            return settings.lr
        case "linear":
            share = 1 - done / span
        case "polynomial":
            share = (1 - done / span) ** settings.power
        case "cosine":
            share = _cosine(done / span)
        case "cosine_with_restarts":
            share = _cosine(done * settings.cycles % span / span if done < span else 1)
    return settings.min_lr + (settings.lr - settings.min_lr) * share


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
