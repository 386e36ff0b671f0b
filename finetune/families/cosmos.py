"""NVIDIA Cosmos: Predict1, Predict2 and Predict2.5."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_cosmos
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Batch, Tensors
from finetune.core.geometry import Geometry, Native
from finetune.core.objective import Process
from finetune.errors import UserError
from finetune.families.base import Family, Parts
from finetune.families.parts import wan_vae
from finetune.families.parts.encoders import padded_tokens
from finetune.families.parts.frame_levels import require_first_frame
from finetune.families.requests import SampleRequest, to_frames
from finetune.weights.source import ModelSource

# A pipeline that is given embeddings checks no prompt. The caption's tokens go with them, so that we can.
_CAPTION = "caption_tokens"
_PREDICT1_NATIVE = Native(
    sizes=((704, 1280), (704, 960), (960, 960), (960, 704), (1280, 704)),
    lengths=(121,),
    described="1280x704, 960x704 or 960x960, wide or upright, and 121 frames",
)
_GIVEN_LEVEL = 1e-4  # what the stock pipelines tell the model about a clean frame
_SYSTEM_MESSAGE = "You are a helpful assistant who will provide prompts to an image generator."
_NOT_NEEDED = "Caching, training and export do not need it."


class Cosmos(Family):
    """What the generations share: the transformer, its masks, T5, and sampling under the safety checker.

    A video-to-world model is told by a mask which frames are given. A still has none, so it trains in any task.
    """

    text_length = 512
    lora_targets = (
        "transformer_blocks.*.attn?.to_[qkv]",
        "transformer_blocks.*.attn?.to_out.0",
        "transformer_blocks.*.ff.net.0.proj",
        "transformer_blocks.*.ff.net.2",
    )

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        _resize_without_torchvision()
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
            require_first_frame(recipe.objective)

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
        ready = {**denoisers, "safety_checker": _load_checker(self.pipeline_class)}
        return super().pipeline(ready, device, text=text)

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        if request.steps < 2:
            raise UserError("Cosmos's schedule needs at least 2 sampling steps. Raise `validation.steps`.")
        prompt = self.tokenizer.decode(request.text[_CAPTION].tolist(), skip_special_tokens=True)
        _check_prompt(pipeline, prompt)
        # These pipelines cast their latents for the transformer, but not their text.
        text, negative = (
            {"prompt_embeds": side["prompt_embeds"].to(pipeline.transformer.dtype)}
            for side in (request.text, request.negative)
        )
        return super().call_arguments(pipeline, replace(request, text=text, negative=negative))


class Predict1(Cosmos):
    """EDM, on a deterministic VAE."""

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
        self.geometry = self.geometry.with_native(_PREDICT1_NATIVE)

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


class Predict2(Cosmos):
    """Flow matching on Wan's VAE, with a level for each frame.

    Its pipeline speaks in sigmas. At level sigma / (1 + sigma), its model's input and output are a flow's.
    """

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
        return _check_frames(pipeline, to_frames(wan_vae.decode(pipeline.vae, latents)))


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


def _load_checker(pipeline_class: type) -> Any:
    """NVIDIA's safety checker, as the stock pipeline would build it, but before any of that one's weights are loaded.

    Cosmos's licence asks for it whenever the model generates. Nothing else here loads it.
    """
    try:
        return import_module(pipeline_class.__module__).CosmosSafetyChecker()
    except ImportError:
        raise UserError(
            "Cosmos samples only with NVIDIA's safety checker, which is not installed. "
            f"Run `pip install cosmos_guardrail`, or remove `validation.prompts`. {_NOT_NEEDED}"
        ) from None
    except OSError as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"Cosmos samples only with NVIDIA's safety checker, whose weights could not be fetched ({reason}). "
            f"Accept their licence on the Hub and run `hf auth login`. {_NOT_NEEDED}"
        ) from None


def _check_prompt(pipeline: Any, prompt: str) -> None:
    with _checker_on_device(pipeline) as checker:
        if not checker.check_text_safety(prompt):
            raise UserError(f"Cosmos's safety checker refuses the prompt {prompt!r}. Change the prompt.")


def _check_frames(pipeline: Any, frames: Tensor) -> Tensor:
    """uint8 frames [F,H,W,3] as the checker releases them, such as with faces blurred."""
    with _checker_on_device(pipeline) as checker:
        released = checker.check_video_safety(frames.numpy())
    if released is None:
        raise UserError("Cosmos's safety checker withheld this video. Change the prompt, the image or the seed.")
    return torch.as_tensor(released)


@contextmanager
def _checker_on_device(pipeline: Any) -> Iterator[Any]:
    pipeline.safety_checker.to(pipeline.vae.device)
    try:
        yield pipeline.safety_checker
    finally:
        pipeline.safety_checker.to("cpu")


def _resize_without_torchvision() -> None:
    """The stock model takes one nearest-neighbour resize from torchvision, and raises NameError where that is absent.

    torchvision cannot be installed beside every build of torch, and on a tensor it makes this very call.
    tests/families/test_cosmos.py fails once this is needless.
    """
    if not hasattr(transformer_cosmos, "transforms"):
        transformer_cosmos.transforms = SimpleNamespace(
            InterpolationMode=SimpleNamespace(NEAREST="nearest"),
            functional=SimpleNamespace(
                resize=lambda mask, size, interpolation: F.interpolate(mask, size, mode=interpolation)
            ),
        )
