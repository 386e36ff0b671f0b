"""`finetune.Family`: all that the loop knows about one model."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.objective import CausalSettings
from finetune.config.recipe import Recipe
from finetune.core.audio import AudioGeometry
from finetune.core.batch import Batch, StreamSpec, Tensors
from finetune.core.geometry import Geometry, Size
from finetune.core.objective import Process
from finetune.core.pictures import PictureSets, Text
from finetune.core.splits import ContextSplit, PipelineSplit, TensorSplit
from finetune.core.tuning import FastPath
from finetune.errors import UserError
from finetune.families.parts.schedule import Student, scheduler_shift, shift_settings, shifted_scheduler
from finetune.families.requests import Generated, SampleRequest, to_frames
from finetune.families.text_streaming import Map, encoding, load_text_parts
from finetune.families.tiling import enable_tiling
from finetune.weights.source import ModelSource
from finetune.weights.tensors import Weights

Parts = Mapping[str, Any]  # loaded components, under their names in the pipeline

DENOISERS = ("transformer", "transformer_2", "transformer_ref")
_FAMILY_KEYS = ("distilled", "reference_downscale")  # of `model`: keys that most families have no use for
_FP32_LIMIT = 2 * 10**9  # parameters: 8 GB


@dataclass(frozen=True)
class Denoiser:
    """One of a model's denoisers. An update trains exactly one."""

    name: str = "transformer"  # its component in the pipeline
    label: str | None = None  # its folder in an export, where the model has several
    levels: tuple[float, float] = (0.0, 1.0)  # the noise levels that it serves
    share: float = 1.0  # of the updates


@dataclass(frozen=True)
class Licence:
    """Terms of a released model that its users may not expect. `plan` and the model card point to them."""

    note: str  # whole sentences
    link: str


@dataclass(frozen=True)
class EncoderIdentity:
    """All that an encoder's output depends on, besides its input. The cache is keyed by it."""

    files: tuple[Path, ...]  # weights, configs and vocabularies; their content counts, not their names
    settings: Mapping[str, Any]  # JSON values


@dataclass(frozen=True)
class Encoder:
    """A loaded encoder. It is called with one clip or caption, and `many` takes a batch where the family can."""

    one: Callable[[Any], Tensors]
    many: Callable[[Sequence[Any]], list[Tensors]] | None = None
    map: Map = map  # runs work that calls the encoder; one that is streamed then reads its layers once for many calls

    def __call__(self, value: Any) -> Tensors:
        return self.one(value)


