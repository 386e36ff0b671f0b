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
from torch.utils._pytree import tree_map

from finetune import Batch
from finetune.core.batch import VIDEO
from finetune.methods.roles import unpack_streams

STEPS = 4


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


def follow(variant, caption):
    trace, stock = Trace(), variant.stock
    with ExitStack() as stack:
        for name in ("transformer", "transformer_2"):
            if (model := getattr(stock, name, None)) is not None:
                hook = _answer_with_target(variant, caption, name, trace)
                stack.enter_context(model.register_forward_hook(hook, with_kwargs=True))
        # Some pipelines sample the image's posterior, and others take its mode.
        stack.enter_context(patch.object(DiagonalGaussianDistribution, "sample", lambda self, *_, **__: self.mean))
        decode = stack.enter_context(patch.object(stock.vae, "decode", wraps=stock.vae.decode))
        variant.call_stock(caption, **{"num_inference_steps": STEPS, "guidance_scale": 1.0} | variant.contract.call)
    trace.decoded = decode.call_args.args[0]
    return trace


def _answer_with_target(variant, caption, name, trace):
    def hook(model, args, kwargs, output):
        stock = _bind(model, *args, **kwargs)
        # With guidance, the second call of a step has the same timestep.
        is_new = not trace.steps or not torch.equal(trace.steps[-1].stock["timestep"], stock["timestep"])
        if is_new:
            level = (variant.contract.levels or _level(variant))(variant.stock.scheduler, len(trace.steps))
            batch = _batch_behind(variant, stock["hidden_states"], level, caption)
            trace.steps.append(
                Step(name, stock, _bind(model, **variant.family.pack(batch, torch.float32)), level, batch)
            )
        batch = trace.steps[-1].batch
        targets = {name: stream.target for name, stream in _scored(variant, batch).items()}
        return (
            _undo(lambda raw: dict(sorted(unpack_streams(variant.family, (raw,), batch).items())), output[0], targets),
        )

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


def _batch_behind(variant, hidden_states, level, caption):
    """The training batch of the variant's clip whose noisy latents are inside `hidden_states`."""
    zeros = {name: torch.zeros_like(one.clean) for name, one in _scored(variant, variant.batch(level)).items()}
    silent = variant.batch(level, noise=zeros, caption=caption)

    def pack(noisy):
        streams = {name: replace(one, noisy=noisy.get(name, one.noisy)) for name, one in silent.streams.items()}
        return variant.family.pack(replace(silent, noisy=noisy[VIDEO], streams=streams), torch.float32)["hidden_states"]

    noisy, noise = _undo(pack, zeros, hidden_states), {}
    for name, stream in _scored(variant, silent).items():
        spread, _ = variant.objective.corrupt(stream.noise, torch.ones_like(stream.noise), stream.levels)
        noise[name] = torch.where(stream.given[:, None, :, None, None], 0, (noisy[name] - stream.noisy) / spread)
    return variant.batch(level, noise=noise, caption=caption)


def _scored(variant, batch):
    streams = {name: stream for name, stream in batch.streams.items() if variant.family.streams[name].scored}
    return dict(sorted((streams | {VIDEO: batch}).items()))


def _undo(rearrange, example, result):
    with torch.enable_grad():
        _, transpose = torch.func.vjp(rearrange, example)
        (sums,), (counts,) = transpose(result), transpose(tree_map(torch.ones_like, result))
    return tree_map(lambda total, count: total / count.clamp(min=1), sums, counts)
