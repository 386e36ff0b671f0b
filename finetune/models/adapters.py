"""Choosing what trains: LoRA adapters on some layers, or some of the model's own parameters."""

import logging
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from finetune.config.model import LoraSettings
from finetune.core.patterns import lineage, matches, nearest_names
from finetune.core.seeding import generator
from finetune.errors import UserError
from finetune.families.base import Denoiser, Family
from finetune.models.skeleton import skeleton
from finetune.parallel import workarounds
from finetune.weights.lora import Adapters, locate, read_adapters, warn_of_other_settings
from finetune.weights.lora.arithmetic import adapter_tensors

log = logging.getLogger(__name__)

DEFAULT_ADAPTER = "default"  # the one that is exported
_ADAPTER_NAME = re.compile(r"(\.lora_[AB])\.(\w+)\.weight$")


class AdapterSwitch:
    """Which of a model's adapters its forward passes use."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
        self._current: str | None = DEFAULT_ADAPTER

    @contextmanager
    def using(self, adapter: str | None) -> Iterator[None]:
        """Recomputation reads the choice again, so a backward pass must run under that of its forward pass."""
        before = self._current
        self._choose(adapter)
        try:
            yield
        finally:
            self._choose(before)

    def _choose(self, adapter: str | None) -> None:
        if adapter != self._current:
            for layer in self.layers:
                workarounds.choose_adapter(layer, adapter)
                if adapter in layer.lora_A:  # A pipeline's `enable_lora` freezes all adapters but the first.
                    layer.lora_A[adapter].requires_grad_(True)
                    layer.lora_B[adapter].requires_grad_(True)
            self._current = adapter


def stored_name(name: str) -> str:
    """A parameter's name in checkpoints and exports: as it would be without peft's wrappers."""
    return _ADAPTER_NAME.sub(r"\1.weight", name).replace(".base_layer.", ".")


def adapter_of(name: str) -> str | None:
    """The adapter that a parameter belongs to."""
    match = _ADAPTER_NAME.search(name)
    return match[2] if match else None


def read_lora(reference: str, family: Family, denoiser: Denoiser | str) -> Adapters:
    """The LoRA that `reference` (a file, a folder or a Hub id) holds for one of the family's denoisers.

    Returns:
        Each adapted module's A [r,in] and B [out,r] in fp32, such that its weight changes by B @ A.

    Raises:
        UserError: if any part of the LoRA would be left out, or does not fit the model.
    """
    if isinstance(denoiser, str):
        denoiser = next(item for item in family.denoisers if item.name == denoiser)
    path = locate(str(reference), denoiser.label, alone=len(family.denoisers) == 1)
    return read_lora_file(path, family, denoiser.name)


def read_lora_file(path: Path, family: Family, denoiser: str) -> Adapters:
    convert = getattr(family.pipeline_class, "lora_state_dict", None)
    adapters = read_adapters(path, skeleton(family, denoiser), convert, denoiser)
    warn_of_other_settings(path, family.lora_metadata())
    return adapters


def add_adapters(
    model: Any,
    settings: LoraSettings,
    blocks: Sequence[nn.Module],
    unused: Collection[str],
    start: Mapping[str, tuple[Tensor, Tensor]],
    *seed: Any,
) -> dict[str, Tensor]:
    """Add adapters to a model on the meta device, and return their first values by stored name.

    `start` holds the (A, B) of a LoRA to continue from, at its true scale.
    """
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    targets = _select(linear, settings.targets or (), "lora.targets", "linear layer")
    if (numbers := settings.block_numbers) is not None:
        targets = _within_blocks({name: linear[name] for name in targets}, blocks, numbers)
    if lost := sorted(name for name in start if _inside(name, unused)):
        log.warning(
            "`lora.init_from` adapts %d layers that this run never uses, such as %s, so no export will hold those. "
            "To keep a sound's adapters, train with `data.audio`.",
            *(len(lost), lost[0]),
        )
    if extra := sorted(set(start) - {*targets, *lost}):
        log.warning("`lora.init_from` also adapts %d layers, such as %s; they train too.", len(extra), extra[0])
    targets = [name for name in targets + extra if not _inside(name, unused)]
    if not targets:
        raise UserError("`lora.targets` names only layers that this task never uses. Choose others.")
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or settings.rank,
        lora_dropout=settings.dropout,
        target_modules="|".join(map(re.escape, targets)),  # a list would also match other names that end alike
    )
    if hasattr(model, "add_adapter"):
        model.add_adapter(config)
    else:
        inject_adapter_in_model(config, model)
    first = {name: _first_values(linear[name], settings, start.get(name), generator(*seed, name)) for name in targets}
    return adapter_tensors(first)


def add_further_adapter(model: Any, name: str, *, dropout: bool) -> None:
    """One more adapter on every adapted layer. It has the stored names of the first, and so its first values."""
    first = model.peft_config[DEFAULT_ADAPTER]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        inject_adapter_in_model(replace(first, lora_dropout=first.lora_dropout if dropout else 0.0), model, name)
    for layer in AdapterSwitch(model).layers:
        workarounds.choose_adapter(layer, DEFAULT_ADAPTER)
        trained += [layer.lora_A[name].weight, layer.lora_B[name].weight]
    for parameter in trained:
        parameter.requires_grad_(True)


def further_values(model: nn.Module, settings: LoraSettings, start: Adapters, *seed: Any) -> dict[str, Tensor]:
    """First values, by stored name, for a further adapter that starts as another LoRA than the first does."""
    layers: dict[str, Any] = {name: one for name, one in model.named_modules() if isinstance(one, LoraLayer)}
    if outside := sorted(start.keys() - layers.keys()):
        raise UserError(f"It adapts {outside[0]}, which this run does not. Widen `lora.targets` or `lora.blocks`.")
    if (rank := max((len(down) for down, _ in start.values()), default=0)) > settings.rank:
        raise UserError(f"It has a layer of rank {rank}. Set `lora.rank` to at least that.")
    first = {
        name: _first_values(one, settings, start.get(name), generator(*seed, name)) for name, one in layers.items()
    }
    return adapter_tensors(first)


def unfreeze(model: nn.Module, patterns: list[str] | None, unused: Collection[str]) -> None:
    """Train the parameters that match, or that lie inside a module that does. None means all."""
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters()) if name]
    chosen = set(_select(names, patterns or ["*"], "model.trainable", "module or parameter"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(_inside(name, chosen) and not _inside(name, unused))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("`model.trainable` names nothing that has parameters in use. Choose other modules.")


def _first_values(
    layer: nn.Linear, settings: LoraSettings, start: tuple[Tensor, Tensor] | None, source: torch.Generator
) -> tuple[Tensor, Tensor]:
    """peft's own distribution, but drawn per layer, so that it does not depend on which layers a rank holds."""
    bound = layer.in_features**-0.5
    down = torch.empty(settings.rank, layer.in_features).uniform_(-bound, bound, generator=source)
    up = torch.zeros(layer.out_features, settings.rank)
    if start is not None:
        rank = len(start[0])
        if rank > settings.rank:
            raise UserError(f"`lora.init_from` has a layer of rank {rank}. Set `lora.rank` to at least that.")
        down[:rank], up[:, :rank] = start[0], start[1] / settings.scale
    return down, up


