"""CogVideoX 2B, 5B and 1.5: text-to-video and image-to-video, by v-prediction."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Batch, Tensors
from finetune.core.geometry import Geometry, Native, Size
from finetune.core.objective import Process
from finetune.errors import UserError
from finetune.families.base import Family, Parts
from finetune.families.parts import encoders
from finetune.weights.source import ModelSource


@dataclass(frozen=True, kw_only=True)
class PairedFrames(Geometry):
    """Version 1.5 makes one token of two latent frames. Its pipeline generates an extra first frame, and drops it.

    That frame is part of the latent here, so that it gets noise of its own and is scored, as sampling needs.
    """

    largest: tuple[int, int]  # height and width of the table of positions, in pixels

    def latent_size(self, size: Size) -> Size:
        frames, height, width = super().latent_size(size)
        return frames + -frames % self.patch[0], height, width

    def problem(self, size: Size) -> str | None:
        if size[1] > self.largest[0] or size[2] > self.largest[1]:
            return f"height must be at most {self.largest[0]}, and width at most {self.largest[1]}"
        return Geometry.problem(replace(self, max_side=None), size)


class CogVideoX(Family):
    cache_name = "finetune.families.cogvideox:CogVideoX"
    name = "cogvideox"
    pipelines: ClassVar = {"t2v": "CogVideoXPipeline", "i2v": "CogVideoXImageToVideoPipeline"}
    text_length = joint_text = 226
    lora_targets = (
        "transformer_blocks.*.attn1.to_[qkv]",
        "transformer_blocks.*.attn1.to_out.0",
        "transformer_blocks.*.ff.net.0.proj",
        "transformer_blocks.*.ff.net.2",
    )
    one_dtype = True

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        vae, self.config = source.config("vae"), source.config("transformer")
        own = "i2v" if self.config["in_channels"] > vae["latent_channels"] else "t2v"
        if self.task != own:
            raise UserError(f"The weights of {source.path} are for {own}, not {self.task}. Set `model.task` to {own}.")
        scheduler = source.load("scheduler")
        if scheduler.config.get("prediction_type") != "v_prediction":
            raise UserError(
                f"The scheduler of {source.path} is not set to v_prediction, which CogVideoX was trained with. "
                "Restore scheduler/scheduler_config.json from the released model."
            )
        self.process = Process(kind="v_prediction", alphas_cumprod=scheduler.alphas_cumprod.float())
        geometry = _geometry(vae, self.config, self.task)
        self.geometry = geometry.with_native(_native(geometry, self.config, self.task))
        # Version 1.5's frames have three times the area of 1.0's, and whole ones take about 45 GiB to encode.
        self.tile_vae = bool(self.config["patch_size_t"])
        self._tile_samples = True

    def defaults(self) -> dict[str, Any]:
        """The sizes and the length of pretraining."""
        frames = 81 if self.config["patch_size_t"] else 49
        resolution = "native" if self.geometry.native else "1360x768"
        data = {"fps": self.geometry.fps, "resolution": resolution, "frames": self.geometry.max_frames or frames}
        return super().defaults() | {"data": data, "objective": {"timesteps": "uniform"}}

    def configure(self, recipe: Recipe) -> None:
        self._tile_samples = recipe.memory.tile_vae is not False

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        vae = parts["vae"]
        encoded = encoders.scaled_posterior(vae, pixels)
        if extra := -encoded["mean"].shape[2] % self.geometry.patch[0]:
            encoded = {name: F.pad(value, (0, 0, 0, 0, extra, 0), mode="replicate") for name, value in encoded.items()}
        if self.task == "i2v":
            # Not a slice of the clip's latent: this VAE normalises over several frames at once.
            image, scale = vae.encode(pixels[:, :, :1]).latent_dist.mean, vae.config.scaling_factor
            encoded["image_latents"] = image / scale if vae.config.invert_scale_latents else image * scale
        return encoded

    def media_settings(self) -> dict[str, Any]:
        return super().media_settings() | {"frames_per_token": self.geometry.patch[0]}

    def encode_text(self, parts: Parts, caption: str) -> Tensors:
        return self.encode_texts(parts, [caption])[0]

    def encode_texts(self, parts: Parts, captions: Sequence[str]) -> list[Tensors]:
        embeds = encoders.unmasked_t5(parts["tokenizer"], parts["text_encoder"], list(captions), self.text_length)
        return encoders.split_rows(prompt_embeds=embeds)

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        latents = batch.noisy
        if self.task == "i2v":
            image = F.pad(batch.conditions["image_latents"], (0, 0, 0, 0, 0, latents.shape[2] - 1))
            latents = torch.cat([latents, image], dim=1)
        return {
            "hidden_states": latents.transpose(1, 2).to(dtype),
            "timestep": self.process.steps(batch.levels[:, 0]),
            "encoder_hidden_states": batch.conditions["prompt_embeds"].to(dtype),
            "image_rotary_emb": self._rotations(latents) if self.config["use_rotary_positional_embeddings"] else None,
            # An amount of motion, for which the stock pipeline has no argument.
            "ofs": latents.new_full((1,), 2.0) if self.config["ofs_embed_dim"] else None,
            "return_dict": False,
        }

    def _rotations(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Version 1.0 stretches any frame over the positions of its pretraining. 1.5 counts tokens."""
        frames, rows, columns = (
            size // step for size, step in zip(latents.shape[2:], self.geometry.patch, strict=True)
        )
        height, width = (self.config[name] // self.config["patch_size"] for name in ("sample_height", "sample_width"))
        return get_3d_rotary_pos_embed(
            self.config["attention_head_dim"],
            crops_coords=get_resize_crop_region_for_grid((rows, columns), width, height),
            grid_size=(rows, columns),
            temporal_size=frames,
            grid_type="slice" if self.config["patch_size_t"] else "linspace",
            max_size=(height, width),
            device=latents.device,
        )

    def unpack(self, output: Any, batch: Batch) -> Tensor:
        return output[0].transpose(1, 2)

    def pipeline(self, denoisers: Mapping[str, nn.Module], device: torch.device, *, text: bool = True) -> Any:
        pipeline = super().pipeline(denoisers, device, text=text)
        # Also for version 1.0, whose cache is made without tiles: a sample must fit beside a run.
        if self._tile_samples:
            pipeline.vae.enable_tiling()
        return pipeline


def _geometry(vae: Mapping[str, Any], transformer: Mapping[str, Any], task: str) -> Geometry:
    time, space = int(vae["temporal_compression_ratio"]), 2 ** (len(vae["block_out_channels"]) - 1)
    size = (space * transformer["sample_height"], space * transformer["sample_width"])
    shape = {
        "channels": vae["latent_channels"],
        "time": time,
        "space": space,
        "patch": (transformer["patch_size_t"] or 1, transformer["patch_size"], transformer["patch_size"]),
        "frame_step": 2 * time,  # An even number of latent frames decodes to more frames than went in.
        "min_frames": 2 * time + 1 if task == "i2v" else 1,
    }
    if transformer["patch_size_t"]:
        # Automatic buckets come upright too, so they keep to the table's shorter side. Explicit ones may fill it.
        return PairedFrames(**shape, fps=16, max_side=min(size), largest=size)
    if transformer["use_learned_positional_embeddings"]:
        # At any other length the model silently swaps its learned positions for sines.
        frames = transformer["sample_frames"]
        shape |= {"fixed_size": size, "min_frames": frames, "max_frames": frames}
    return Geometry(**shape, fps=8)


def _native(geometry: Geometry, transformer: Mapping[str, Any], task: str) -> Native:
    """From the table in the makers' README. Only version 1.0's config holds its size."""
    if not transformer["patch_size_t"]:
        height, width = (geometry.space * transformer[name] for name in ("sample_height", "sample_width"))
        longest = transformer["sample_frames"]
        described = f"{width}x{height}, and up to {longest} frames"
        return Native(sizes=((height, width),), lengths=range(1, longest + 1), described=described)
    lengths, described = range(17, 162, 16), "and 16k+1 frames up to 161"
    if task == "t2v":
        return Native(sizes=((768, 1360),), lengths=lengths, described=f"1360x768, {described}")
    return Native(
        sizes=_both_ways(768, (768, 1024, 1152, 1360)),
        between=_both_ways(768, range(768, 1361, 16)),
        lengths=lengths,
        described=f"768 on the short side, up to 1360 on the long one, {described}",
    )


def _both_ways(short: int, long: Iterable[int]) -> tuple[tuple[int, int], ...]:
    return tuple(sorted({size for side in long for size in ((short, side), (side, short))}))
