"""Cosmos Predict2 and Predict2.5: flow matching on Wan's VAE, with a level for each frame."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from finetune.core.batch import Batch, Tensors
from finetune.core.geometry import Geometry
from finetune.families.base import Parts, SampleRequest, to_frames
from finetune.families.cosmos import guardrail
from finetune.families.cosmos.base import Cosmos
from finetune.families.parts import wan_vae

_GIVEN_LEVEL = 1e-4  # what the stock pipelines tell the model about a clean frame
_SYSTEM_MESSAGE = "You are a helpful assistant who will provide prompts to an image generator."


class Predict2(Cosmos):
    """Its pipeline speaks in sigmas. At level sigma / (1 + sigma), its model's input and output are a flow's."""

    cache_name = "finetune.families.cosmos.predict2:Predict2"
    name = "cosmos-predict2"
    pipelines: ClassVar = {"i2v": "Cosmos2VideoToWorldPipeline"}
    takes_frame_levels = True

    def latent_geometry(self, vae: Mapping[str, Any]) -> Geometry:
        return wan_vae.geometry(vae, self.config, fps=16)

    def defaults(self) -> dict[str, Any]:
        """The schedulers space their steps by Karras's rule, and store no shift."""
        defaults = super().defaults()
        return defaults | {"objective": defaults["objective"] | {"shift": 5.0}}

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        return wan_vae.encode(parts["vae"], pixels)

    def timestep(self, batch: Batch) -> Tensor:
        if not batch.per_frame:
            return batch.levels[:, 0]
        return torch.where(batch.given, batch.levels.clamp(min=_GIVEN_LEVEL), batch.levels)[:, None, :, None, None]

    def decode(self, pipeline: Any, latents: Tensor) -> Tensor:
        return guardrail.check_frames(pipeline, to_frames(wan_vae.decode(pipeline.vae, latents)))


class Predict25(Predict2):
    """One model for both tasks. It reads text through Qwen, and counts time in frames."""

    cache_name = "finetune.families.cosmos.predict2:Predict25"
    name = "cosmos-predict2.5"
    pipelines: ClassVar = {"t2v": "Cosmos2_5_PredictBasePipeline", "i2v": "Cosmos2_5_PredictBasePipeline"}

    def embed(self, parts: Parts, caption: str) -> Tensor:
        """[1,512,layers * D]: every layer's output, standardised. The padding is not masked, and the model reads it."""
        qwen = parts["text_encoder"]
        tokens = _chat_tokens(
            parts["tokenizer"], caption, max_length=self.text_length, truncation=True, padding="max_length"
        )
        inputs = torch.tensor([tokens], device=qwen.device)
        layers = qwen(inputs, output_hidden_states=True, logits_to_keep=1).hidden_states[1:]
        return torch.cat([(x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-8) for x in layers], dim=-1)

    def count_tokens(self, caption: str) -> int:
        return len(_chat_tokens(self.tokenizer, caption))

    def text_bytes(self, caption: str) -> int:
        return self.text_length * (2 * self.config["crossattn_proj_in_channels"] + 4)

    def call_settings(self) -> dict[str, Any]:
        return {}

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        arguments = super().call_arguments(pipeline, request)
        if image := arguments.pop("image", None):
            # A video of one frame is the same condition, and unlike `image` it needs no torchvision.
            arguments |= {"video": [image], "num_latent_conditional_frames": 1}
        return arguments


def _chat_tokens(tokenizer: Any, caption: str, **options: Any) -> list[int]:
    turns = (("system", _SYSTEM_MESSAGE), ("user", caption))
    chat = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    return tokenizer.apply_chat_template(chat, add_vision_id=False, return_dict=True, **options)["input_ids"]