class Family(ABC):
    """Knows one diffusers pipeline. It draws no noise and calls no collective, and building it reads no weights.

    A subclass sets `pipelines`, `geometry`, `lora_targets` and `text_length`, and writes three methods.

    Those are `encode_media`, `encode_text` and `pack`. Text conditions take the names of the stock pipeline's
    arguments, such as `prompt_embeds`, so that sampling needs no more code.
    """

    name: str
    pipelines: ClassVar[Mapping[str, str]]  # for each task, such as "t2v", the name of the stock pipeline class
    workflow: str | None = None  # of a modular pipeline: the one that runs the task
    licence: Licence | None = None
    model_keys: tuple[str, ...] = ()  # those of `_FAMILY_KEYS` that it reads
    geometry: Geometry
    audio: AudioGeometry | None = None  # None: the model has no sound
    trains_audio = False  # the recipe's `data.audio`: whether batches hold the stream `audio`
    audio_components: tuple[str, ...] = ("audio_vae",)
    denoisers: tuple[Denoiser, ...] = (Denoiser(),)  # those that this run trains
    lora_targets: tuple[str, ...]  # globs of module names
    streams: Mapping[str, StreamSpec] = MappingProxyType({})  # the `data.inputs` that `pack` reads
    takes_batches = True  # whether a forward pass can hold more than one sample; if not, each gets its own
    min_steps = 1  # of the stock sampler
    takes_guidance = True  # whether the stock pipeline has a guidance scale and a negative prompt
    takes_frame_levels = False  # whether a sample's frames may have unlike noise levels
    takes_first_frame = False  # whether `pack` understands a given first frame
    causal: CausalSettings | None = None  # the recipe's `objective.causal`
    student: Student | None = None  # with the recipe's `objective.student_steps`
    takes_last_image = False  # whether the stock pipeline takes a last frame
    appends_keyframes = False  # whether later frames are given beside the clip, as `KEYFRAMES` says, and not in it
    needs_last_image = False  # whether it cannot run without one
    # The `data.inputs` that the stock pipeline takes, and its argument for each: a list of PIL images.
    pipeline_inputs: Mapping[str, str] = MappingProxyType({})
    masks_self_attention = False  # which rules some attention kernels out
    fp32_modules: tuple[str, ...] = ()  # of the denoiser's `_keep_in_fp32_modules`, those that also compute in fp32
    media_components: tuple[str, ...] = ("vae",)
    text_components: tuple[str, ...] = ("tokenizer", "text_encoder")
    # What the text encoder reads before a sample's caption: one set, or one without the last frame and one with it.
    # `encode_text` then gets an `Illustrated`. Each is a condition too, and those that are drawn get NAME_noise.
    text_pictures: PictureSets = ((),)
    text_length: int  # tokens that the text encoder takes
    text_layers: int | None = None  # if only the text encoder's state after so many layers is read
    device_bytes: float | None = None  # the recipe's `memory.device_gb`
    joint_text = 0  # text tokens that join the video's in every block of a usual pass; 0 with cross-attention
    tile_vae = False  # whether the VAE works in overlapping tiles: less memory, slightly different latents
    vae_takes_batches = True
    one_dtype = False  # whether the stock pipeline hands tensors between its components without casting them
    negative_prompt: str | None = None  # what the model's makers sample with
    sampling_shift: float | None = None  # likewise, where the checkpoint's scheduler stores another
    encoding_version = 1  # raise it whenever an `encode_` method changes, to retire cached entries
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
        for key in _FAMILY_KEYS:
            if key not in self.model_keys and getattr(settings, key) != ModelSettings.model_fields[key].default:
                raise UserError(f"`model.{key}` means nothing to this {self.name} model. Remove it.")
        self.pipeline_class = getattr(import_module("diffusers"), self.pipelines[self.task])
        self.process = Process(shift=scheduler_shift(source.config("scheduler")))

    def defaults(self) -> dict[str, Any]:
        """Recipe values that suit this model, as a nested mapping. They fill the keys that a recipe leaves unset."""
        data = {"fps": self.geometry.fps, "resolution": 512, "frames": self.geometry.longest_length(49)}
        shift = self.sampling_shift if self.takes_sampling_shift else None
        sampling = {"negative_prompt": self.negative_prompt, "shift": shift}
        return {"data": data, "validation": {name: value for name, value in sampling.items() if value is not None}}

    @property
    def takes_frames_anywhere(self) -> bool:
        """Whether any latent frame can be given in its place, clean, as the first can."""
        return self.takes_first_frame and self.takes_frame_levels

    @property
    def letterboxed(self) -> list[str]:
        return [name for name, spec in self.streams.items() if spec.letterbox]

    def configure(self, recipe: Recipe) -> None:
        """Meet the resolved recipe, before any denoiser is built. Raise a UserError if this model cannot train it.

        A family whose forward pass depends on other keys than `model`, such as `data.fps`, keeps them here.
        """
        return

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
        if self.source.is_modular:
            pipeline = self.pipeline_class(workflow=self.workflow)
            pipeline.update_components(**parts)
            return pipeline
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

    def encode_texts(self, parts: Parts, captions: Sequence[str]) -> list[Tensors]:
        """`encode_text` of each caption. A GPU is kept busier by a family that encodes them in one pass.

        No result may depend on the other captions, and so neither may the shape that it is computed in.
        """
        return [self.encode_text(parts, caption) for caption in captions]

    def encode_input(self, encode: Callable[[Tensor], Tensors], name: str, pixels: Tensors) -> Tensors:
        """What is cached of one of `data.inputs`. `mean` and `std` become its stream, and the rest are conditions.

        Without `std` the stream is always `mean`, and without `mean` there is no stream.

        Args:
            encode: the loaded `media_encoder`. Nothing here has a batch dimension.
            pixels: [3,F,H,W] in [-1, 1], under `name` and under each name that its `StreamSpec` reads.
        """
        own, least = pixels[name], self.geometry.min_frames
        _, length, height, width = own.shape
        # An image-to-video family is never shown a still. It gets the last frame held, whose latents are dropped.
        if length < least:
            own = torch.cat([own, own[:, -1:].expand(-1, least - length, -1, -1)], dim=1)
        encoded, (frames, _, _) = encode(own), self.geometry.latent_size((length, height, width))
        return {part: encoded[part][:, :frames] for part in ("mean", "std")}

    def encode_audio(self, parts: Parts, waveform: Tensor, latents: int) -> Tensor:
        """A waveform [1,channels,samples] in [-1, 1] as exactly `latents` normalised latents, [1,C,T,M,1]."""
        raise NotImplementedError(f"{type(self).__name__} has sound, and so needs an `encode_audio` method.")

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

    @property
    def encoder_components(self) -> tuple[str, ...]:
        """All that fill this run's cache."""
        return *self.media_components, *(self.audio_components if self.trains_audio else ()), *self.text_components

    def audio_identity(self) -> EncoderIdentity:
        return self._identity(self.audio_components, {})

    def audio_encoder(self, device: torch.device) -> Callable[[Tensor, int], Tensor]:
        """Load the encoders of sound. The function is `encode_audio` with no batch dimension, and ends on the CPU."""
        parts = self.load_parts(self.audio_components, device)

        def encode(waveform: Tensor, latents: int) -> Tensor:
            with encoding(device):
                return self.encode_audio(parts, waveform[None].to(device), latents)[0].cpu().contiguous()

        return encode

    def media_encoder(self, device: torch.device) -> Callable[[Tensor], Tensors]:
        """Load the encoders of pixels. Dropping the returned function frees them.

        It takes fp32 pixels [3,F,H,W] in [-1, 1] on any device. It returns, on the CPU, `mean` and `std` of the
        normalised posterior, [C,F,H,W] in fp32, and any conditions that the task takes from the pixels.
        """
        parts = self.load_parts(self.media_components, device)

        def many(clips: Sequence[Tensor]) -> list[Tensors]:
            with encoding(device):
                encoded = self.encode_media(parts, torch.stack([pixels.to(device) for pixels in clips]))
            return [_row(encoded, index) for index in range(len(clips))]

        def one(pixels: Tensor) -> Tensors:
            with encoding(device):
                return _row(self.encode_media(parts, pixels[None].to(device)))

        # An outside `encode_media` is promised one clip at a time.
        is_own = self.encode_media.__module__.startswith("finetune.families.")
        return Encoder(one, many if is_own and self.vae_takes_batches else None)

    def text_encoder(self, device: torch.device) -> Callable[[Text], Tensors]:
        """Load the encoders of text. The function returns what is cached: unbatched CPU tensors."""
        parts, sweep = load_text_parts(self, device)

        def many(captions: Sequence[str]) -> list[Tensors]:
            with encoding(device):
                return [_row(encoded) for encoded in self.encode_texts(parts, captions)]

        def one(caption: Any) -> Tensors:
            with encoding(device):
                return _row(self.encode_text(parts, caption))

        # A subclass that changes `encode_text` must not be passed over by the `encode_texts` that it inherits.
        writer = next(vars(kind) for kind in type(self).__mro__ if vars(kind).keys() & {"encode_text", "encode_texts"})
        return Encoder(one, many if "encode_texts" in writer else None, sweep)

    def restore_text(self, stored: Tensors) -> Tensors:
        """Cached text as conditions of one sample. Every caption must come out with the same shapes."""
        return stored

    def text_tokens(self, stored: Tensors) -> int | None:
        """How many tokens of cached text come before its padding. Only a `tuning` needs to know."""
        return None

    @cached_property
    def tokenizer(self) -> Any:
        return self.source.load("tokenizer")

    def count_tokens(self, caption: str) -> int:
        """The caption's length before it is cut to `text_length`."""
        return len(self.tokenizer(caption, verbose=False).input_ids)

    def tokens_cut(self, caption: str) -> int:
        """How many of the caption's tokens the text encoder never sees. Loads the tokenizer only."""
        return max(0, self.count_tokens(caption) - self.text_length)

    def text_bytes(self, caption: str) -> int:
        """About how large the caption's cache entry is. Loads the tokenizer only."""
        return 2 * self.text_length * self.text_width

    def blank_conditions(self, caption: str, size: Size, inputs: Mapping[str, Size]) -> Tensors | None:
        """Unbatched conditions, text included, of the shapes that a sample of this size with these inputs has.

        The memory estimate needs them where it cannot scale one sample's. Only their shapes and dtypes count.
        """
        return None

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
        """The denoiser from its config alone. The caller puts its parameters on the meta device."""
        return self.source.component_class(name).from_config(self.source.config(name))

    def make_causal(self, model: nn.Module) -> None:
        """Fit a built denoiser for `objective.causal`, so that it attends as each `batch.causal` says."""
        raise NotImplementedError

    def weights(self, name: str) -> Weights:
        """The denoiser's pretrained weights."""
        return self.source.weights(name)

    def added_modules(self, name: str) -> dict[str, nn.Module]:
        """New modules, initialised, that become attributes of the denoiser and always train."""
        return {}

    def lora_metadata(self) -> dict[str, str]:
        """What other programs must know to run a LoRA of this run. It goes into the header of each exported file."""
        return {}

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """The repeated units that are sharded, recomputed and compiled one by one."""
        return [block for child in model.children() if isinstance(child, nn.ModuleList) for block in child]

    def numbered_blocks(self, model: nn.Module) -> list[nn.Module]:
        """Those that `lora.blocks` counts."""
        return self.blocks(model)

    def unused_modules(self, model: nn.Module) -> tuple[str, ...]:
        """Names of modules that never get a gradient in this task. They stay frozen."""
        return ()

    @abstractmethod
    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        """The denoiser's keyword arguments. Latents and text are cast to `dtype`; timesteps and positions never are."""

    def unpack(self, output: Any, batch: Batch) -> Tensor | Tensors:
        """The denoiser's output as a prediction of `batch.target`. With scored streams: one for each, and `video`."""
        return output[0]

    def tuning(self, model: nn.Module) -> FastPath | None:
        return None

    def context_split(self, model: nn.Module) -> ContextSplit | None:
        return None

    def tensor_split(self, model: nn.Module) -> TensorSplit | None:
        return None

    def pipeline_split(self, model: nn.Module) -> PipelineSplit | None:
        return None

    # Sampling

    def pipeline(self, denoisers: Mapping[str, nn.Module], device: torch.device, *, text: bool = True) -> Any:
        """The stock pipeline around these denoisers, with its other parts loaded onto `device`.

        With `text=False` the text encoders are left out, and only `generate` can drive it.
        """
        parts: dict[str, Any] = dict(denoisers)
        if self.student:
            parts["scheduler"] = self.student.stock_scheduler()
        dtype = next((getattr(model, "dtype", torch.float32) for model in denoisers.values()), torch.float32)
        modular = self.source.is_modular
        wanted = self.assemble({}).component_names if modular else inspect.signature(self.pipeline_class).parameters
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

    def student_scheduler(self, steps: int, shift: float) -> dict[str, Any] | None:
        """The `Student.scheduler` for this pipeline. None if the model cannot be distilled."""
        return None

    def check_inputs(self, inputs: Collection[str]) -> None:
        """Raise a UserError if no video can be generated from these inputs together."""
        return

    def given_pictures(self, request: SampleRequest) -> list[np.ndarray]:
        """Those of a video's that the text encoder reads before its prompt, each uint8 [H,W,3]."""
        return []

    def call_steps(self, steps: int) -> int:
        """The `num_inference_steps` with which the stock pipeline takes this many steps."""
        return steps

    def call_schedule(self, steps: int, shift: float | None) -> dict[str, Any]:
        """The arguments with which the stock pipeline takes this many steps, at this shift or else its own."""
        return {"num_inference_steps": self.call_steps(steps)}

    def call_frames(self, frames: int) -> int:
        """The length to ask of the stock pipeline, so as to get at least `frames`."""
        return frames

    def call_size(self, size: Size) -> dict[str, int]:
        """The arguments that ask the stock pipeline for a video of this size."""
        return dict(zip(("num_frames", "height", "width"), size, strict=True))

    def call_settings(self) -> dict[str, Any]:
        """Arguments that the stock pipeline's call needs to run the model as it was trained. No export holds them."""
        return {}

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
        if self.takes_last_image and request.last_image is not None:
            arguments["last_image"] = request.last_image
        for name, argument in self.pipeline_inputs.items():
            if name in request.inputs:
                images = [Image.fromarray(frame) for frame in request.inputs[name].numpy()]
                arguments[argument] = arguments.get(argument, []) + images
        generator = torch.Generator().manual_seed(request.seed)
        return {**arguments, **self.call_settings(), "num_inference_steps": request.steps, "generator": generator}

    def generate(self, pipeline: Any, request: SampleRequest) -> Tensor:
        """Run the stock pipeline. Returns uint8 frames [F,H,W,3] on the CPU."""
        stored = pipeline.scheduler
        if request.shift is not None:
            pipeline.scheduler = shifted_scheduler(stored, request.shift)
        try:
            video = pipeline(**self.call_arguments(pipeline, request), output_type="pt", return_dict=False)[0][0]
        finally:
            pipeline.scheduler = stored
        return to_frames(video if video.ndim == 4 else video[None])

    def generate_with_audio(self, pipeline: Any, request: SampleRequest) -> Generated:
        """What sampling calls. A family with sound replaces it, and has `generate` return its frames."""
        return Generated(self.generate(pipeline, request))

    def decode(self, pipeline: Any, latents: Tensor) -> Tensor:
        """Normalised latents [1,C,F,H,W] as uint8 frames [F,H,W,3] on the CPU. A rollout needs it."""
        raise NotImplementedError(f"{type(self).__name__} needs a `decode` method to be rolled out.")

    def decode_blocks(self, pipeline: Any, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        """As `decode`, of latents that come in parts. A family whose VAE is causal can decode each as it comes."""
        yield self.decode(pipeline, torch.cat(list(blocks), dim=2))


def _row(encoded: Tensors, index: int = 0) -> Tensors:
    # Copied, since a view would keep all of its storage alive, and safetensors refuses tensors that share one.
    return {name: item[index].cpu().clone(memory_format=torch.contiguous_format) for name, item in encoded.items()}
