"""What is computed in training: the noised batches, the forward passes and the loss. Start at `method.py`."""

from finetune.methods.method import Loss, Method
from finetune.methods.roles import Models, Role
from finetune.methods.work_item import Rng, WorkItem

__all__ = ["Loss", "Method", "Models", "Rng", "Role", "WorkItem"]
