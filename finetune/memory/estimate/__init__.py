"""How much memory a step takes, from the model's config alone."""

from finetune.memory.estimate.estimator import OWN_METHOD, Estimator, Footprint, NoEstimate, upper_bound

__all__ = ["OWN_METHOD", "Estimator", "Footprint", "NoEstimate", "upper_bound"]
