"""Wan, conditioned on one action for each frame. A recipe names it as `examples.action_family:ActionWan`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

import finetune
from finetune.core.splits import PipelineSplit
from finetune.families.wan.family import Wan

ACTION_SIZE = 2  # a step to the right, and a step down


class ActionEncoder(nn.Module):
    """Writes a token for each frame's action into the padding at the end of the text."""

    def __init__(self, text_width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(ACTION_SIZE + 1, 128)
        self.out = nn.Linear(128, text_width, bias=False)
        nn.init.zeros_(self.out.weight)  # Wan pads with zeros, so training starts from the very pretrained model.

    def forward(self, text: Tensor, actions: Tensor) -> Tensor:
        """Text [B,T,D] and actions [B,pixel frames,2] as text [B,T,D]."""
        batch, frames, _ = actions.shape
        times = torch.linspace(0, 1, frames, device=text.device).expand(batch, frames)  # attention sees no order
        inputs = torch.cat([actions.to(text.device), times[..., None]], dim=-1)
        tokens = self.out(F.silu(self.hidden(inputs.to(self.hidden.weight.dtype))))
        return text + F.pad(tokens, (0, 0, text.shape[1] - frames, 0)).to(text.dtype)


class ActionTransformer(WanTransformer3DModel):
    """Takes its actions in `attention_kwargs`, which the stock pipeline hands on. Without any, it is the stock model.

    Added modules must be called inside `forward`: only there are their shards gathered and their gradients shared.
    """

    def forward(self, **arguments: Any) -> Any:
        return super().forward(**self.with_actions(arguments))

    def with_actions(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        options, text = dict(arguments.get("attention_kwargs") or {}), arguments["encoder_hidden_states"]
        if "actions" in options:
            text = self.action_encoder(text, options.pop("actions"))
        return {**arguments, "encoder_hidden_states": text, "attention_kwargs": options}


class ActionWan(Wan):
    name = "action-wan"

    def configure(self, recipe: finetune.Recipe) -> None:
        super().configure(recipe)
        if recipe.data.extras.get("actions") != "per_frame":
            raise finetune.UserError("This family needs actions. Set `data.extras: {actions: per_frame}`.")

    def build_denoiser(self, name: str) -> nn.Module:
        return ActionTransformer.from_config(self.source.config(name))

    def added_modules(self, name: str) -> dict[str, nn.Module]:
        return {"action_encoder": ActionEncoder(self.source.config(name)["text_dim"])}

    def pack(self, batch: finetune.Batch, dtype: torch.dtype) -> dict[str, Any]:
        return super().pack(batch, dtype) | {"attention_kwargs": {"actions": batch.extras["actions"]}}

    def pipeline_split(self, model: nn.Module) -> PipelineSplit:
        """Needed only for `parallel.pipeline`, whose stages do not call the model's `forward`."""
        stock = super().pipeline_split(model)
        return replace(
            stock,
            first=(*stock.first, "action_encoder"),
            enter=lambda model, arguments: stock.enter(model, model.with_actions(arguments)),
        )
