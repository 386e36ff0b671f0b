"""A training method: its forward passes and its loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor

from finetune.config.recipe import Recipe
from finetune.core.batch import VIDEO, Batch, StreamSpec, Tensors
from finetune.core.objective import Objective
from finetune.families.base import Family
from finetune.methods.custom import LossFunction, custom_errors
from finetune.methods.guidance import guidance_remover
from finetune.methods.roles import Models, Role
from finetune.methods.work_item import Rng, WorkItem


@dataclass(frozen=True)
class Loss:
    per_sample: Tensor  # [B]. The engine averages it over the update, whatever ranks hold the samples.
    values: Mapping[str, Tensor | float] = field(default_factory=dict)  # their means go to the logs


class Method:
    """The `finetune` method, and the base class of all others. A subclass replaces what it does differently.

    A method says what is computed. The engine runs backward, measures the gradient norm and takes the step. For a run
    to be the same on any hardware, a method keeps no state between calls, draws from `rng` alone, and makes the same
    calls to the models for every item of an update.
    """

    roles: Sequence[Role] = (Role("student"),)  # the first is the one that is validated and exported
    streams: Mapping[str, StreamSpec] = MappingProxyType({})  # the `data.inputs` that it reads
    prompts: Sequence[str] = ()  # text that it needs encoded, such as a negative prompt
    needs_clips = True  # False if a caption and a size are all that it reads of a sample
    scores_audio = False  # whether a `loss` of its own scores the stream `audio`, without which sound is refused
    defaults: ClassVar[Mapping[str, Any]] = {}  # recipe values that suit a bundled method

    texts: Mapping[str, Tensors]  # each of `prompts` as one sample's conditions, on the CPU; set before the first step

    # These are set before `configure` is called.
    family: Family
    objective: Objective  # the model's own way of noising
    custom_loss: LossFunction | None = None  # `objective.loss`

    def configure(self, recipe: Recipe) -> None:
        """Meet the resolved recipe, before any weights load. Raise a UserError if this method cannot train it."""

    def turn(self, step: int) -> str:
        """The role that this update trains. Steps count from 1."""
        return self.roles[0].name

    def prepare(self, item: WorkItem, rng: Rng) -> WorkItem:
        """Change an item that is noised as the recipe's `objective` says. This runs on the CPU, a step ahead."""
        return item

    def loss(self, item: WorkItem, models: Models, rng: Rng) -> Loss:
        """One forward pass with gradients, and the squared error of every stream that is scored."""
        batch, unguided = item.batch, guidance_remover(item, models)
        if item.preserved is not None:
            base = unguided(models.predict_streams(models.turn, batch, adapters=False))
            batch = _held_to_base(batch, item.preserved, base)
        predictions = unguided(models.predict_streams(models.turn, batch))

        if self.custom_loss and not item.filler:
            errors, values = custom_errors(self.custom_loss, predictions[VIDEO], batch)
        else:
            errors, values = (predictions[VIDEO] - batch.target).square(), {}
        total = video_loss = item.mean(errors)

        for name, stream in batch.streams.items():
            if name in item.weights:
                stream_loss = item.mean((predictions[name] - stream.target).square(), name)
                values |= {VIDEO: video_loss, name: stream_loss}
                total = total + stream_loss
        return Loss(total, values)


def _held_to_base(batch: Batch, preserved: Tensor, base: Tensors) -> Batch:
    """The target of a `preserved` sample is what the model predicts without its LoRA."""
    chosen = preserved.view(-1, 1, 1, 1, 1)
    streams = {
        name: replace(stream, target=torch.where(chosen, base[name], stream.target)) if name in base else stream
        for name, stream in batch.streams.items()
    }
    return replace(batch, target=torch.where(chosen, base[VIDEO], batch.target), streams=streams)
