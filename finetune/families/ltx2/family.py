"""LTX-2: video with sound, from text, from given frames and from references in its context."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from diffusers import LTX2ConditionPipeline, LTX2InContextPipeline
from diffusers.pipelines.ltx2 import utils as stock
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.objective import FURTHER_FRAMES, ObjectiveSettings
from finetune.config.recipe import Recipe
from finetune.core.audio import AUDIO, AudioGeometry
from finetune.core.batch import KEYFRAMES, VIDEO, Batch, Tensors
from finetune.core.geometry import Geometry, Size
from finetune.core.splits import ContextSplit
from finetune.errors import UserError
from finetune.families.base import Family, Licence, Parts
from finetune.families.ltx2 import context, references, sampling, tokens
from finetune.families.ltx2.checkpoints import choose_denoiser, is_25
from finetune.families.ltx2.masks import HEARS, add_masks
from finetune.families.ltx2.mel import log_mel
from finetune.families.parts.frame_levels import require_first_frame
from finetune.families.parts.schedule import scheduler_shift, shifted_scheduler
from finetune.families.requests import Generated, SampleRequest, to_frames
from finetune.weights.source import ModelSource

log = logging.getLogger(__name__)

_SOUND_PART = re.compile(r"audio|a2v|av_cross")  # in the name of all that the picture alone does not use


class LTX2(Family):
    """The video's sequence is the clip, then its keyframes, then its references. Only the clip is scored."""

    cache_name = "finetune.families.ltx2:LTX2"
    name = "ltx2"
    pipelines: ClassVar = {"t2v": "LTX2Pipeline", "i2v": "LTX2ImageToVideoPipeline"}
    licence = Licence(
        "LTX-2's licence needs a paid agreement from $10M of yearly revenue, counts a finetune as a derivative, and "
        "forbids competing products and the commercial training of other models.",
        "https://huggingface.co/Lightricks/LTX-2",
    )
    audio: AudioGeometry
    text_components = ("tokenizer", "text_encoder", "connectors")
    text_length = 1024
    lora_targets = (
        "transformer_blocks.*attn*.to_[qkv]",
        "transformer_blocks.*attn*.to_out.0",
        "transformer_blocks.*ff.net.0.proj",
        "transformer_blocks.*ff.net.2",
    )
    takes_frame_levels = takes_first_frame = takes_last_image = appends_keyframes = one_dtype = True
    model_keys = ("distilled", "reference_downscale")
    negative_prompt = stock.DEFAULT_NEGATIVE_PROMPT

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        source.leave_out("prompt_enhancer", "processor", "duration_head", "diffusion_decoder")
        self.distilled = choose_denoiser(source, settings)
        super().__init__(source, settings)
        vae, audio_vae, self._config = map(source.config, ("vae", "audio_vae", "transformer"))
        if any(self._config[f"{kind}patch_size{axis}"] != 1 for kind in ("", "audio_") for axis in ("", "_t")):
            raise UserError(f"{source.path} has a patch size above 1, unlike any LTX-2 release. Use a release.")
        time, space, _ = self._config["vae_scale_factors"]
        self.geometry = Geometry(
            channels=vae["latent_channels"],
            time=time,
            space=space,
            patch=(1, 1, 1),
            frame_step=time,
            fps=24,
            min_frames=time + 1 if self.task == "i2v" else 1,
            side_step=settings.reference_downscale,
        )
        self.audio = AudioGeometry(
            sample_rate=audio_vae["sample_rate"],
            waveform_channels=audio_vae["in_channels"],
            latent_rate=audio_vae["sample_rate"] / audio_vae["mel_hop_length"] / tokens.MELS_PER_LATENT,
            channels=audio_vae["latent_channels"],
            width=audio_vae["mel_bins"] // tokens.MELS_PER_LATENT,
        )
        # A distilled model's scheduler is told its levels, and so stores no shift to train with.
        self._shift = scheduler_shift(source.config("scheduler") | {"use_dynamic_shifting": True})
        self.process = replace(self.process, shift=self._shift)
        if source.config("scheduler")["shift_terminal"]:  # It stretches the levels between the first and the last.
            self.min_steps = 2
        self.fps = self.geometry.fps
        self._objective = ObjectiveSettings()
        self._guidance: float | None = None

    def defaults(self) -> dict[str, Any]:
        """The shift stops where the scheduler's line ends. Carried on, it leaves long clips only the highest levels."""
        defaults = super().defaults()
        few_steps = {"guidance": 1.0, "steps": len(stock.DISTILLED_SIGMA_VALUES)}
        defaults["validation"] |= few_steps if self.distilled else {"steps": 30}
        defaults["model"] = {"distilled": self.distilled}  # A whole-pipeline export has no file's name to tell it by.
        max_shift = round(math.exp(self.source.config("scheduler")["max_shift"]), 2)
        return defaults | {"objective": {"first_frame": float(self.task == "i2v"), "max_shift": max_shift}}

    def configure(self, recipe: Recipe) -> None:
        objective = self._objective = recipe.objective
        if objective.chunks:
            raise UserError("`objective.chunks`: LTX-2 makes a clip and its sound in one piece. Remove the key.")
        if self.task == "i2v":
            require_first_frame(objective)
        if self.distilled:
            log.warning(
                "This LTX-2 checkpoint is a distilled one, and training wears away its few-step sampling. "
                "Train the full model instead: its LoRA also loads into the distilled one."
            )
        self.fps = recipe.data.fps or self.fps
        self._guidance = recipe.validation.guidance
        self._declare(recipe.data.inputs)
        self.masks_self_attention = bool(objective.keyframes) or 0 < objective.last_frame < 1
        if self.streams:
            self.pipeline_class = LTX2InContextPipeline
        elif any(getattr(objective, name) for name in FURTHER_FRAMES):
            self.pipeline_class = LTX2ConditionPipeline

    def _declare(self, inputs: Mapping[str, str]) -> None:
        downscale = self.settings.reference_downscale
        self.streams = references.streams(inputs, downscale)
        self.pipeline_inputs = dict.fromkeys(self.streams, "reference_conditions")
        # The pipeline's shift counts every token. A free reference's length is not known from the clip's.
        growth = 1 + sum(spec.aligned for spec in self.streams.values()) / downscale**2
        self.process = replace(self.process, shift=lambda count: self._shift(round(count * growth)))

    def lora_metadata(self) -> dict[str, str]:
        return {"reference_downscale_factor": str(self.settings.reference_downscale)} if self.streams else {}

    # Encoding

    def load_component(self, name: str, device: torch.device, dtype: torch.dtype | None = None) -> Any:
        """The decoders of sound are small and stay in fp32, since the pipeline casts what it gives them."""
        return super().load_component(name, device, None if name in ("audio_vae", "vocoder") else dtype)

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        """A keyframe is the first frame that its latent frame holds, encoded alone."""
        vae = parts["vae"]
        mean, std = (values.view(1, -1, 1, 1, 1) for values in (vae.latents_mean, vae.latents_std))
        posterior, scale = vae.encode(pixels).latent_dist, vae.config.scaling_factor / std
        encoded = {"mean": (posterior.mean - mean) * scale, "std": posterior.std * scale}
        if self._stills:
            openings = [0, *range(1, pixels.shape[2], self.geometry.time)]
            frames = openings if self._stills == "all" else openings[-1:]
            stills = [vae.encode(pixels[:, :, at : at + 1]).latent_dist.mean for at in frames]
            encoded["stills"] = (torch.cat(stills, dim=2) - mean) / std
        return encoded

    @property
    def _stills(self) -> str | None:
        """Which latent frames may become keyframes."""
        return "all" if self._objective.keyframes else "last" if self._objective.last_frame else None

    def media_settings(self) -> dict[str, Any]:
        return {"tiling": self.tile_vae, "stills": self._stills, "downscale": self.settings.reference_downscale}

    def encode_input(self, encode: Callable[[Tensor], Tensors], name: str, pixels: Tensors) -> Tensors:
        """The stock pipeline takes the mode of a reference's posterior."""
        if name not in self.streams:
            return super().encode_input(encode, name, pixels)
        return {"mean": encode(references.shrunk(pixels[name], self.settings.reference_downscale))["mean"]}

    def encode_audio(self, parts: Parts, waveform: Tensor, latents: int) -> Tensor:
        """The encoder can give one latent more than the pipeline counts. Each band of a channel has its statistics."""
        vae = parts["audio_vae"]
        config = vae.config
        mel = log_mel(waveform, sample_rate=config.sample_rate, hop=config.mel_hop_length, bands=config.mel_bins)
        mean, std = (values.view(self.audio.channels, 1, -1) for values in (vae.latents_mean, vae.latents_std))
        return ((vae.encode(mel).latent_dist.mean[:, :, :latents] - mean) / std)[..., None]

    def encode_text(self, parts: Parts, caption: str) -> Tensors:
        """What the connectors make of all Gemma's layers. They fill the padding with registers, so there is no mask."""
        states, mask, *_ = self.assemble(parts).encode_prompt(
            caption, do_classifier_free_guidance=False, max_sequence_length=self.text_length
        )
        video, audio, _ = parts["connectors"](states.to(parts["connectors"].dtype), mask, padding_side="left")
        return {"prompt_embeds": video, "audio_prompt_embeds": audio}

    def count_tokens(self, caption: str) -> int:
        return super().count_tokens(caption.strip())

    def text_bytes(self, caption: str) -> int:
        return 2 * self.text_length * sum(self._text_widths)

    def blank_conditions(self, caption: str, size: Size, inputs: Mapping[str, Size]) -> Tensors:
        names = ("prompt_embeds", "audio_prompt_embeds")
        shapes = {name: (self.text_length, width) for name, width in zip(names, self._text_widths, strict=True)}
        blank = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
        if self._stills:
            frames, *area = self.geometry.latent_size(size)
            stills = frames if self._stills == "all" else 1
            blank["stills"] = torch.empty(self.geometry.channels, stills, *area, device="meta")
            blank[KEYFRAMES] = torch.empty(frames, dtype=torch.bool, device="meta")
        return blank

    @property
    def _text_widths(self) -> tuple[int, int]:
        """Of the video's text and of the sound's."""
        config = self._config
        if config["use_prompt_embeddings"]:
            return config["caption_channels"], config["caption_channels"]
        return config["cross_attention_dim"], config["audio_cross_attention_dim"]

    # The denoiser

    def build_denoiser(self, name: str) -> nn.Module:
        model = super().build_denoiser(name)
        add_masks(model)
        return model

    def unused_modules(self, model: nn.Module) -> tuple[str, ...]:
        unused = ["keyframes_abs_pos_embedding"] if self._config["use_keyframes_abs_pos_embedding"] else []
        if not self.trains_audio:
            owners = {"": model} | {f"transformer_blocks.{at}.": block for at, block in enumerate(self.blocks(model))}
            for prefix, owner in owners.items():
                names = dict(owner.named_children()) | dict(owner.named_parameters(recurse=False))
                unused += [prefix + name for name in names if _SOUND_PART.search(name)]
        return tuple(unused)

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        count = len(batch.noisy)
        parts = [tokens.clip_tokens(batch.noisy, batch.levels, self.geometry, self.fps), *self._appended(batch)]
        video, level = tokens.joined(parts), batch.levels.amax(1)
        sound = batch.streams.get(AUDIO)
        latents = sound.noisy if sound else batch.noisy.new_zeros(count, self.audio.channels, 0, self.audio.width, 1)
        audio, audio_coords = tokens.audio_tokens(latents, self.audio)
        audio_level = sound.levels[:, 0] if sound and latents.shape[2] else level
        arguments = {
            "hidden_states": video.values.to(dtype),
            "audio_hidden_states": audio.to(dtype),
            "encoder_hidden_states": batch.conditions["prompt_embeds"].to(dtype),
            "audio_encoder_hidden_states": batch.conditions["audio_prompt_embeds"].to(dtype),
            "timestep": 1000 * (video.levels if batch.per_frame or len(parts) > 1 else level),
            "audio_timestep": 1000 * audio_level,
            "sigma": 1000 * level,
            "audio_sigma": 1000 * audio_level,
            "video_coords": video.coords,
            "audio_coords": audio_coords,
            "isolate_modalities": sound is None,
            "use_cross_timestep": True,
            "return_dict": False,
        }
        if video.real is not None:
            arguments["video_self_attention_mask"] = video.real[:, None]
        if any(batch.silent):
            hears = [level.new_full((1, 1), not silent, dtype=torch.bool) for silent in batch.silent]
            arguments[HEARS] = torch.stack(hears)
        return arguments

    def _appended(self, batch: Batch) -> list[tokens.Tokens]:
        appended, objective, frames = [], self._objective, batch.noisy.shape[2]
        between = min(objective.max_keyframes, frames - 2) if objective.keyframes else 0
        if frames > 1 and (places := between + bool(objective.last_frame)):
            stills, chosen, full = (
                batch.conditions["stills"],
                batch.conditions[KEYFRAMES],
                not self.masks_self_attention,
            )
            appended.append(tokens.keyframe_tokens(stills, chosen, places, self.geometry, self.fps, always_full=full))
        for name in self.streams:
            reference, downscale = batch.streams[name], self.settings.reference_downscale
            appended.append(tokens.clip_tokens(reference.clean, reference.levels, self.geometry, self.fps, downscale))
        return appended

    def unpack(self, output: Any, batch: Batch) -> Tensor | Tensors:
        size = batch.noisy.shape[2:]
        video = output[0][:, : size.numel()].transpose(1, 2).unflatten(2, size)
        if AUDIO not in batch.streams:
            return video
        channels, length, *rest = batch.streams[AUDIO].noisy.shape[1:]
        return {VIDEO: video, AUDIO: output[1][:, :length].unflatten(2, (channels, *rest)).transpose(1, 2)}

    def context_split(self, model: nn.Module) -> ContextSplit:
        return context.split(self._config)

    # Sampling

    def call_settings(self) -> dict[str, Any]:
        return self._call_settings(self._guidance)

    def _call_settings(self, guidance: float | None) -> dict[str, Any]:
        settings = {"frame_rate": self.fps, **sampling.guidance_settings(guidance, self._config)}
        if self.settings.reference_downscale > 1:
            settings["reference_downscale_factor"] = self.settings.reference_downscale
        return settings

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        """For a pipeline from `sampling.around_cached_text`."""
        if self.task == "i2v" and request.image is None:
            raise UserError("An image-to-video model samples from an image. Set `validation.image`, or --image.")
        size = request.frames, request.height, request.width
        arguments = self.call_size(size) | self._call_settings(request.guidance)
        arguments |= sampling.text_arguments(request, pipeline.vae.device, pipeline.vae.dtype)
        # Left to the pipeline, it would depend on the text encoder, which is not loaded.
        crf = stock.LTX2_5_IMAGE_CRF if is_25(self.source) else stock.DEFAULT_IMAGE_CRF
        if isinstance(pipeline, LTX2ConditionPipeline | LTX2InContextPipeline):
            arguments["conditions"] = sampling.frame_conditions(request, self.geometry, crf)
        elif request.image is not None:
            arguments |= {"image": request.image, "image_crf": crf}
        if request.inputs:
            arguments["reference_conditions"] = sampling.reference_conditions(request, list(self.streams))
        generator = torch.Generator().manual_seed(request.seed)
        return arguments | self.call_schedule(request.steps, request.shift) | {"generator": generator}

    def call_schedule(self, steps: int, shift: float | None) -> dict[str, Any]:
        if self.distilled and shift is None and steps == len(stock.DISTILLED_SIGMA_VALUES):
            return {"num_inference_steps": steps, "sigmas": stock.DISTILLED_SIGMA_VALUES}
        return super().call_schedule(steps, shift)

    def generate(self, pipeline: Any, request: SampleRequest) -> Tensor:
        return self.generate_with_audio(pipeline, request).frames

    def generate_with_audio(self, pipeline: Any, request: SampleRequest) -> Generated:
        later_frames = request.known or request.last_image is not None
        kind = LTX2ConditionPipeline if later_frames and not self.streams else self.pipeline_class
        pipeline = sampling.around_cached_text(pipeline, kind, self._text_widths[0])
        pipeline.scheduler = shifted_scheduler(pipeline.scheduler, request.shift)
        video, audio = pipeline(**self.call_arguments(pipeline, request), output_type="pt", return_dict=False)
        rate = pipeline.vocoder.config.output_sampling_rate
        return Generated(to_frames(video[0]), audio[0].float().clamp(-1, 1).cpu(), rate)
