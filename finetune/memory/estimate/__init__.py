"""How much memory a step takes, from the model's config alone."""

from finetune.memory.estimate.estimator import OWN_METHOD, Estimator, Footprint, NoEstimate, upper_bound
from finetune.memory.estimate.inputs import Shape

__all__ = ["OWN_METHOD", "Estimator", "Footprint", "NoEstimate", "Shape", "upper_bound"]