def _within_blocks(layers: Mapping[str, nn.Module], blocks: Sequence[nn.Module], numbers: set[int]) -> list[str]:
    """Without the layers of other blocks. A target that lies in no block was named for its own sake, and stays."""
    if max(numbers) >= len(blocks):
        raise UserError(
            f"`lora.blocks` names block {max(numbers)}, but this model has blocks 0 to {len(blocks) - 1}. Lower it."
        )
    owner = {module: number for number, block in enumerate(blocks) for module in block.modules()}
    kept = [name for name, layer in layers.items() if layer not in owner or owner[layer] in numbers]
    if not any(layers[name] in owner for name in kept):
        raise UserError("`lora.targets` names no layer inside the blocks of `lora.blocks`. Change one of them.")
    return kept


def _select(names: Collection[str], patterns: Iterable[str], key: str, what: str) -> list[str]:
    """The names that a pattern matches, whole or in their last parts. Every pattern must match some."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if matches(name, pattern)}
        if not found:
            near = nearest_names(pattern, names)
            raise UserError(f"`{key}`: {pattern!r} matches no {what}. The nearest names are: {near}.")
        chosen |= found
    return [name for name in names if name in chosen]


def _inside(name: str, modules: Collection[str]) -> bool:
    return any(part in modules for part in lineage(name))
