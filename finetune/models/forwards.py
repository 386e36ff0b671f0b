"""Calling a prepared denoiser, and the wrappers that `prepare.py` puts around it and its blocks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from finetune.config.model import LoraSettings
from finetune.config.training import TrainSettings
from finetune.core.batch import Batch
from finetune.core.communicator import Communicator
from finetune.core.tuning import Arguments, FastPath, Redundancy
from finetune.families.base import Family
from finetune.models.compiling import Compiled, compiler_works
from finetune.models.fast_path import has_fast_path, shortened, text_length, timestep_span
from finetune.models.memory_plan import MemoryPlan
from finetune.models.meta import DTYPES
from finetune.models.recompute import call_recomputed, last_block_mode
from finetune.models.streaming import Residents
from finetune.parallel import workarounds
from finetune.parallel.runtime import Runtime
from finetune.parallel.shards import with_summed_gradient


class TensorWatch:
    """Tells whether any of some named tensors has since been replaced, or changed in place."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._seen = {name: (one, workarounds.edits(one)) for name, one in values.items() if isinstance(one, Tensor)}

    def unchanged(self, values: Mapping[str, Any]) -> bool:
        if self._seen.keys() != {name for name, one in values.items() if isinstance(one, Tensor)}:
            return False
        return all(values[name] is one and workarounds.edits(one) == edits for name, (one, edits) in self._seen.items())


class Forwards:
    """One for all of a run's denoisers. Its wrappers know the call that is under way."""

    def __init__(
        self,
        family: Family,
        runtime: Runtime,
        train: TrainSettings,
        lora: LoraSettings | None,
        *,
        offloads: bool = False,
        resident_blocks: int | None = None,
        compiles: bool = False,
        many_shapes: bool = False,
    ) -> None:
        self._family, self._layout, self._train, self._offloads = family, runtime.layout, train, offloads
        self._context_mesh = runtime.context_mesh
        self._dropout = lora is not None and lora.dropout > 0
        # One function for all blocks, so that they share its graphs.
        self._compiled = Compiled(call_recomputed, many_shapes=many_shapes, dropout=self._dropout) if compiles else None
        self.plan = MemoryPlan("full")  # of the next passes
        self.residents = Residents(lambda: resident_blocks or self.plan.resident_weights)
        self._call: tuple[TensorWatch, Redundancy] | None = None

    def __str__(self) -> str:
        tuned = "tuned"
        if not self._train.tuning:
            tuned = "not tuned"
        elif not has_fast_path(self._family):
            tuned = f"not tuned, as {type(self._family).__name__} defines no `tuning`"
        return f"{tuned}; {'compiled' if self._compiled else 'not compiled'}"

    def call(self, model: nn.Module, batch: Batch, text_tokens: int | None, *carried: Tensor, **options: Any) -> Any:
        """The forward pass. `text_tokens` is the length of the longest caption, if that is known."""
        if self._context_mesh is not None:
            # An input may be an earlier prediction, and each context rank finds only its tokens' part of the gradient.
            batch = batch.map(partial(with_summed_gradient, mesh=self._context_mesh))
        arguments = self._family.pack(batch, DTYPES[self._train.precision])
        self._call = TensorWatch(arguments), self._redundancy(batch, text_tokens)
        try:
            return model(*carried, **arguments, **options)
        finally:
            self._call = None

    def check_compiler(self, comm: Communicator) -> None:
        """All ranks call it after their passes. If the compiler has failed on one, none uses it again."""
        compiled = self._compiled
        if compiled and comm.any(compiled.fault is not None):
            compiler_works(self._train, comm, lambda: compiled.fault)
            self._compiled = None

    def run_block(self, block: nn.Module, later: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`later` blocks come after this one."""
        mode = self.plan.mode_of(later)
        if not later:
            mode = last_block_mode(mode, self._layout, offloads=self._offloads)
        # Only training is compiled. Anything else would use up graphs on shapes that never come back.
        call = self._compiled if self._compiled and block.training else call_recomputed
        return call(forward, mode, *args, **kwargs)

    def run_model(
        self, model: nn.Module, fast_path: FastPath, forward: Callable[..., Any], /, *args: Any, **given: Any
    ) -> Any:
        if self._call and model.training:
            packed, redundancy = self._call
            if not self._meddled_with(fast_path, given, packed):
                given = shortened(fast_path, given, redundancy)
        return forward(*args, **given)

    def _meddled_with(self, fast_path: FastPath, arguments: Arguments, packed: TensorWatch) -> bool:
        """What a hook has changed may no longer be redundant."""
        # Only the first stage has the embedders, and the stages must agree.
        hooked = self._layout.pipeline == 1 and any(map(workarounds.has_hooks, fast_path.embedders))
        return hooked or not packed.unchanged(arguments)

    def _redundancy(self, batch: Batch, text_tokens: int | None) -> Redundancy:
        span = timestep_span(batch, self._family.geometry, self._layout.context)
        if text_tokens is None or self._dropout:  # Dropout makes padding tokens differ.
            return Redundancy(text=None, span=span)
        return Redundancy(text=text_length(text_tokens), span=span)
