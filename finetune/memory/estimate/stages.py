"""The memory of the stages around training, which load other models: caching, and sample videos."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, wraps
from math import prod
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from finetune.artifacts.sizes import sample_size
from finetune.config.recipe import Recipe
from finetune.core.bars import show_sampling
from finetune.core.batch import VIDEO, Tensors
from finetune.core.geometry import Size
from finetune.core.pictures import illustrated
from finetune.data import Survey
from finetune.data.encoding import CAPTIONS_PER_BATCH
from finetune.families import text_streaming
from finetune.families.base import Family, Parts
from finetune.families.requests import SampleRequest
from finetune.memory.estimate.estimator import Footprint, NoEstimate, attempt
from finetune.memory.estimate.fake_tensors import FakeTensors, GpuCasts
from finetune.memory.estimate.inputs import fullest
from finetune.memory.estimate.tracing import like_blocks
from finetune.memory.estimate.weightless import faked, models_of, run_once, weightless
from finetune.models.meta import DTYPES, build_meta_model, set_dtypes
from finetune.weights.layers import drop_unread, weight_bytes

_META = torch.device("meta")


@dataclass(frozen=True)
class Stage:
    """Bytes of tensors at one rank's peak, on a GPU."""

    device: int
    host: int


class Stages:
    """Each method runs the family's code for that stage on fake tensors, or raises NoEstimate."""

    def __init__(self, recipe: Recipe, family: Family, survey: Survey) -> None:
        self._recipe, self._fakes, self._buckets = recipe, FakeTensors(), survey.samples.buckets
        self._family = weightless(family)
        self._largest = max((bucket.size for bucket in self._buckets), key=prod)
        self._inputs = {one.name: one for one in fullest(survey.samples).inputs if one.name in family.streams}

    @attempt()
    def clips(self) -> Stage:
        family, parts = self._family, self._load(self._family.media_components)

        def encode(pixels: Tensor) -> Tensors:
            return {name: item[0] for name, item in family.encode_media(parts, pixels[None]).items()}

        def work() -> None:
            encode(self._fakes.zeros(3, *self._largest))
            for name, size in self._input_sizes(self._largest).items():
                read = {name, *family.streams[name].reads} & {VIDEO, *self._inputs}
                family.encode_input(encode, name, {one: self._fakes.zeros(3, *size) for one in read})

        return self._beside(parts, work)

    @attempt()
    def sound(self) -> Stage:
        family, parts = self._family, self._load(self._family.audio_components)
        assert family.audio is not None
        length = max(bucket.frames for bucket in self._buckets), self._recipe.data.fps or family.geometry.fps
        waveform = partial(self._fakes.zeros, 1, family.audio.waveform_channels, family.audio.samples(*length))
        latents = family.audio.latent_shape(*length)[1]
        return self._beside(parts, lambda: family.encode_audio(parts, waveform(), latents))

    @attempt()
    def captions(self) -> Stage:
        """Without `memory.device_gb`, the least: an encoder that can be streamed is, one call at a time."""
        family, parts = self._family, self._load(self._family.text_components)
        count = 1 if type(family).encode_texts is Family.encode_texts else CAPTIONS_PER_BATCH
        work = partial(family.encode_texts, parts, [self._text()] * count)
        models = {name: part for name, part in parts.items() if family.source.library(name) == "transformers"}
        encoder = max(models_of(models), key=weight_bytes, default=None)
        if encoder is None or not text_streaming.may_stream(family):
            return self._beside(parts, work)
        layers, budget = drop_unread(encoder, family.text_layers), round(family.device_bytes or 0)
        weights = sum(map(weight_bytes, models_of(parts)))
        if text_streaming.fits_whole(weights, budget):
            return self._beside(parts, work)

        # Before the last layer: what a call holds, and what the sweep takes that for.
        paused: list[tuple[int, int]] = []

        def pause(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            paused.append((self._fakes.live, text_streaming.states_bytes(args, kwargs, len(layers))))

        text_streaming.keep_no_cache(encoder)
        layers[-1].register_forward_pre_hook(pause, with_kwargs=True)
        whole, absent = self._beside(parts, work), weight_bytes(layers) - max(map(weight_bytes, layers))
        held, states = max(paused)
        calls = text_streaming.calls_in_sweep(text_streaming.room_for_passes(weights - absent, budget), states)
        return Stage(whole.device - absent + (calls - 1) * held, whole.host - absent)

    def samples(self, training: Footprint) -> Stage:
        """`training` is what the run holds between two steps."""
        if "safety_checker" in inspect.signature(self._family.pipeline_class).parameters:
            raise NoEstimate("the model samples only with its safety checker, which would have to be downloaded")
        own = self._video()
        return Stage(training.device + own.device, training.host + own.host)

    @attempt()
    def _video(self) -> Stage:
        family = self._family
        denoisers = {one.name: self._denoiser(one.name) for one in family.denoisers}
        pipeline, request = family.pipeline(denoisers, _META, text=False), self._request()
        show_sampling(pipeline, hidden=True)
        parts = faked({name: part for name, part in pipeline.components.items() if name not in denoisers}, self._fakes)
        return self._beside(parts, lambda: family.generate_with_audio(pipeline, request))

    def _load(self, names: Iterable[str]) -> Parts:
        return faked(self._family.load_parts(names, _META), self._fakes)

    def _beside(self, parts: Parts, work: Callable[[], object]) -> Stage:
        """Weights reach the device through the host, where one tensor at a time is also held in fp32."""
        weights = [parameter for model in models_of(parts) for parameter in model.parameters()]
        size = sum(parameter.nbytes for parameter in weights)
        self._fakes.forget()
        with self._fakes, torch.no_grad():
            work()
        return Stage(size + self._fakes.peak, size + 4 * max(map(Tensor.numel, weights)))

    def _input_sizes(self, clip: Size) -> dict[str, Size]:
        return {name: one.cut.size if one.kind == "free" else clip for name, one in self._inputs.items()}

    def _text(self) -> Any:
        """What `encode_text` takes, at the greatest length that is not cut."""
        sizes, caption = self._input_sizes(self._largest), "a " * self._family.text_length
        while caption and (cut := self._family.tokens_cut(caption)):
            caption = caption[:-cut]
        stills = [(1, *sizes.get(name, self._largest)[1:]) for name in self._family.text_pictures[-1]]
        return illustrated(caption, [_black(size)[0].numpy() for size in stills])

    def _denoiser(self, name: str) -> nn.Module:
        recipe, dtype = self._recipe, DTYPES[self._recipe.train.precision]
        model = build_meta_model(name, self._family, recipe.lora, recipe.seed, start={}).model.eval()
        set_dtypes(model, dtype)
        forward = self._fakes.adopt(model).forward
        for series in like_blocks(self._family, model):
            run_once(series, self._fakes)

        @wraps(forward)
        def cast(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32), GpuCasts():
                return forward(*args, **kwargs)

        model.forward = cast
        return model

    def _request(self) -> SampleRequest:
        family, settings = self._family, self._recipe.validation
        trained = sample_size(self._recipe.data.buckets, family.geometry, (bucket.size for bucket in self._buckets))
        size = settings.frames or trained[0], settings.height or trained[1], settings.width or trained[2]
        parts = self._load(family.text_components)
        with self._fakes, torch.no_grad():
            text = family.restore_text({name: one[0] for name, one in family.encode_text(parts, self._text()).items()})
        image, inputs = Image.new("RGB", size[:0:-1]), self._input_sizes(size)
        return SampleRequest(
            text=text,
            negative=text,
            frames=size[0],
            height=size[1],
            width=size[2],
            steps=2,
            guidance=settings.guidance,
            image=image if family.task == "i2v" else None,
            last_image=image if family.needs_last_image else None,
            inputs={name: _black(inputs[name]) for name in family.pipeline_inputs if name in inputs},
        )


def _black(size: Size) -> Tensor:
    return torch.zeros(*size, 3, dtype=torch.uint8)
