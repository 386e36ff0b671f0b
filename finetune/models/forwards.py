"""Calling a denoiser the fast way: tuned, recomputed as its bucket needs, and compiled block by block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

from finetune.config.recipe import Recipe
from finetune.core.communicator import Communicator
from finetune.core.tuning import Arguments, FastPath, Redundancy
from finetune.families.base import Family
from finetune.models.attention import keep_one_dtype, set_backend
from finetune.models.compiling import Compiled, compiler_works
from finetune.models.fast_path import is_tuned, shortened, text_length, tune
from finetune.models.offload import offload_activations
from finetune.models.recompute import call_recomputed, last_block_mode
from finetune.parallel import workarounds
from finetune.parallel.executor import WorkItem


class Forwards:
    """Wraps models from the inside out, and tells its wrappers about the pass that is running.

    Hooks on a model stay outside of all this, and see the stock arguments.
    """

    def __init__(self, recipe: Recipe, family: Family, modes: Any, *, compiles: bool, many_shapes: bool) -> None:
        self._recipe, self._family, self.modes = recipe, family, modes
        dropout = recipe.lora is not None and recipe.lora.dropout > 0
        # One function for all blocks, so that they share its graphs.
        self._compiled = Compiled(call_recomputed, many_shapes=many_shapes, dropout=dropout) if compiles else None
        self._mode = "full"
        self._item: WorkItem | None = None
        self._packed: dict[str, tuple[int, int]] = {}

    def __str__(self) -> str:
        recipe, family = self._recipe, self._family
        untuned = f"not tuned, as {type(family).__name__} defines no `tuning`" if recipe.train.tuning else "not tuned"
        return f"{'tuned' if is_tuned(recipe, family) else untuned}; {'compiled' if self._compiled else 'not compiled'}"

    def prepare(self, model: nn.Module, device: torch.device, load: Callable[[], nn.Module]) -> nn.Module:
        """`load` splits, shards and fills `model`, and returns the module to call."""
        tuning, blocks = tune(model, self._family, self._recipe), self._family.blocks(model)
        if self._recipe.train.attention_backend or int(self._recipe.parallel.context) > 1:
            keep_one_dtype(model)
        for block in blocks:
            block.forward = partial(self._block, block, block is blocks[-1], block.forward)
        if self._recipe.memory.offload_activations:
            offload_activations(blocks, device)
        prepared = load()
        if self._recipe.train.attention_backend:
            set_backend(self._recipe.train.attention_backend, model)
        if tuning:
            model.forward = update_wrapper(partial(self._model, model, tuning, model.forward), model.forward)
        return prepared

    @contextmanager
    def running(self, item: WorkItem, arguments: Arguments) -> Iterator[None]:
        self._item, self._packed = item, _identities(arguments)
        if torch.is_grad_enabled():
            self._mode = self.modes(item.batch)
        try:
            yield
        finally:
            self._item = None

    def check_compiler(self, comm: Communicator) -> None:
        """All ranks call it after their passes. If the compiler has failed on one, none uses it again."""
        compiled = self._compiled
        if compiled and comm.any(compiled.fault is not None):
            compiler_works(self._recipe.train, comm, lambda: compiled.fault)
            self._compiled = None

    def _block(self, block: nn.Module, last: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # Only training is compiled. Anything else would use up graphs on shapes that never come back.
        call = self._compiled if self._compiled and block.training else call_recomputed
        return call(forward, last_block_mode(self._mode, self._recipe) if last else self._mode, *args, **kwargs)

    def _model(
        self, model: nn.Module, tuning: FastPath, forward: Callable[..., Any], /, *args: Any, **given: Any
    ) -> Any:
        if self._item and model.training and not self._meddled_with(tuning, given):
            given = shortened(tuning, given, self._redundancy(self._item))
        return forward(*args, **given)

    def _meddled_with(self, tuning: FastPath, arguments: Arguments) -> bool:
        """What a hook has changed may no longer be redundant."""
        # Only the first stage has the embedders, and the stages must agree.
        hooked = self._recipe.parallel.pipeline == 1 and any(map(workarounds.has_hooks, tuning.embedders))
        return hooked or _identities(arguments) != self._packed

    def _redundancy(self, item: WorkItem) -> Redundancy:
        geometry, lora = self._family.geometry, self._recipe.lora
        frames, height, width = item.batch.noisy.shape[2:]
        tokens = geometry.tokens((frames, height, width))
        # A context rank's share may end inside a frame, and the groups must not cross that edge.
        span = gcd(tokens * geometry.patch[0] // frames, tokens // int(self._recipe.parallel.context))
        # Dropout makes padding tokens differ.
        keep = item.text_tokens is None or (lora is not None and lora.dropout > 0)
        return Redundancy(text=None if keep else text_length(item.text_tokens or 0), span=span)


def _identities(arguments: Arguments) -> dict[str, tuple[int, int]]:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    return {name: (id(value), workarounds.edits(value)) for name, value in tensors.items()}
