"""A family with its real denoisers and speed, which reads nothing but configs: all its values are made up."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import Tensors
from finetune.core.pictures import Text
from finetune.core.seeding import generator
from finetune.data import Sample
from finetune.demo.lesson import MINIATURE
from finetune.families.base import EncoderIdentity, Family, Parts
from finetune.memory.estimate.fake_tensors import FakeTensors
from finetune.memory.estimate.inputs import Inputs
from finetune.memory.policy import Shape
from finetune.models.fast_path import has_fast_path
from finetune.models.skeleton import skeleton
from finetune.weights.source import ModelSource

_CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


class RandomWeights:
    """Of a size that keeps activations finite. Each tensor is a view of a short random vector until it is read."""

    def __init__(self, model: nn.Module) -> None:
        self._shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

    def keys(self) -> Collection[str]:
        return self._shapes.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        shape = torch.Size(self._shapes[name])
        if len(shape) < 2:
            return torch.full(shape, 1.0 if name.endswith("weight") else 0.0)[part]
        values = torch.randn(sum(shape), generator=generator(name)) * 0.5 / shape[1:].numel() ** 0.5
        return values.bfloat16().as_strided(shape, [1] * len(shape))[part].contiguous()


class _MadeUp(Family):
    """Goes before the real family among the bases. The media's entry holds all conditions, those of the text too."""

    conditions: ClassVar[Tensors]

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        self.media_components = self.text_components = self.audio_components = ()

    def weights(self, name: str) -> RandomWeights:
        return RandomWeights(skeleton(self, name))

    def media_identity(self) -> EncoderIdentity:
        return EncoderIdentity((), {})

    def text_identity(self) -> EncoderIdentity:
        return EncoderIdentity((), {})

    def audio_identity(self) -> EncoderIdentity:
        return EncoderIdentity((), {})

    def encode_audio(self, parts: Parts, waveform: Tensor, latents: int) -> Tensor:
        assert self.audio
        return torch.randn(1, self.audio.channels, latents, self.audio.width, 1, generator=generator("sound"))

    def encode_input(self, encode: Callable[[Tensor], Tensors], name: str, pixels: Tensors) -> Tensors:
        """A picture that the text encoder reads is among the conditions already."""
        return {} if name in self.text_pictures[-1] else super().encode_input(encode, name, pixels)

    def media_encoder(self, device: torch.device) -> Callable[[Tensor], Tensors]:
        return self._encode_pixels

    def text_encoder(self, device: torch.device) -> Callable[[Text], Tensors]:
        return lambda caption: {"unused": torch.zeros(1)}

    def restore_text(self, stored: Tensors) -> Tensors:
        return {}

    def text_tokens(self, stored: Tensors) -> int:
        return self.text_length

    def tokens_cut(self, caption: str) -> int:
        return 0

    def text_bytes(self, caption: str) -> int:
        return 0

    def _encode_pixels(self, pixels: Tensor) -> Tensors:
        _, frames, height, width = pixels.shape
        shape = (self.geometry.channels, *self.geometry.latent_size((frames, height, width)))
        return {"mean": torch.zeros(shape), "std": torch.ones(shape), **self.conditions}


def with_random_model(recipe: Recipe, family: Family, sample: Sample) -> Recipe:
    """The recipe with a subclass of its family, for clips of the size of `sample` with captions of the full length."""
    latent = Shape(1, *family.geometry.latent_size(sample.bucket.size))
    batch = Inputs(family, sample, None, FakeTensors(), causal=None).batch(latent, per_frame=False)
    members: dict[str, Any] = {
        "name": family.name,
        "conditions": {name: torch.ones_like(value[0]) for name, value in batch.conditions.items()},
    }
    if has_fast_path(family):
        members["tuning"] = type(family).tuning  # a subclass must claim it
    # A recipe can name a family only by its place in a module.
    globals()["RandomModel"] = type("RandomModel", (_MadeUp, type(family)), members)
    # As a folder, so that a Hub model's weights are not counted as still to be downloaded.
    configs = {"model.path": family.source.folder, "model.revision": None}
    return recipe.with_overrides({"model.family": f"{__name__}:RandomModel", **configs})


def lend_tokenizers(family: Family) -> None:
    """Only the shapes of encoded text are needed, and any tokenizer gives those. So a folder of configs is enough."""
    source = family.source
    vars(source)["load"] = partial(_load_or_lend, source.load)


def _load_or_lend(load: Callable[..., Any], name: str, *arguments: Any) -> Any:
    if not name.startswith("tokenizer"):
        return load(name, *arguments)
    tokenizer = ModelSource(str(MINIATURE)).load("tokenizer")
    tokenizer.chat_template = _CHAT_TEMPLATE
    return tokenizer
