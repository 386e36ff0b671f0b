"""Cosmos Predict1: EDM, on a deterministic VAE."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from finetune.config.model import ModelSettings
from finetune.core.batch import Batch, Tensors
from finetune.core.geometry import Geometry, Native
from finetune.core.objective import Process
from finetune.errors import UserError
from finetune.families.base import Parts
from finetune.families.cosmos.base import Cosmos
from finetune.weights.source import ModelSource

_NATIVE = Native(
    sizes=((704, 1280), (704, 960), (960, 960), (960, 704), (1280, 704)),
    lengths=(121,),
    described="1280x704, 960x704 or 960x960, wide or upright, and 121 frames",
)


class Predict1(Cosmos):
    cache_name = "finetune.families.cosmos.predict1:Predict1"
    name = "cosmos-predict1"
    pipelines: ClassVar = {"t2v": "CosmosTextToWorldPipeline", "i2v": "CosmosVideoToWorldPipeline"}

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        own = "i2v" if self.takes_first_frame else "t2v"
        if self.task != own:
            raise UserError(f"The weights of {source.path} are for {own}, not {self.task}. Set `model.task` to {own}.")
        # The logit of a level is ln(sigma), so the default logit-normal is the N(0, 1) of pretraining.
        self.process = Process(kind="edm", sigma_data=source.config("scheduler")["sigma_data"])
        self.geometry = self.geometry.with_native(_NATIVE)

    def defaults(self) -> dict[str, Any]:
        defaults = super().defaults()
        if self.geometry.native:
            defaults["data"] |= {"resolution": "native", "frames": self.geometry.longest_length(121)}
        return defaults

    def latent_geometry(self, vae: Mapping[str, Any]) -> Geometry:
        channels, time = vae["latent_channels"], vae["temporal_compression_ratio"]
        # Each latent frame has statistics of its own, so a clip can have no more frames than they cover.
        covered = vae["latents_mean"] and torch.tensor(vae["latents_mean"]).numel() // channels
        return Geometry(
            channels=channels,
            time=time,
            space=vae["spatial_compression_ratio"],
            patch=tuple(self.config["patch_size"]),
            frame_step=time,
            fps=30,
            max_frames=(covered - 1) * time + 1 if covered else None,
        )

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        config, latents = parts["vae"].config, parts["vae"].encode(pixels).latent_dist.mode()
        if config.latents_mean is not None:
            statistics = latents.new_tensor([config.latents_mean, config.latents_std])
            mean, std = statistics.view(2, config.latent_channels, -1, 1, 1)[:, :, : latents.shape[2]]
            latents = (latents - mean) / std
        return {"mean": latents * self.process.sigma_data, "std": torch.zeros_like(latents)}

    def media_settings(self) -> dict[str, Any]:
        return super().media_settings() | {"sigma_data": self.process.sigma_data}

    def timestep(self, batch: Batch) -> Tensor:
        """One for the sample, from a frame that is never given."""
        return self.process.sigmas(batch.levels[:, -1]).log() / 4
