"""The models of a method, by the role that each plays, and the one way to call them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from finetune.core.batch import VIDEO, Batch, Tensors
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.methods.work_item import WorkItem
from finetune.models.adapters import AdapterSwitch
from finetune.models.forwards import Forwards, TensorWatch
from finetune.weights.lora import Adapters


@dataclass(frozen=True)
class Role:
    """A role starts as the run's starting model: the pretrained weights, with `lora.init_from` if there is one."""

    name: str
    trains: bool = True  # with weights and an optimizer of its own. Otherwise it stays as it starts.
    lr: float | None = None  # in place of `optimizer.lr`
    start: str | None = None  # in place of that model: a pipeline, or a LoRA for the pretrained weights


@dataclass(frozen=True)
class RoleModel:
    """One denoiser, as one role uses it. The roles of a LoRA run share a module, and differ in their adapter."""

    module: nn.Module  # prepared
    switch: AdapterSwitch
    adapter: str | None
    helper: Adapters = field(default_factory=dict)  # `model.helpers.training`, on the device


class Models:
    """What a method calls for one work item."""

    def __init__(
        self,
        roles: Mapping[str, RoleModel],
        turn: str,
        item: WorkItem,
        family: Family,
        forwards: Forwards,
        carried: tuple[Tensor, ...] = (),
    ) -> None:
        """`carried` is what the previous pipeline stage has made of the item's batch."""
        self.turn = turn  # the role that this update trains
        self._roles, self._item, self._family, self._forwards, self._carried = roles, item, family, forwards, carried
        self._own_conditions = TensorWatch(item.batch.conditions)

    def predict(self, role: str, batch: Batch, *, grad: bool | None = None, adapters: bool = True) -> Tensor:
        """One forward pass: the role's prediction of `batch.target`, in fp32.

        Args:
            grad: whether gradients flow. They can only for the role whose turn it is, and by default they do.
            adapters: False calls the pretrained model under a LoRA.
        """
        return self.predict_streams(role, batch, grad=grad, adapters=adapters)[VIDEO]

    def predict_streams(self, role: str, batch: Batch, *, grad: bool | None = None, adapters: bool = True) -> Tensors:
        """As `predict`, with the family's scored streams beside `video`."""
        model = self._model(role, grad, adapters)
        grad = torch.is_grad_enabled() and role == self.turn and adapters and grad is not False
        # The item's length of text says nothing about other conditions.
        text_tokens = self._item.text_tokens if self._own_conditions.unchanged(batch.conditions) else None
        if self._item.filler:
            # What a method has made of zeros may be NaN, and zero times that is not zero. So also the hook below.
            batch = batch.map(lambda tensor: tensor.nan_to_num(0.0, 0.0, 0.0))
        with torch.set_grad_enabled(grad), model.switch.using(model.adapter if adapters else None):
            output = self._forwards.call(model.module, batch, text_tokens, *self._carried)
            predictions = unpack_streams(self._family, output, batch)
        for prediction in predictions.values():
            if self._item.filler and prediction.requires_grad:
                prediction.register_hook(torch.zeros_like)
        return predictions

    def _model(self, role: str, grad: bool | None, adapters: bool) -> RoleModel:
        if role not in self._roles:
            raise UserError(f"The method calls the role {role!r}, but its `roles` are: {', '.join(self._roles)}.")
        if not adapters and not self._roles[role].switch.layers:
            raise UserError(
                "`adapters=False` needs a LoRA, and this run is a full finetune. For the pretrained model, give the "
                "method a frozen role."
            )
        if grad and (role != self.turn or not adapters):
            called = repr(role) if adapters else "the model without adapters"
            raise UserError(
                f"The method asks for gradients through {called}, but this update trains {self.turn!r}, and they flow "
                "through nothing else. Leave out `grad=True`."
            )
        return self._roles[role]


def unpack_streams(family: Family, output: object, batch: Batch) -> Tensors:
    """What the denoiser returned, as an fp32 prediction for the video and for each scored stream."""
    unpacked = family.unpack(output, batch)
    predictions = unpacked if isinstance(unpacked, Mapping) else {VIDEO: unpacked}
    for name in (VIDEO, *(name for name, spec in family.streams.items() if spec.scored and name in batch.streams)):
        if name not in predictions:
            raise UserError(f"{family.name} scores the stream {name!r}, so its `unpack` must return a dict with it.")
    return {name: prediction.float() for name, prediction in predictions.items()}
