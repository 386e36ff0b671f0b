"""Wan 2.1 and 2.2: from text, from an image, or between a first and a last frame, with one denoiser or two."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Batch, Tensors
from finetune.core.splits import ContextSplit, PipelineSplit, TensorSplit
from finetune.core.tuning import FastPath
from finetune.errors import UserError
from finetune.families.base import Denoiser, Parts
from finetune.families.parts import wan_vae
from finetune.families.parts.frame_levels import flow_timesteps, require_first_frame
from finetune.families.parts.schedule import few_step_settings
from finetune.families.parts.umt5 import UMT5Text
from finetune.families.requests import SampleRequest, to_frames
from finetune.families.wan import forward
from finetune.families.wan.causal import make_causal
from finetune.weights.source import ModelSource


class Wan(UMT5Text):
    """The I2V models take the image in extra channels, and 2.1 through CLIP too. TI2V takes a clean first frame.

    A last frame goes into the same channels. FLF2V always takes one, A14B may, and 2.1's CLIP has no room for one.
    """

    cache_name = "finetune.families.wan.family:Wan"
    name = "wan"
    pipelines: ClassVar = {"t2v": "WanPipeline", "i2v": "WanImageToVideoPipeline"}
    block_lists: tuple[str, ...] = ("blocks",)  # the denoiser's attributes that hold blocks, in the order of their use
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
        self.needs_last_image = self.flf2v = transformer["pos_embed_seq_len"] is not None
        self.takes_last_image = self.flf2v or (self.image_channels and not self.clip)
        self._trains_last_image = self.flf2v
        self._check_task()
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

    def _check_task(self) -> None:
        own = "i2v" if self.image_channels else "t2v"
        if self.task != own and not self.ti2v:
            raise UserError(
                f"`model.task` is {self.task}, but the weights of {self.source.path} are for {own}. "
                f"Set it to {own}, or use a model for {self.task}."
            )

    def defaults(self) -> dict[str, Any]:
        objective = {"first_frame": float(self.ti2v and self.task == "i2v"), "last_frame": float(self.flf2v)}
        return super().defaults() | {"objective": objective}

    def configure(self, recipe: Recipe) -> None:
        if self.ti2v and self.task == "i2v":
            require_first_frame(recipe.objective)
        if self.flf2v and recipe.objective.last_frame < 1:
            raise UserError(
                f"{self.source.path} cannot run without a last frame, so `objective.last_frame` must be 1. Remove the "
                "key. Wan 2.2's A14B image-to-video model can train with and without one."
            )
        self._trains_last_image = self.takes_last_image and recipe.objective.last_frame > 0

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        encoded = wan_vae.encode(parts["vae"], pixels)
        given = [0, -1] if self.flf2v else [0]
        if self.image_channels:
            encoded["image_latents"] = _latents_of_frames(parts["vae"], pixels, given)
        if self._trains_last_image and not self.flf2v:
            # The VAE is causal, so a last frame changes only the last latent frame.
            encoded["last_image_latents"] = _latents_of_frames(parts["vae"], pixels, [0, -1])[:, :, -1:]
        if self.clip:
            images = [Image.fromarray(to_frames(pixels[:, :, frame] / 2 + 0.5)[0].numpy()) for frame in given]
            inputs = parts["image_processor"](images=images, return_tensors="pt").to(pixels.device)
            embeds = parts["image_encoder"](**inputs, output_hidden_states=True).hidden_states[-2]
            encoded["image_embeds"] = embeds.flatten(0, 1)[None]  # the first frame's tokens, then the last's
        return encoded

    def media_settings(self) -> dict[str, Any]:
        # transformers resizes with torchvision where that is installed, and with Pillow otherwise.
        resizer = {"resizer": self.source.component_class("image_processor").__name__} if self.clip else {}
        return super().media_settings() | resizer | ({"last_image": True} if self._trains_last_image else {})

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        latents = batch.noisy
        if self.image_channels:
            latents = torch.cat([latents, self._image_channels(batch.conditions)], dim=1)
        arguments = {
            "hidden_states": latents.to(dtype),
            "timestep": flow_timesteps(batch, self.geometry.patch),
            "encoder_hidden_states": batch.conditions["prompt_embeds"].to(dtype),
            "return_dict": False,
        }
        if self.causal:
            arguments["causal"] = batch.causal, batch.start
        if self.clip:
            embeds = batch.conditions["image_embeds"].to(dtype)
            if self.flf2v:  # It takes each image as a row of its own: first, last, first, last.
                embeds = embeds.reshape(2 * len(embeds), -1, embeds.shape[2])
            arguments["encoder_hidden_states_image"] = embeds
        return arguments

    def _image_channels(self, conditions: Tensors) -> Tensor:
        """A mask with a channel for each pixel frame of a latent frame, and then the latents of the given frames."""
        images = conditions["image_latents"]
        known = images.new_zeros(len(images), self.geometry.time, *images.shape[2:])
        known[:, :, 0] = 1
        if self.flf2v:
            known[:, -1, -1] = 1
        elif "has_last_image" in conditions:
            given = conditions["has_last_image"][:, None, None]
            known[:, -1, -1] = given
            ending = torch.where(given[:, None, None], conditions["last_image_latents"], images[:, :, -1:])
            images = torch.cat([images[:, :, :-1], ending], dim=2)
        return torch.cat([known, images], dim=1)

    def make_causal(self, model: nn.Module) -> None:
        make_causal(model)

    def tuning(self, model: nn.Module) -> FastPath:
        return forward.fast_path(model)

    def context_split(self, model: Any) -> ContextSplit:
        return ContextSplit(plan=model._cp_plan, heads=model.config.num_attention_heads)

    def tensor_split(self, model: Any) -> TensorSplit:
        def inside_blocks(*names: str, image: str | None = None) -> tuple[str, ...]:
            if image and model.config.added_kv_proj_dim is not None:
                names = (*names, f"attn2.{image}")
            return tuple(f"{blocks}.*.{name}" for blocks in self.block_lists for name in names)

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

    def student_scheduler(self, steps: int, shift: float) -> dict[str, Any] | None:
        return None if self.denoisers[0].label else few_step_settings(steps, shift)

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        if self.flf2v and request.last_image is None:
            raise UserError("This model samples between two images. Set `validation.last_image`, or --last-image.")
        return super().call_arguments(pipeline, request)

    def decode(self, pipeline: Any, latents: Tensor) -> Tensor:
        return to_frames(wan_vae.decode(pipeline.vae, latents))

    def decode_blocks(self, pipeline: Any, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        # Tiles each go through the whole video, and a subclass's own `decode` must not be passed over.
        if pipeline.vae.use_tiling or type(self).decode is not Wan.decode:
            return super().decode_blocks(pipeline, blocks)
        return map(to_frames, wan_vae.decode_blocks(pipeline.vae, blocks))


def _latents_of_frames(vae: Any, pixels: Tensor, frames: list[int]) -> Tensor:
    """Not a slice of the clip's latent: the VAE sees these frames, and zeros in place of the others."""
    sparse = torch.zeros_like(pixels)
    for frame in frames:
        sparse[:, :, frame] = pixels[:, :, frame]
    return wan_vae.encode(vae, sparse)["mean"]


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
