"""MiniMax H3: from text, from a first and a last frame, or from reference pictures."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping
from math import prod
from typing import Any, ClassVar

import numpy as np
import torch
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ImageReference
from diffusers.modular_pipelines.minimax_h3.encoders import encode_vae_condition
from PIL import Image
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.audio import AudioGeometry
from finetune.core.batch import Batch, StreamSpec, Tensors
from finetune.core.geometry import Size
from finetune.core.pictures import FIRST_FRAME, LAST_FRAME, Illustrated, Text
from finetune.core.splits import ContextSplit, TokenStream
from finetune.errors import UserError
from finetune.families.base import Denoiser, Family, Licence, Parts
from finetune.families.h3 import sequence, text
from finetune.families.h3.geometry import GroupedFrames
from finetune.families.h3.sampling import run_blocks
from finetune.families.parts.schedule import shifted_scheduler
from finetune.families.requests import Generated, SampleRequest, to_frames
from finetune.weights.source import ModelSource

FPS = 24
STOCK_LENGTHS = (124, 345)  # the fewest and the most frames that the stock pipeline makes
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and the deviation of the VAE's pixels in [0, 1]
_WORKFLOWS = {"t2v": "t2va", "i2v": "fl2va", "ref2v": "ref2va"}
_REFERENCES = ("reference", *(f"reference_{number}" for number in range(2, 10)))


class H3(Family):
    """A given picture is not a frame of the video, but further rows. The text encoder reads it too."""

    cache_name = "finetune.families.h3.family:H3"
    name = "minimax-h3"
    pipelines: ClassVar = dict.fromkeys(_WORKFLOWS, "MiniMaxH3ModularPipeline")
    licence = Licence(
        "H3's licence is reported to exclude the US, the EU, the UK and South Korea, to need MiniMax's permission "
        "above $20M of yearly revenue, and to forbid using its outputs to improve other models. Read it first.",
        "https://huggingface.co/MiniMaxAI/MiniMax-H3",
    )
    geometry: GroupedFrames
    audio: AudioGeometry
    lora_targets = (
        "transformer_blocks.*.attn.to_[qkv]",
        "transformer_blocks.*.attn.to_out.0",
        "transformer_blocks.*.ff.net.0.proj",
        "transformer_blocks.*.ff.net.2",
    )
    fp32_modules = ("proj_in", "audio_proj_in", "time_embedder", "proj_out", "audio_proj_out")
    text_components = ("tokenizer", "processor", "text_encoder")
    text_length = joint_text = 256  # a usual caption's; none is cut or padded
    text_layers = text.LAYER
    tile_vae = True  # as the stock VAE does by default
    takes_batches = False  # a batch would share one layout and one noise level, and text cannot be padded
    takes_guidance = False

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        denoiser, other = "transformer", "transformer_ref"
        if settings.task == "ref2v":
            denoiser, other = other, denoiser
        source.leave_out(other)
        super().__init__(source, settings)
        self.denoisers, self.workflow = (Denoiser(denoiser),), _WORKFLOWS[self.task]
        self.takes_last_image = self.task == "i2v"
        self.vae_takes_batches = self.task == "t2v"  # each given picture has a draw of its own
        self.geometry, self.audio = self._geometry(), self._audio_geometry()
        self._declare((), last_frame=0.0)

    def _geometry(self) -> GroupedFrames:
        vae = self.source.config("vae")
        time, group = prod(vae["temporal_downsample_factors"]), vae["clip_length"]
        tail = group - time * vae["token_drop"]
        return GroupedFrames(
            channels=vae["latent_channels"],
            time=time,
            space=prod(vae["spatial_downsample_factors"]),
            patch=tuple(self.source.config(self.denoisers[0].name)["patch_size"]),
            frame_step=group,
            tail=tail,
            fps=FPS,
            min_frames=group + tail if self.task == "i2v" else 1,
            max_frames=STOCK_LENGTHS[1],
            reference_edge=self.source.index.get("reference_image_short_edge", 2048) if self.task == "ref2v" else None,
        )

    def _audio_geometry(self) -> AudioGeometry:
        vae = self.source.config("audio_vae")
        return AudioGeometry(
            sample_rate=vae["sampling_rate"],
            waveform_channels=sequence.STEREO,
            latent_rate=vae["sampling_rate"] / prod(vae["encoder_rates"]),
            channels=vae["latent_channels"],
            width=sequence.STEREO,
            shift=self.source.config("audio_scheduler")["shift"] / self.source.config("scheduler")["shift"],
        )

    def _declare(self, inputs: Collection[str], last_frame: float) -> None:
        """What a sample is given: these `data.inputs`, and its last frame with this probability."""
        if self.task == "ref2v":
            references = tuple(name for name in _REFERENCES if name in {"reference", *inputs})
            self.streams = {name: StreamSpec(aligned=False, optional=name != "reference") for name in references}
            self.pipeline_inputs = dict.fromkeys(references, "references")
            self.text_pictures = (references,)
        elif self.task == "i2v":
            chances = {(FIRST_FRAME,): 1 - last_frame, (FIRST_FRAME, LAST_FRAME): last_frame}
            self.text_pictures = tuple(pictures for pictures, chance in chances.items() if chance)
            self.needs_last_image = last_frame == 1

    def defaults(self) -> dict[str, Any]:
        """The sampler's shift of 12 would put most steps above a noise level of 0.9."""
        return {
            "data": {"fps": FPS, "resolution": 512, "frames": STOCK_LENGTHS[0]},
            "objective": {"timesteps": "uniform", "shift": 8.0, "guidance": 3.5},
        }

    def configure(self, recipe: Recipe) -> None:
        if recipe.data.fps != FPS:
            raise UserError(
                f"`data.fps` is {recipe.data.fps:g}, but H3 has no input for the rate: at any other than {FPS}, the "
                "picture would run apart from the sound. Remove the key."
            )
        for name in filter(re.compile(r"reference(_\d+)?").fullmatch, recipe.data.inputs):
            if self.task != "ref2v":
                raise UserError(f"`data.inputs.{name}` needs H3's denoiser for references. Set `model.task: ref2v`.")
            if name not in _REFERENCES:
                raise UserError(f"`data.inputs.{name}`: H3 takes nine: name them reference, reference_2 and so on.")
        self._declare(recipe.data.inputs, recipe.objective.last_frame)

    # Encoding

    def load_component(self, name: str, device: torch.device, dtype: torch.dtype | None = None) -> Any:
        if name == "processor":
            return text.Processor(self.source.location(name), self.tokenizer)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.nn.utils.weight_norm` is deprecated")  # the audio VAE's
            component = super().load_component(name, device, dtype)
        if name == "vae" and not self.tile_vae:
            component.disable_tiling()
        return component

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        vae, frames = parts["vae"], pixels.shape[2]
        posterior = vae.encode(_normalised(pixels / 2 + 0.5, *_IMAGENET)).latent_dist
        mean, std = vae.config.latents_mean, vae.config.latents_std
        encoded = {"mean": _normalised(posterior.mean, mean, std), "std": _normalised(posterior.std, [0.0], std)}
        if self.task == "i2v":
            encoded |= {FIRST_FRAME: _picture(vae, pixels[:, :, :1]), LAST_FRAME: _picture(vae, pixels[:, :, -1:])}
        elif self.task == "ref2v" and frames == 1:
            encoded["picture"] = _picture(vae, pixels)
        return encoded

    def encode_input(self, encode: Callable[[Tensor], Tensors], name: str, pixels: Tensors) -> Tensors:
        if name not in self.streams:
            return super().encode_input(encode, name, pixels)
        return {name: encode(pixels[name])["picture"]}

    def encode_audio(self, parts: Parts, waveform: Tensor, latents: int) -> Tensor:
        """The VAE is mono, and takes left and right as a batch. It may give one latent too many."""
        vae = parts["audio_vae"]
        sides = vae.encode(waveform.transpose(0, 1)).latent_dist.mode()[:, :, :latents]
        return _normalised(sides.permute(1, 2, 0)[None, ..., None], vae.config.latents_mean, vae.config.latents_std)

    def encode_text(self, parts: Parts, caption: Text) -> Tensors:
        words, pictures = (caption.caption, caption.pictures) if isinstance(caption, Illustrated) else (caption, ())
        return text.encode(parts["tokenizer"], parts["text_encoder"], parts["processor"], words, pictures)

    def text_settings(self) -> dict[str, Any]:
        return {"layer": text.LAYER}

    def count_tokens(self, caption: str) -> int:
        return len(text.token_ids(self.tokenizer, caption))

    def tokens_cut(self, caption: str) -> int:
        return 0

    def text_bytes(self, caption: str) -> int:
        return 2 * self.count_tokens(caption) * self.text_width

    def blank_conditions(self, caption: str, size: Size, inputs: Mapping[str, Size]) -> Tensors:
        geometry, conditions = self.geometry, {}
        length = max(1, self.count_tokens(caption))
        for name in self.text_pictures[-1]:
            shape = geometry.latent_size((1, *inputs.get(name, size)[1:]))
            conditions[name] = conditions[f"{name}_noise"] = torch.empty(geometry.channels, *shape, device="meta")
            # The text encoder makes as many tokens of a picture as the denoiser does, delimits them and labels them.
            length += geometry.tokens(shape) + 2 + self.count_tokens(text.label(1))
        return conditions | {
            "prompt_embeds": torch.empty(length, self.text_width, dtype=torch.bfloat16, device="meta"),
            "text_token_tags": torch.empty(length, dtype=torch.long, device="meta"),
        }

    # The denoiser

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        lists = ("token_refiner.refiner_blocks", "transformer_blocks")
        return [block for name in lists for block in model.get_submodule(name).children()]

    def numbered_blocks(self, model: nn.Module) -> list[nn.Module]:
        """Without the text's, so that a block's number is the one in its tensors' names."""
        return list(model.get_submodule("transformer_blocks").children())

    def lora_metadata(self) -> dict[str, str]:
        """The two denoisers have the same layers, so nothing else in a file says which it is for."""
        return {"denoiser": self.denoisers[0].name}

    def unused_modules(self, model: nn.Module) -> tuple[str, ...]:
        return () if self.trains_audio else ("audio_proj_in", "audio_proj_out")

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        """The latents stay in fp32, as do the layers that take them."""
        if len(batch.noisy) > 1:
            raise UserError(f"H3 takes one sample in a forward pass, and not {len(batch.noisy)}. Call it for each.")
        conditions = batch.conditions
        pictures = {
            name: torch.lerp(noise, conditions[name], sequence.PICTURE_TIME)
            for name in self.text_pictures[-1]
            if (noise := conditions.get(f"{name}_noise")) is not None
        }
        return {
            **sequence.pack(batch, pictures, self.geometry.patch, self.audio.channels),
            "encoder_hidden_states": conditions["prompt_embeds"].to(dtype),
            "return_dict": False,
        }

    def unpack(self, output: Any, batch: Batch) -> Tensors:
        return sequence.unpack(output[0], output[1], batch, self.geometry.patch)

    def context_split(self, model: Any) -> ContextSplit:
        """The packed sequence is one stream, from the first block on. Before that, each rank refines all the text."""
        rows = ("rows",)
        return ContextSplit(
            plan=model._cp_plan,
            heads=model.config.num_attention_heads,
            streams={"rows": TokenStream("transformer_blocks.0.hidden_states")},
            attention={"transformer_blocks.*.attn": (rows, rows)},
        )

    # Sampling

    def assemble(self, parts: Parts) -> Any:
        pipeline = super().assemble(parts)
        if edge := self.geometry.reference_edge:
            pipeline.update_components(reference_image_short_edge=edge)
        return pipeline

    def given_pictures(self, request: SampleRequest) -> list[np.ndarray]:
        if self.task != "ref2v":
            return [np.array(image) for image in (request.image, request.last_image) if image is not None]
        stills = [request.inputs[name][0].numpy() for name in self.streams if name in request.inputs]
        return [self._sized_reference(still) for still in stills]

    def _sized_reference(self, pixels: np.ndarray) -> np.ndarray:
        """One that was read from a file has this size already."""
        own = (1, pixels.shape[0], pixels.shape[1])
        _, height, width = self.geometry.free_size(own, own)
        return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.LANCZOS))

    def call_frames(self, frames: int) -> int:
        return max(frames, STOCK_LENGTHS[0])

    def call_steps(self, steps: int) -> int:
        """The stock scheduler counts the clean end as a step."""
        return steps + 1

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        """The inputs of the blocks that follow the text encoder."""
        frames = max(request.frames, self.geometry.shortest_decoded)
        arguments = {
            **self.call_size((frames, request.height, request.width)),
            "prompt_embeds": request.text["prompt_embeds"][None].to(pipeline.vae.device),
            "text_token_tags": request.text["text_token_tags"],
            "num_inference_steps": self.call_steps(request.steps),
            "generator": torch.Generator().manual_seed(request.seed),
        }
        if self.task == "i2v":
            arguments |= {"image": request.image, "last_image": request.last_image}
        if self.task == "ref2v":
            images = map(Image.fromarray, self.given_pictures(request))
            arguments["references"] = [MiniMaxH3ImageReference(image) for image in images]
        return arguments

    def generate(self, pipeline: Any, request: SampleRequest) -> Tensor:
        return self.generate_with_audio(pipeline, request).frames

    def generate_with_audio(self, pipeline: Any, request: SampleRequest) -> Generated:
        """A video that is too short to decode is the start of a longer one."""
        arguments = self.call_arguments(pipeline, request) | {"output_type": "pt"}
        state = run_blocks(pipeline, arguments, self._schedulers(pipeline, request.shift))
        frames = to_frames(state.get("videos")[0, : request.frames])
        if request.frames == 1:
            return Generated(frames)
        rate, seconds = state.get("sampling_rate"), self.audio.latents(request.frames, FPS) / self.audio.latent_rate
        return Generated(frames, state.get("audio")[0, :, : round(rate * seconds)].cpu(), rate)

    def _schedulers(self, pipeline: Any, shift: float | None) -> Mapping[str, Any]:
        """The sound's shift follows the picture's, so that their levels stay paired as they are in training."""
        if shift is None:
            return {}
        return {
            "scheduler": shifted_scheduler(pipeline.scheduler, shift),
            "audio_scheduler": shifted_scheduler(pipeline.audio_scheduler, shift * self.audio.shift),
        }


def _picture(vae: Any, pixels: Tensor) -> Tensor:
    """The stock pipeline's one draw from a still's posterior, which is the same every time."""
    return encode_vae_condition(vae, ((pixels + 1) * 127.5).round(), *_IMAGENET)


def _normalised(values: Tensor, mean: Collection[float], std: Collection[float]) -> Tensor:
    """[B,C,F,H,W], channel by channel."""
    centre, spread = (values.new_tensor(one).view(-1, 1, 1, 1) for one in (mean, std))
    return (values - centre) / spread
