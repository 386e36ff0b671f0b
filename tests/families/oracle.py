"""Runs a stock pipeline with a denoiser that answers with our target, and records what the pipeline does.

It knows no family's layout. `pack` and `unpack` only rearrange numbers, so their transposes, which autograd
supplies, undo them.
"""

import inspect
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch.utils._pytree import tree_map, tree_map_only

from finetune import Batch
from finetune.core.audio import AUDIO
from finetune.core.batch import VIDEO
from finetune.families.base import DENOISERS
from finetune.methods.roles import unpack_streams

STEPS = 4
LATENTS = ("hidden_states", "audio_hidden_states")  # the denoiser's arguments that hold noisy latents


@dataclass
class Step:
    denoiser: str
    stock: dict  # the denoiser's arguments, as the stock pipeline gave them
    ours: dict  # and as `pack` gives them for the same noise and level
    level: float
    batch: Batch


@dataclass
class Trace:
    steps: list = field(default_factory=list)
    decoded: torch.Tensor | None = None  # what the pipeline gave its VAE to decode
    decoded_audio: torch.Tensor | None = None  # and its audio VAE


def follow(variant, caption):
    trace, stock = Trace(), variant.stock
    with ExitStack() as stack:
        for name in DENOISERS:
            if (model := getattr(stock, name, None)) is not None:
                hook = _answer_with_target(variant, caption, name, trace)
                stack.enter_context(model.register_forward_hook(hook, with_kwargs=True))
        stack.enter_context(variant.contract.recorded())
        # Some pipelines sample the image's posterior, and others take its mode.
        if not variant.contract.seeds_pictures:
            stack.enter_context(patch.object(DiagonalGaussianDistribution, "sample", lambda self, *_, **__: self.mean))
        decode = stack.enter_context(patch.object(stock.vae, "decode", wraps=stock.vae.decode))
        if variant.family.audio:
            hear = stack.enter_context(patch.object(stock.audio_vae, "decode", wraps=stock.audio_vae.decode))
        variant.call_stock(caption, **{"num_inference_steps": STEPS, "guidance_scale": 1.0} | variant.contract.call)
    trace.decoded = decode.call_args.args[0]
    trace.decoded_audio = hear.call_args.args[0] if variant.family.audio else None
    return trace


def _answer_with_target(variant, caption, name, trace):
    def hook(model, args, kwargs, output):
        # Copied, since a pipeline may take its step in place.
        stock = tree_map_only(torch.Tensor, torch.clone, _bind(model, *args, **kwargs))
        # With guidance, the second call of a step has the same timestep.
        is_new = not trace.steps or not torch.equal(trace.steps[-1].stock["timestep"], stock["timestep"])
        if is_new:
            level = (variant.contract.levels or _level(variant))(variant.stock.scheduler, len(trace.steps))
            batch = _batch_behind(variant, stock, level, caption)
            trace.steps.append(
                Step(name, stock, _bind(model, **variant.family.pack(batch, torch.float32)), level, batch)
            )
        batch = trace.steps[-1].batch
        targets = {name: stream.target for name, stream in _scored(variant, batch).items()}
        outputs = tuple(output[: 2 if variant.family.audio else 1])
        return _undo(lambda raw: dict(sorted(unpack_streams(variant.family, raw, batch).items())), outputs, targets)

    return hook


def _bind(model, *args, **kwargs):
    bound = inspect.signature(model.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "return_dict"}


def _level(variant):
    process = variant.family.process

    def level(scheduler, step):
        if process.kind == "v_prediction":
            return (float(scheduler.timesteps[step]) + 0.5) / len(process.alphas_cumprod)
        sigma = float(scheduler.sigmas[step])
        return sigma / (1 + sigma) if scheduler.sigmas[0] > 1 else sigma

    return level


def _batch_behind(variant, stock, level, caption):
    """The training batch of the variant's clip whose noisy latents are inside the denoiser's `stock` arguments."""
    names = [name for name in LATENTS if name in stock]
    zeros = {name: torch.zeros_like(one.clean) for name, one in _scored(variant, variant.batch(level)).items()}
    noiseless = variant.batch(level, noise=zeros, caption=caption)

    def pack(noisy):
        streams = {name: replace(one, noisy=noisy.get(name, one.noisy)) for name, one in noiseless.streams.items()}
        packed = variant.family.pack(replace(noiseless, noisy=noisy[VIDEO], streams=streams), torch.float32)
        return [packed[name] for name in names]

    noisy, noise = _undo(pack, zeros, [stock[name] for name in names]), {}
    for name, stream in _scored(variant, noiseless).items():
        spread, _ = variant.objective.corrupt(stream.noise, torch.ones_like(stream.noise), stream.levels)
        noise[name] = torch.where(stream.given[:, None, :, None, None], 0, (noisy[name] - stream.noisy) / spread)
    return variant.batch(level, noise=noise, caption=caption)


def _scored(variant, batch):
    specs = variant.family.streams
    streams = {name: stream for name, stream in batch.streams.items() if name == AUDIO or specs[name].scored}
    return dict(sorted((streams | {VIDEO: batch}).items()))


def _undo(rearrange, example, result):
    with torch.enable_grad():
        _, transpose = torch.func.vjp(rearrange, example)
        (sums,), (counts,) = transpose(result), transpose(tree_map(torch.ones_like, result))
    return tree_map(lambda total, count: total / count.abs().clamp(min=1), sums, counts)
