"""Wan 2.1 and 2.2: text-to-video and image-to-video, with one denoiser or two."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Batch, Tensors
from finetune.core.splits import ContextSplit, PipelineSplit, TensorSplit
from finetune.core.tuning import FastPath
from finetune.errors import UserError
from finetune.families.base import Denoiser, Parts, to_frames
from finetune.families.parts import wan_vae
from finetune.families.parts.frame_levels import flow_timesteps, require_first_frame
from finetune.families.parts.umt5 import UMT5Text
from finetune.families.wan import forward
from finetune.weights.source import ModelSource


class Wan(UMT5Text):
    """The I2V models take the image in extra channels, and 2.1 through CLIP too. TI2V takes a clean first frame."""

    cache_name = "finetune.families.wan.family:Wan"
    name = "wan"
    pipelines: ClassVar = {"t2v": "WanPipeline", "i2v": "WanImageToVideoPipeline"}
    lora_targets: tuple[str, ...] = (
        "blocks.*.attn?.to_[qkv]",
        "blocks.*.attn?.to_out.0",
        "blocks.*.ffn.net.0.proj",
        "blocks.*.ffn.net.2",
    )

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        self.denoisers = _denoisers(source, settings)
        vae, transformer = source.config("vae"), source.config(self.denoisers[0].name)
        self.ti2v = bool(source.index.get("expand_timesteps"))
        self.image_channels = transformer["in_channels"] > vae["z_dim"]
        self.clip = transformer["image_dim"] is not None
        self._check_task(transformer)
        shortest = vae["scale_factor_temporal"] + 1 if self.task == "i2v" else 1
        self.geometry = wan_vae.geometry(vae, transformer, fps=24 if self.ti2v else 16, min_frames=shortest)
        # Image channels cover the whole clip, and the pipeline picks an expert for all frames at once.
        self.takes_frame_levels = not self.image_channels and self.denoisers[0].label is None
        self.takes_first_frame = self.takes_frame_levels
        if self.denoisers[0].label:
            # diffusers' converter stores Wan 2.1's shift of 3 for A14B too.
            self.sampling_shift = 5.0 if self.image_channels else 12.0
        if self.clip:
            self.media_components = ("vae", "image_processor", "image_encoder")
            self.lora_targets = (*self.lora_targets, "blocks.*.attn2.add_[kv]_proj")

    def _check_task(self, transformer: dict[str, Any]) -> None:
        if transformer["pos_embed_seq_len"] is not None:
            raise UserError(f"{self.source.path} takes a first and a last frame. Use a T2V or I2V model of Wan.")
        own = "i2v" if self.image_channels else "t2v"
        if self.task != own and not self.ti2v:
            raise UserError(
                f"`model.task` is {self.task}, but the weights of {self.source.path} are for {own}. "
                f"Set it to {own}, or use a model for {self.task}."
            )

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"objective": {"first_frame": float(self.ti2v and self.task == "i2v")}}

    def configure(self, recipe: Recipe) -> None:
        if self.ti2v and self.task == "i2v":
            require_first_frame(recipe.objective)

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        encoded = wan_vae.encode(parts["vae"], pixels)
        first = pixels[:, :, :1]
        if self.image_channels:
            # Not a slice of the clip's latent: the VAE sees the image, then frames of zeros.
            padded = F.pad(first, (0, 0, 0, 0, 0, pixels.shape[2] - 1))
            encoded["image_latents"] = wan_vae.encode(parts["vae"], padded)["mean"]
        if self.clip:
            image = Image.fromarray(to_frames(first[:, :, 0] / 2 + 0.5)[0].numpy())
            inputs = parts["image_processor"](images=image, return_tensors="pt").to(pixels.device)
            encoded["image_embeds"] = parts["image_encoder"](**inputs, output_hidden_states=True).hidden_states[-2]
        return encoded

    def media_settings(self) -> dict[str, Any]:
        # transformers resizes with torchvision where that is installed, and with Pillow otherwise.
        resizer = {"resizer": self.source.component_class("image_processor").__name__} if self.clip else {}
        return super().media_settings() | resizer

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        latents = batch.noisy
        if self.image_channels:
            known = latents.new_zeros(len(latents), self.geometry.time, *latents.shape[2:])
            known[:, :, 0] = 1
            latents = torch.cat([latents, known, batch.conditions["image_latents"]], dim=1)
        arguments = {
            "hidden_states": latents.to(dtype),
            "timestep": flow_timesteps(batch, self.geometry.patch),
            "encoder_hidden_states": batch.conditions["prompt_embeds"].to(dtype),
            "return_dict": False,
        }
        if self.clip:
            arguments["encoder_hidden_states_image"] = batch.conditions["image_embeds"].to(dtype)
        return arguments

    def tuning(self, model: nn.Module) -> FastPath:
        return forward.fast_path(model)

    def context_split(self, model: Any) -> ContextSplit:
        return ContextSplit(plan=model._cp_plan, heads=model.config.num_attention_heads)

    def tensor_split(self, model: Any) -> TensorSplit:
        def inside_blocks(*names: str, image: str | None = None) -> tuple[str, ...]:
            if image and model.config.added_kv_proj_dim is not None:
                names = (*names, f"attn2.{image}")
            return tuple(f"blocks.*.{name}" for name in names)

        return TensorSplit(
            columns=inside_blocks("attn?.to_v", "ffn.net.0.proj", image="add_v_proj"),
            rows=inside_blocks("attn?.to_out.0", "ffn.net.2"),
            gathered=inside_blocks("attn?.to_q", "attn?.to_k", image="add_k_proj"),
            scattered=inside_blocks("attn?.norm_q", "attn?.norm_k", image="norm_added_k"),
            attention=inside_blocks("attn1", "attn2"),
        )

    def pipeline_split(self, model: nn.Module) -> PipelineSplit:
        return PipelineSplit(
            blocks="blocks",
            first=("patch_embedding", "condition_embedder"),
            last=("norm_out", "proj_out", "scale_shift_table"),
            enter=forward.enter,
            run=forward.run,
            leave=forward.leave,
        )

    def decode(self, pipeline: Any, latents: Tensor) -> Tensor:
        return to_frames(wan_vae.decode(pipeline.vae, latents))


def _denoisers(source: ModelSource, settings: ModelSettings) -> tuple[Denoiser, ...]:
    """The pipeline compares the boundary with timesteps that are already shifted, as our levels are."""
    boundary = source.index.get("boundary_ratio")
    if boundary is None:
        return (Denoiser(),)
    share = settings.high_noise_share if settings.experts == "both" else float(settings.experts == "high")
    experts = (
        Denoiser("transformer", "high_noise", (boundary, 1.0), share),
        Denoiser("transformer_2", "low_noise", (0.0, boundary), 1 - share),
    )
    trained = tuple(expert for expert in experts if expert.share)
    for expert, other in zip(experts, ("low", "high"), strict=True):
        if expert in trained and expert.name not in source.components:
            raise UserError(
                f"{source.path} has no `{expert.name}`, the {expert.label} expert. Set `model.experts: {other}`."
            )
    return trained
