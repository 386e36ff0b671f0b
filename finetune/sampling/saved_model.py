"""A run's model at any saved step and strength, loaded from its folder alone."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from finetune.artifacts.checkpoint import Checkpoints, TrainedTensors, damage, trained_weights
from finetune.artifacts.export.check import load_stock
from finetune.artifacts.export.lora import lora_folder, read_snapshot, write_snapshot
from finetune.artifacts.run_folder import RunFolder
from finetune.config.memory import MemorySettings
from finetune.config.recipe import Recipe
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.models.added import added_modules
from finetune.models.prepare import load_pretrained
from finetune.weights.lora import Adapters
from finetune.weights.lora.arithmetic import adapter_output, without_adapters


@dataclass(frozen=True)
class SavedStep:
    """What one step changed in each denoiser: whole tensors, and adapters as the stock loader reads them."""

    tensors: TrainedTensors
    adapters: Mapping[str, Adapters] = field(default_factory=dict)

    @classmethod
    def of_run(cls, recipe: Recipe, family: Family, step: int, ema: bool) -> Self:
        if recipe.lora is None:
            return cls(_read_checkpoint(recipe, step, ema))
        snapshot = RunFolder(recipe.output_dir).snapshot(step)
        if snapshot.is_dir() and not ema:
            return cls.of_lora(snapshot, family)
        with tempfile.TemporaryDirectory() as scratch:
            snapshot = Path(scratch, "snapshot")
            write_snapshot(snapshot, family.denoisers, _read_checkpoint(recipe, step, ema), recipe.lora.scale)
            return cls.of_lora(snapshot, family)

    @classmethod
    def of_lora(cls, folder: Path, family: Family) -> Self:
        """A snapshot, or an export for diffusers."""
        stored = read_snapshot(folder, family.denoisers)
        tensors = {name: {key: one.clone() for key, one in without_adapters(stored[name]).items()} for name in stored}
        return cls(
            tensors, {one.name: load_stock(lora_folder(one, folder), family, one.name) for one in family.denoisers}
        )

    @classmethod
    def unchanged(cls, family: Family) -> Self:
        return cls({one.name: {} for one in family.denoisers})


class SavedModel:
    """The pretrained denoisers, loaded once and computing as they did in training."""

    def __init__(self, family: Family, precision: str, memory: MemorySettings, device: torch.device) -> None:
        self._family, self._device = family, device
        self.denoisers: dict[str, nn.Module] = {}
        for denoiser in family.denoisers:
            model = load_pretrained(denoiser.name, family, precision, memory, device)
            for attribute, module in added_modules(family, denoiser.name).items():
                model.add_module(attribute, module.to(device))
            self.denoisers[denoiser.name] = model.eval().requires_grad_(False)

    @contextmanager
    def at(self, saved: SavedStep, strength: float) -> Iterator[None]:
        """Strength scales what training changed: 0 is the pretrained model, and 1 the saved one."""
        with ExitStack() as hooks:
            for name, model in self.denoisers.items():
                self._set_tensors(name, saved.tensors[name], strength)
                # Added to each layer's output, since merging into bf16 weights would round small changes away.
                for module, (down, up) in saved.adapters.get(name, {}).items():
                    hook = partial(_adapt, down.to(self._device), strength * up.to(self._device))
                    hooks.callback(model.get_submodule(module).register_forward_hook(hook).remove)
            yield

    @torch.no_grad()
    def _set_tensors(self, name: str, trained: Mapping[str, Tensor], strength: float) -> None:
        """Modules that the family added have no pretrained values, and keep their full strength."""
        own, pretrained = self.denoisers[name].state_dict(), self._family.weights(name)
        blended = set(pretrained.keys()) if strength != 1 else set()
        if strays := sorted(trained.keys() - own.keys()):
            raise UserError(
                f"{self._family.name} has no place for the trained `{strays[0]}`. Set `model.family` as in training."
            )
        for key in trained:
            own[key].copy_(
                pretrained.read(key).float().lerp(trained[key], strength) if key in blended else trained[key]
            )


def _read_checkpoint(recipe: Recipe, step: int, ema: bool) -> TrainedTensors:
    path = Checkpoints(RunFolder(recipe.output_dir).checkpoints).path(step)
    if problem := damage(path):
        raise UserError(f"{path} is damaged: {problem}. Choose another step with --step.")
    return trained_weights(path, ema)


def _adapt(down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
    return (output + adapter_output(inputs[0], down, up)).to(output.dtype)
