"""How much memory a step and the other stages of a run take, from the model's config alone."""

from finetune.memory.estimate.estimator import OWN_METHOD, Estimator, Footprint, NoEstimate, upper_bound
from finetune.memory.estimate.stages import Stage, Stages

__all__ = ["OWN_METHOD", "Estimator", "Footprint", "NoEstimate", "Stage", "Stages", "upper_bound"]
