"""Diffusion-DPO (Wallace et al., 2023). Each clip `a.mp4` is preferred to the `a.rejected.mp4` beside it."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from finetune import Batch, Method, Recipe, StreamSpec, UserError
from finetune.methods import Loss, Models, Rng, Role, WorkItem


class DPO(Method):
    roles = (Role("policy"), Role("reference", trains=False))

    def __init__(self, beta: float = 500.0) -> None:
        self.beta = beta  # the higher, the closer the policy stays to the reference
        self.streams = {"rejected": StreamSpec(aligned=True)}

    def configure(self, recipe: Recipe) -> None:
        if recipe.objective.chunks:
            raise UserError("DPO compares whole clips. Remove `objective.chunks`.")

    def loss(self, item: WorkItem, models: Models, rng: Rng) -> Loss:
        # Both clips get the same noise and levels, so that their errors differ by the clips alone.
        chosen, clean = item.batch, item.batch.streams["rejected"].clean
        noisy, target = self.objective.corrupt(clean, chosen.noise, chosen.levels)
        rejected = replace(chosen, clean=clean, noisy=noisy, target=target)

        def error(role: str, batch: Batch) -> Tensor:
            return item.mean((models.predict(role, batch) - batch.target).square())

        reference_gap = error("reference", rejected) - error("reference", chosen)
        margin = error("policy", rejected) - error("policy", chosen) - reference_gap
        return Loss(-F.logsigmoid(self.beta * margin), {"accuracy": margin > 0})
