"""From a denoiser on the meta device to one that is ready to call. No parameter is renamed on the way."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper

import torch
from accelerate import init_empty_weights
from torch import nn

from finetune.config.memory import MemorySettings
from finetune.config.training import TrainSettings
from finetune.families.base import DENOISERS, Family
from finetune.families.configuring import new_denoiser
from finetune.models.adapters import adapter_of
from finetune.models.attention import keep_one_dtype, set_backend
from finetune.models.fast_path import install_fast_path
from finetune.models.forwards import Forwards
from finetune.models.helpers import Helpers, make_room
from finetune.models.meta import DTYPES, MetaModel, set_dtypes
from finetune.models.offload import offload_activations
from finetune.models.quantize import quantize_blocks
from finetune.models.streaming import Residents, streamed_blocks
from finetune.parallel.checks import wrapped_classes
from finetune.parallel.context import split_tokens
from finetune.parallel.data_parallel import load_weights, replicate, shard
from finetune.parallel.pipeline import cut_stage
from finetune.parallel.runtime import Runtime
from finetune.parallel.tensor import split_tensors
from finetune.weights.tensors import Weights


def prepare_model(
    meta: MetaModel,
    family: Family,
    runtime: Runtime,
    forwards: Forwards,
    train: TrainSettings,
    memory: MemorySettings,
    helpers: Helpers,
) -> nn.Module:
    """This rank's part of a denoiser, for training. The order matters: each step wraps what those before have made."""
    model, layout, device, dtype = meta.model, runtime.layout, runtime.device, DTYPES[train.precision]
    # Asked of the whole model, before any of it is cut away.
    blocks, units = family.blocks(model), wrapped_classes(runtime.settings.wrap, family, model)
    stages, tensors, tokens = family.pipeline_split(model), family.tensor_split(model), family.context_split(model)

    # 1. Inside a block: faster stand-ins for its layers.
    fast_path = install_fast_path(model, family) if train.tuning else None
    if train.attention_backend:
        keep_one_dtype(model)

    # 2. Around each block: activation checkpointing and compilation, then offloading of what that keeps.
    for later, block in enumerate(reversed(blocks)):
        block.forward = partial(forwards.run_block, block, later, block.forward)
    if memory.offload_activations:
        offload_activations(blocks, device, lambda: forwards.plan.resident_activations)

    with ExitStack() as loading:
        # 3. How the weights are stored: their dtypes, quantised, streamed from the host. Helpers add to that.
        weights = _store(meta, family, dtype, memory, device, loading, forwards.residents)
        make_room(model, helpers.layers(meta.name))

        # 4. Model parallelism: pipeline stages, then split layers, then split tokens.
        if stages and layout.pipeline > 1:
            cut_stage(model, stages, layout.stage(runtime.rank), layout.pipeline)
        if tensors and runtime.mesh and layout.tensor > 1:
            split_tensors(model, tensors, runtime.mesh["tp"])
        if tokens and runtime.context_mesh:
            split_tokens(model, tokens, runtime.context_mesh.get_group("ulysses"))

        # 5. Mixed precision.
        _autocast(model, family, dtype, device)

        # 6. Data parallelism, and the weights. FSDP2 shards first, so that no rank ever holds them all.
        if layout.fsdp:
            prepared = shard(model, runtime, units, dtype, family.fp32_modules)
            load_weights(prepared, weights, device, offload=bool(runtime.settings.cpu_offload))
        else:
            # DDP begins with a broadcast, which would not wait for a rank that reads slowly.
            runtime.comm.each(lambda: load_weights(model, weights, device))
            adapters = {adapter_of(name) for name, _ in model.named_parameters()} - {None}
            prepared = replicate(model, runtime, some_idle=len(adapters) > 1)

    # 7. The attention kernel, and outermost, the fast path's shorter arguments. Hooks still see the stock ones.
    if train.attention_backend:
        set_backend(train.attention_backend, model, masked=family.masks_self_attention)
    if fast_path:
        model.forward = update_wrapper(partial(forwards.run_model, model, fast_path, model.forward), model.forward)
    return prepared


def load_pretrained(
    name: str, family: Family, precision: str, memory: MemorySettings, device: torch.device
) -> nn.Module:
    """A whole denoiser with no adapters, for sampling. It is stored and computes as in training."""
    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        model = new_denoiser(family, name)
    with ExitStack() as loading:
        weights = _store(MetaModel(name, model, {}), family, DTYPES[precision], memory, device, loading, Residents())
        load_weights(model, weights, device)
    _autocast(model, family, DTYPES[precision], device)
    return model


def with_other_experts(
    models: Mapping[str, nn.Module], family: Family, precision: str, memory: MemorySettings, device: torch.device
) -> dict[str, nn.Module]:
    """The denoisers to build a pipeline around. Left to itself, it would load an untrained expert whole."""
    if not (memory.quantize or memory.stream_blocks):
        return dict(models)
    others = [name for name in DENOISERS if name in family.source.components and name not in models]
    return {**models, **{name: load_pretrained(name, family, precision, memory, device) for name in others}}


def _store(
    meta: MetaModel,
    family: Family,
    dtype: torch.dtype,
    memory: MemorySettings,
    device: torch.device,
    loading: ExitStack,
    residents: Residents,
) -> Weights:
    """Returns what to load the model from. Streamed blocks get their weights only when `loading` closes."""
    set_dtypes(meta.model, dtype)
    weights = meta.starting_weights(family)
    if memory.quantize:
        weights = quantize_blocks(meta.model, weights, family, memory.quantize, device)
    if memory.stream_blocks:
        loading.enter_context(streamed_blocks(meta.model, weights, family, device, residents))
    return weights


def _autocast(model: nn.Module, family: Family, dtype: torch.dtype, device: torch.device) -> None:
    if dtype != torch.float32:
        model.forward = torch.autocast(device.type, dtype)(model.forward)
        for module in map(model.get_submodule, family.fp32_modules):
            module.forward = torch.autocast(device.type, enabled=False)(module.forward)
