"""What the generations of Cosmos share: the transformer, its masks, T5, and sampling under the safety checker."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Batch, Tensors
from finetune.core.geometry import Geometry
from finetune.errors import UserError
from finetune.families.base import Family, Parts, SampleRequest
from finetune.families.cosmos import guardrail
from finetune.families.cosmos.workarounds import resize_without_torchvision
from finetune.families.parts.encoders import padded_tokens
from finetune.families.parts.first_frame import require_first_frame
from finetune.weights.source import ModelSource

# A pipeline that is given embeddings checks no prompt. The caption's tokens go with them, so that we can.
_CAPTION = "caption_tokens"


class Cosmos(Family):
    """A video-to-world model is told by a mask which frames are given. A still has none, so it trains in any task."""

    text_length = 512
    lora_targets = (
        "transformer_blocks.*.attn?.to_[qkv]",
        "transformer_blocks.*.attn?.to_out.0",
        "transformer_blocks.*.ff.net.0.proj",
        "transformer_blocks.*.ff.net.2",
    )

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        resize_without_torchvision()
        self.config = source.config("transformer")
        geometry, (frames, *sides) = self.latent_geometry(source.config("vae")), self.config["max_size"]
        longest = geometry.longest_length((frames - 1) * geometry.time + 1)
        self.geometry = replace(geometry, max_frames=longest, max_side=min(sides) * geometry.space)
        self.takes_first_frame = self.config["in_channels"] > geometry.channels
        self.fps = geometry.fps
        # The stock pipeline falls back on it by itself, but not when it is given embeddings.
        self.negative_prompt = import_module(self.pipeline_class.__module__).DEFAULT_NEGATIVE_PROMPT

    @abstractmethod
    def latent_geometry(self, vae: Mapping[str, Any]) -> Geometry:
        """From the VAE's config. The limits of the transformer's positions are added to it."""

    @abstractmethod
    def timestep(self, batch: Batch) -> Tensor:
        """fp32: [B], or [B,1,F,1,1]."""

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"objective": {"first_frame": float(self.task == "i2v")}}

    def configure(self, recipe: Recipe) -> None:
        self.fps = recipe.data.fps or self.fps
        if self.task == "i2v":
            require_first_frame(recipe)

    def encode_text(self, parts: Parts, caption: str) -> Tensors:
        tokens = padded_tokens(parts["tokenizer"], caption, self.text_length).input_ids
        return {"prompt_embeds": self.embed(parts, caption), _CAPTION: tokens.int()}

    def embed(self, parts: Parts, caption: str) -> Tensor:
        """[1,tokens,D]. The stock pipeline masks T5's padding and then zeroes it, so it is not computed."""
        tokens = parts["tokenizer"](caption, max_length=self.text_length, truncation=True, return_tensors="pt")
        return parts["text_encoder"](tokens.input_ids.to(parts["text_encoder"].device)).last_hidden_state

    def restore_text(self, stored: Tensors) -> Tensors:
        embeds = stored["prompt_embeds"]
        return stored | {"prompt_embeds": F.pad(embeds, (0, 0, 0, self.text_length - len(embeds)))}

    def text_bytes(self, caption: str) -> int:
        return 2 * min(self.count_tokens(caption), self.text_length) * self.text_width + 4 * self.text_length

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        latents, space = batch.noisy.to(dtype), self.geometry.space
        height, width = latents.shape[3:]
        given = batch.given[:, None, :, None, None].to(dtype).expand(-1, -1, -1, height, width)
        return {
            "hidden_states": latents,
            "timestep": self.timestep(batch),
            "encoder_hidden_states": batch.conditions["prompt_embeds"].to(dtype),
            "condition_mask": given if self.takes_first_frame else None,
            # One for the whole batch: the model repeats it. Frames are cropped, so no pixel is padding.
            "padding_mask": latents.new_zeros(1, 1, space * height, space * width),
            "fps": self.call_settings().get("fps"),
            "return_dict": False,
        }

    def call_settings(self) -> dict[str, Any]:
        """Positions in time are in seconds."""
        return {"fps": self.fps}

    def pipeline(self, denoisers: Mapping[str, nn.Module], device: torch.device, *, text: bool = True) -> Any:
        ready = {**denoisers, "safety_checker": guardrail.load_checker(self.pipeline_class)}
        return super().pipeline(ready, device, text=text)

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        if request.steps < 2:
            raise UserError("Cosmos's schedule needs at least 2 sampling steps. Raise `validation.steps`.")
        prompt = self.tokenizer.decode(request.text[_CAPTION].tolist(), skip_special_tokens=True)
        guardrail.check_prompt(pipeline, prompt)
        # These pipelines cast their latents for the transformer, but not their text.
        text, negative = (
            {"prompt_embeds": side["prompt_embeds"].to(pipeline.transformer.dtype)}
            for side in (request.text, request.negative)
        )
        return super().call_arguments(pipeline, replace(request, text=text, negative=negative))
