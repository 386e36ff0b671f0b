"""`objective.guidance`: training a guidance-distilled model without wearing its guidance away.

Such a model predicts p = u + g (c - u) in one pass, where c and u are what an undistilled one would predict with the
prompt and without it. The data's target v is c's, so the plain loss pulls p towards c. The target that suits p is
u + g (v - u), and the model itself gives u for the null prompt. Fitting c = u + (p - u) / g to v is the same, with a
loss g^2 times smaller: one on the plain loss's scale, whose prediction a custom loss can read as it reads any other.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from finetune.core.batch import Batch, Tensors
from finetune.methods.roles import Models
from finetune.methods.work_item import WorkItem


def guidance_remover(item: WorkItem, models: Models) -> Callable[[Tensors], Tensors]:
    """From p to c, for every stream. The pass for u runs now, so that it is over before another keeps activations."""
    if item.guidance == 1:
        return lambda predictions: predictions
    null = models.predict_streams(models.turn, without_prompt(item), grad=False)
    return lambda predictions: {name: torch.lerp(null[name], p, 1 / item.guidance) for name, p in predictions.items()}


def without_prompt(item: WorkItem) -> Batch:
    return replace(item.batch, conditions=item.batch.conditions | item.null_text)
