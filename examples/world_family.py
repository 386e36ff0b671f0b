"""Wan with an action in every latent frame, so that it can be causal: `examples.world_family:WorldWan`."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

import finetune
from finetune.core.tuning import FastPath
from finetune.families.wan.family import Wan

ACTION_SIZE = 2  # a step to the right, and a step down


class WorldTransformer(WanTransformer3DModel):
    def forward(self, actions: Tensor, **arguments: Any) -> Any:
        with self.acting(actions):
            return super().forward(**arguments)

    def acting(self, actions: Tensor) -> AbstractContextManager[Any]:
        """Adds each latent frame's actions, [B,F,time * 2], to all of that frame's tokens."""
        embedded = self.action_encoder(actions).transpose(1, 2)[..., None, None]
        return self.patch_embedding.register_forward_hook(lambda _, __, tokens: tokens + embedded.to(tokens.dtype))


class WorldWan(Wan):
    name = "world-wan"

    def configure(self, recipe: finetune.Recipe) -> None:
        super().configure(recipe)
        if recipe.data.extras.get("actions") != "per_frame":
            raise finetune.UserError("This family needs actions. Set `data.extras: {actions: per_frame}`.")

    def build_denoiser(self, name: str) -> nn.Module:
        return WorldTransformer.from_config(self.source.config(name))

    def added_modules(self, name: str) -> dict[str, nn.Module]:
        config = self.source.config(name)
        out = nn.Linear(128, config["num_attention_heads"] * config["attention_head_dim"], bias=False)
        nn.init.zeros_(out.weight)  # so that training starts from the very pretrained model
        return {"action_encoder": nn.Sequential(nn.Linear(self.geometry.time * ACTION_SIZE, 128), nn.SiLU(), out)}

    def pack(self, batch: finetune.Batch, dtype: torch.dtype) -> dict[str, Any]:
        actions = batch.by_latent_frame("actions", self.geometry.time)
        return super().pack(batch, dtype) | {"actions": actions.flatten(2)}

    def tuning(self, model: nn.Module) -> FastPath:
        """Optional: Wan's fast path, which does not call the model's own `forward`."""
        stock = super().tuning(model)

        def forward(model: WorldTransformer, actions: Tensor, **arguments: Any) -> Any:
            with model.acting(actions):
                return stock.forward(model, **arguments)

        return replace(stock, forward=forward)
