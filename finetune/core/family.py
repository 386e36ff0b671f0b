"""The interface of a model family: all that the loop knows about any one model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from finetune.config.recipe import Recipe
from finetune.core.batch import Batch, Tensors
from finetune.core.geometry import Geometry
from finetune.core.objective import Process
from finetune.core.splits import ContextSplit, PipelineSplit, TensorSplit
from finetune.core.tuning import Tuning


@dataclass(frozen=True)
class Denoiser:
    """One of a model's denoisers. An update trains exactly one."""

    name: str = "transformer"  # its component in the pipeline
    label: str | None = None  # its folder in an export, where the model has several
    levels: tuple[float, float] = (0.0, 1.0)  # the noise levels that it serves
    share: float = 1.0  # of the updates


@dataclass(frozen=True)
class EncoderIdentity:
    """All that an encoder's output depends on, besides its input. The cache is keyed by it."""

    files: tuple[Path, ...]  # weights, configs and vocabularies; their content counts, not their names
    settings: Mapping[str, Any]  # JSON values


class Weights(Protocol):
    """A stored model, read one piece at a time under the names of its `state_dict`."""

    def keys(self) -> Collection[str]: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        """The tensor, or a part of it, on the CPU. Nothing stays in memory once the result is dropped."""


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """One video to generate, from text that is already encoded."""

    text: Tensors  # as `Family.restore_text` returns it
    negative: Tensors
    frames: int
    height: int
    width: int
    steps: int
    guidance: float | None = None  # None: the pipeline's default
    shift: float | None = None  # of the sampler's noise levels; None: the checkpoint's
    seed: int = 0
    image: Any = None  # a PIL image, for image-to-video


class Family(ABC):
    """Knows one model. It draws no noise and calls no collective, and building it reads no weights."""

    name: str
    task: str  # "t2v" or "i2v"
    geometry: Geometry
    process: Process
    denoisers: tuple[Denoiser, ...] = (Denoiser(),)  # those that this run trains
    lora_targets: tuple[str, ...]  # globs of module names
    takes_frame_levels = False  # whether a sample's frames may have unlike noise levels
    takes_first_frame = False  # whether `pack` understands a given first frame
    masks_self_attention = False  # which rules some attention kernels out

    def defaults(self) -> dict[str, Any]:
        """Recipe values that suit this model, as a nested mapping. They fill the keys that a recipe leaves unset."""
        return {}

    def configure(self, recipe: Recipe) -> None:
        """Meet the resolved recipe, before any denoiser is built. Raise a UserError if this model cannot train it.

        A family whose forward pass depends on other keys than `model`, such as `data.fps`, keeps them here.
        """
        return

    # Encoding

    @abstractmethod
    def media_identity(self) -> EncoderIdentity: ...

    @abstractmethod
    def media_encoder(self, device: torch.device) -> Callable[[Tensor], Tensors]:
        """Load the encoders of pixels. Dropping the returned function frees them.

        It takes fp32 pixels [3,F,H,W] in [-1, 1] on the CPU. It returns, on the CPU, `mean` and `std` of the
        normalised posterior, [C,F,H,W] in fp32, and any conditions that the task takes from the pixels.
        """

    @abstractmethod
    def text_identity(self) -> EncoderIdentity: ...

    @abstractmethod
    def text_encoder(self, device: torch.device) -> Callable[[str], Tensors]:
        """Load the encoders of text. The function returns what is cached: unbatched CPU tensors."""

    def restore_text(self, stored: Tensors) -> Tensors:
        """Cached text as conditions of one sample. Every caption must come out with the same shapes."""
        return stored

    def text_tokens(self, stored: Tensors) -> int | None:
        """How many tokens of cached text come before its padding. Only a `tuning` needs to know."""
        return None

    @abstractmethod
    def tokens_cut(self, caption: str) -> int:
        """How many of the caption's tokens the text encoder never sees. Loads the tokenizer only."""

    @abstractmethod
    def text_bytes(self, caption: str) -> int:
        """About how large the caption's cache entry is. Loads the tokenizer only."""

    # The denoiser

    @abstractmethod
    def build_denoiser(self, name: str) -> nn.Module:
        """The denoiser from its config alone. The caller puts its parameters on the meta device."""

    @abstractmethod
    def weights(self, name: str) -> Weights:
        """The denoiser's pretrained weights."""

    def added_modules(self, name: str) -> dict[str, nn.Module]:
        """New modules, initialised, that become attributes of the denoiser and always train."""
        return {}

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """The repeated units that are sharded, recomputed and compiled one by one."""
        return [block for child in model.children() if isinstance(child, nn.ModuleList) for block in child]

    def unused_modules(self, model: nn.Module) -> tuple[str, ...]:
        """Names of modules that never get a gradient in this task. They stay frozen."""
        return ()

    @abstractmethod
    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        """The denoiser's keyword arguments. Latents and text are cast to `dtype`; timesteps and positions never are."""

    @abstractmethod
    def unpack(self, output: Any, batch: Batch) -> Tensor:
        """What the denoiser returned, as a prediction of `batch.target`."""

    def tuning(self, model: nn.Module) -> Tuning | None:
        return None

    def context_split(self, model: nn.Module) -> ContextSplit | None:
        return None

    def tensor_split(self, model: nn.Module) -> TensorSplit | None:
        return None

    def pipeline_split(self, model: nn.Module) -> PipelineSplit | None:
        return None

    # Sampling

    @abstractmethod
    def pipeline(self, denoisers: Mapping[str, nn.Module], device: torch.device, *, text: bool = True) -> Any:
        """The stock pipeline around these denoisers, with its other parts loaded onto `device`.

        With `text=False` the text encoders are left out, and only `generate` can drive it.
        """

    def call_settings(self) -> dict[str, Any]:
        """Arguments that the stock pipeline's call needs to run the model as it was trained. No export holds them."""
        return {}

    @abstractmethod
    def generate(self, pipeline: Any, request: SampleRequest) -> Tensor:
        """Run the stock pipeline. Returns uint8 frames [F,H,W,3] on the CPU."""

    def decode(self, pipeline: Any, latents: Tensor) -> Tensor:
        """Normalised latents [1,C,F,H,W] as uint8 frames [F,H,W,3] on the CPU. Needed with `takes_frame_levels`."""
        raise NotImplementedError(f"{type(self).__name__} needs a `decode` method to be rolled out chunk by chunk.")
