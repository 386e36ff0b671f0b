"""All that families of diffusers pipelines have in common. Outside families know it as `finetune.Family`."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Batch, Tensors
from finetune.core.family import EncoderIdentity, Family, SampleRequest, Weights
from finetune.core.geometry import Size
from finetune.core.objective import Process
from finetune.errors import UserError
from finetune.families.parts.schedule import scheduler_shift, shift_settings, shifted_scheduler
from finetune.families.source import ModelSource
from finetune.families.tiling import can_tile, enable_tiling

Parts = Mapping[str, Any]  # loaded components, under their names in the pipeline

DENOISERS = ("transformer", "transformer_2")
_FP32_LIMIT = 2 * 10**9  # parameters: 8 GB


class DiffusersFamily(Family):
    """A subclass sets `pipelines`, `geometry`, `lora_targets` and `text_length`, and writes three methods.

    Those are `encode_media`, `encode_text` and `pack`. Text conditions take the names of the stock pipeline's
    arguments, such as `prompt_embeds`, so that sampling needs no more code.
    """

    pipelines: ClassVar[Mapping[str, str]]  # for each task, the name of the stock pipeline class
    media_components: tuple[str, ...] = ("vae",)
    text_components: tuple[str, ...] = ("tokenizer", "text_encoder")
    text_length: int  # tokens that the text encoder takes
    tile_vae = False  # whether the VAE works in overlapping tiles: less memory, slightly different latents
    one_dtype = False  # whether the stock pipeline hands tensors between its components without casting them
    negative_prompt: str | None = None  # what the model's makers sample with
    sampling_shift: float | None = None  # likewise, where the checkpoint's scheduler stores another
    encoding_version = 1  # raise it whenever `encode_media` or `encode_text` changes, to retire cached entries
    # Names the class in cache keys, so that it can move. It is not inherited. Default: `package.module:Class`.
    cache_name: ClassVar[str]

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        self.source = source
        self.settings = settings
        self.name = getattr(self, "name", type(self).__name__)
        native = [task for task, name in self.pipelines.items() if name == source.class_name]
        self.task = settings.task or (native or list(self.pipelines))[0]
        if self.task not in self.pipelines:
            raise UserError(f"{self.name} has no {self.task} task. Set `model.task` to {' or '.join(self.pipelines)}.")
        for key in ("experts", "high_noise_share"):
            is_set = getattr(settings, key) != ModelSettings.model_fields[key].default
            if is_set and source.index.get("boundary_ratio") is None:
                raise UserError(f"`model.{key}` is for two experts, but {source.path} has one denoiser. Remove it.")
        self.pipeline_class = getattr(import_module("diffusers"), self.pipelines[self.task])
        self.process = Process(shift=scheduler_shift(source.config("scheduler")))

    def defaults(self) -> dict[str, Any]:
        data = {"fps": self.geometry.fps, "resolution": 512, "frames": self.geometry.longest_length(49)}
        shift = self.sampling_shift if self.takes_sampling_shift else None
        sampling = {"negative_prompt": self.negative_prompt, "shift": shift}
        return {"data": data, "validation": {name: value for name, value in sampling.items() if value is not None}}

    # Components

    def component_dtype(self, name: str) -> torch.dtype:
        """A function of the files alone, so that the cache holds the same numbers whatever the run's precision.

        Text encoders keep their stored dtype. One too large for a common GPU in fp32 runs in bf16, as it does in use.
        """
        if name not in self.text_components or not self.source.has_weights(name):
            return torch.float32
        counts = self.source.weights(name).elements()
        stored = {"F32": torch.float32, "F16": torch.float16}.get(max(counts, key=counts.__getitem__), torch.bfloat16)
        return torch.bfloat16 if stored == torch.float32 and sum(counts.values()) > _FP32_LIMIT else stored

    def load_component(self, name: str, device: torch.device, dtype: torch.dtype | None = None) -> Any:
        component = self.source.load(name, dtype or self.component_dtype(name))
        if name == "vae" and self.tile_vae:
            enable_tiling(component)
        return component.to(device) if isinstance(component, nn.Module) else component

    def load_parts(self, names: Iterable[str], device: torch.device) -> dict[str, Any]:
        return {name: self.load_component(name, device) for name in names}

    def assemble(self, parts: Parts) -> Any:
        """The stock pipeline with only these components. With just the text's, it can run `encode_prompt`."""
        arguments = {}
        for name, parameter in inspect.signature(self.pipeline_class).parameters.items():
            if name in parts:
                arguments[name] = parts[name]
            elif name in self.source.index and not isinstance(self.source.index[name], list):
                arguments[name] = self.source.index[name]
            elif parameter.default is parameter.empty:
                arguments[name] = None
        return self.pipeline_class(**arguments)

    # Encoding

    @abstractmethod
    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        """Pixels [1,3,F,H,W] in [-1, 1] as the normalised `mean` and `std`, [1,C,F,H,W], and conditions [1,...]."""

    @abstractmethod
    def encode_text(self, parts: Parts, caption: str) -> Tensors:
        """What is cached of one caption, each [1,...]."""

    def media_settings(self) -> dict[str, Any]:
        """What `encode_media` depends on, besides the components' files."""
        return {"task": self.task, "tiling": self.tile_vae}

    def text_settings(self) -> dict[str, Any]:
        """What `encode_text` depends on, besides the components' files."""
        return {"length": self.text_length}

    def media_identity(self) -> EncoderIdentity:
        return self._identity(self.media_components, self.media_settings())

    def text_identity(self) -> EncoderIdentity:
        return self._identity(self.text_components, self.text_settings())

    def media_encoder(self, device: torch.device) -> Callable[[Tensor], Tensors]:
        parts = self.load_parts(self.media_components, device)
        return lambda pixels: _encode(self.encode_media, parts, pixels[None].to(device), device)

    def text_encoder(self, device: torch.device) -> Callable[[str], Tensors]:
        parts = self.load_parts(self.text_components, device)
        return lambda caption: _encode(self.encode_text, parts, caption, device)

    @cached_property
    def tokenizer(self) -> Any:
        return self.source.load("tokenizer")

    def count_tokens(self, caption: str) -> int:
        """The caption's length before it is cut to `text_length`."""
        return len(self.tokenizer(caption, verbose=False).input_ids)

    def tokens_cut(self, caption: str) -> int:
        return max(0, self.count_tokens(caption) - self.text_length)

    def text_bytes(self, caption: str) -> int:
        return 2 * self.text_length * self.text_width

    @cached_property
    def text_width(self) -> int:
        """Numbers per token of encoded text."""
        config = self.source.config("text_encoder")
        config = config.get("text_config") or config
        return config.get("d_model") or config["hidden_size"]

    def _identity(self, components: tuple[str, ...], settings: Mapping[str, Any]) -> EncoderIdentity:
        kind = type(self)
        common = {
            "family": vars(kind).get("cache_name", f"{kind.__module__}:{kind.__qualname__}"),
            "version": self.encoding_version,
            "dtypes": {name: str(self.component_dtype(name)) for name in components},
        }
        files = tuple(file for name in components for file in self.source.files(name))
        return EncoderIdentity(files, {**common, **settings})

    # The denoiser

    def build_denoiser(self, name: str) -> nn.Module:
        return self.source.component_class(name).from_config(self.source.config(name))

    def weights(self, name: str) -> Weights:
        return self.source.weights(name)

    def unpack(self, output: Any, batch: Batch) -> Tensor:
        return output[0]

    # Sampling

    def pipeline(self, denoisers: Mapping[str, nn.Module], device: torch.device, *, text: bool = True) -> Any:
        parts: dict[str, Any] = dict(denoisers)
        dtype = next((getattr(model, "dtype", torch.float32) for model in denoisers.values()), torch.float32)
        wanted = inspect.signature(self.pipeline_class).parameters
        for name in self.source.components:
            if name in parts or name not in wanted or (name in self.text_components and not text):
                continue
            # An expert that is not being trained runs in the dtype of the one that is.
            if name in DENOISERS or self.one_dtype:
                parts[name] = self.load_component(name, device, dtype)
            else:
                parts[name] = self.load_component(name, device)
        return self.assemble(parts)

    @property
    def takes_sampling_shift(self) -> bool:
        return shift_settings(self.source.config("scheduler"), 1.0) is not None

    def call_frames(self, frames: int) -> int:
        """The length to ask of the stock pipeline, so as to get at least `frames`."""
        return frames

    def call_size(self, size: Size) -> dict[str, int]:
        """The arguments that ask the stock pipeline for a video of this size."""
        return dict(zip(("num_frames", "height", "width"), size, strict=True))

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        """The keyword arguments of the stock pipeline's call."""
        arguments: dict[str, Any] = self.call_size((request.frames, request.height, request.width))
        text = request.text | {f"negative_{name}": value for name, value in request.negative.items()}
        for name, value in text.items():
            dtype = pipeline.vae.dtype if self.one_dtype and value.is_floating_point() else value.dtype
            arguments[name] = value[None].to(pipeline.vae.device, dtype)
        if request.guidance is not None:
            arguments["guidance_scale"] = request.guidance
        if self.task == "i2v":
            if request.image is None:
                raise UserError("An image-to-video model samples from an image. Set `validation.image`, or --image.")
            arguments["image"] = request.image
        elif request.image is not None:
            raise UserError("A text-to-video model takes no image. Remove the image, or set `model.task: i2v`.")
        generator = torch.Generator().manual_seed(request.seed)
        return {**arguments, **self.call_settings(), "num_inference_steps": request.steps, "generator": generator}

    def generate(self, pipeline: Any, request: SampleRequest) -> Tensor:
        stored = pipeline.scheduler
        if request.shift is not None:
            pipeline.scheduler = shifted_scheduler(stored, request.shift)
        try:
            video = pipeline(**self.call_arguments(pipeline, request), output_type="pt", return_dict=False)[0][0]
        finally:
            pipeline.scheduler = stored
        return to_frames(video if video.ndim == 4 else video[None])


def configure_family(family: DiffusersFamily, recipe: Recipe) -> None:
    """Show a family its recipe. What holds for all families is done here, since `configure` is theirs to replace."""
    family.configure(recipe)
    if recipe.memory.tile_vae and not can_tile(vae := family.source.component_class("vae")):
        raise UserError(
            f"`memory.tile_vae`: this {family.name} model's VAE, {vae.__name__}, cannot work in tiles. Remove the key, "
            "and lower `data.resolution` or `data.frames` if the VAE does not fit."
        )
    if recipe.memory.tile_vae is not None:
        family.tile_vae = recipe.memory.tile_vae


def to_frames(video: Tensor) -> Tensor:
    """[F,3,H,W] in [0, 1] as uint8 [F,H,W,3] on the CPU."""
    return (video.float().clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu()


def _encode(encode: Callable[[Parts, Any], Tensors], parts: Parts, value: Any, device: torch.device) -> Tensors:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        encoded = encode(parts, value)
    # Copied, since a view would keep all of its storage alive, and safetensors refuses tensors that share one.
    return {name: item[0].cpu().clone(memory_format=torch.contiguous_format) for name, item in encoded.items()}
