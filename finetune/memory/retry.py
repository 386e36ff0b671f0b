"""What `activation_checkpointing: auto` does when its estimate was too low: recompute more, and remember to."""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from pydantic import BaseModel, ValidationError

from finetune.config.recipe import Recipe
from finetune.core.files import write_text
from finetune.core.memory import free_memory
from finetune.memory.estimate import Shape
from finetune.memory.out_of_memory import OutOfMemory, is_out_of_memory
from finetune.parallel.runtime import Runtime

if TYPE_CHECKING:
    from finetune.engine.run import Run

log = logging.getLogger(__name__)

T = TypeVar("T")

_FOLDER = "out-of-memory"
_NEAR = 0.8  # A pass with this share of the failed one's size would likely be the next to fail.
# What a pass's need of memory depends on, besides its shape and its mode.
_BEARING: dict[str, Any] = {
    **dict.fromkeys(("model", "lora", "memory", "parallel"), True),
    "optimizer": {"name"},
    "train": {"precision", "tuning", "compile", "ema", "attention_backend"},
}


class OomRecord(BaseModel, frozen=True):
    """`mode` does not fit passes of this many latent cells, or more."""

    mode: Literal["none", "attention"]
    cells: int


def retreats(recipe: Recipe) -> bool:
    """Each mode compiles to code that rounds in its own way, so a deterministic run keeps its own."""
    return recipe.train.activation_checkpointing == "auto" and not recipe.train.deterministic


def retreating(run: "Run", passes: Callable[[], T]) -> T:
    """Run an update's `passes`, again with more recomputation for as long as they run out of device memory."""
    runtime, layout = run.runtime, run.runtime.layout
    while True:
        run.executor.current = None
        try:
            return passes()
        except (RuntimeError, MemoryError) as error:
            item = run.executor.current
            if item is None or not retreats(run.recipe) or not is_out_of_memory(error, runtime.device):
                raise
            if (failed := run.passes.modes(item.batch)) == "full":
                raise
            # Ranks in unlike buckets must gather the units of `parallel.wrap` alike, and so keep to one mode.
            cells = 0 if layout.fsdp and run.recipe.parallel.wrap else int(_NEAR * Shape.of(item.batch).cells)
            shortfall = OomRecord(mode=failed, cells=cells)
            run.passes.modes = run.passes.modes.after(shortfall)
            remembered, following = _remember(shortfall, run.recipe, runtime), run.passes.modes(item.batch)
            event = f"Step {run.progress.step + 1} ran out of {runtime.device} memory with checkpointing `{failed}`."
            # DDP and FSDP2 are left in the middle of a pass, and the other ranks in the middle of a collective.
            if torch.distributed.is_initialized():
                if not remembered:
                    raise
                raise OutOfMemory(f"{event} Run the same command again: it goes on with `{following}`.") from error
            log.warning("%s It is made again with `%s`, as are all passes of about that size.", event, following)
        # Only out here has the error let go of the pass's tensors.
        run.state.optimizer.zero_grad()
        free_memory(runtime.device)


def earlier_shortfalls(recipe: Recipe, runtime: Runtime) -> list[OomRecord]:
    """What did not fit any rank in earlier starts, with these settings on such devices. All ranks call it."""
    folder = _folder(recipe)

    def read() -> list[OomRecord]:
        found = []
        for path in sorted(folder.glob(f"{_circumstances(recipe, runtime)}-*.json")):
            with suppress(OSError, ValidationError):  # what is lost is learned again
                found.append(OomRecord.model_validate_json(path.read_bytes()))
        return found

    shortfalls = list(dict.fromkeys(one for own in runtime.comm.each(read) for one in own))
    if shortfalls:
        log.info("An earlier start ran out of memory, so this one recomputes more. Delete %s to try again.", folder)
    return shortfalls


def _remember(shortfall: OomRecord, recipe: Recipe, runtime: Runtime) -> bool:
    """The rank that failed writes it, since it may never reach the others again."""
    name = f"{_circumstances(recipe, runtime)}-{shortfall.mode}-{shortfall.cells}.json"
    try:
        write_text(_folder(recipe) / name, shortfall.model_dump_json() + "\n")
    except OSError as error:
        log.warning("The next start will not know that memory ran out: %s", error)
        return False
    return True


def _folder(recipe: Recipe) -> Path:
    return recipe.output_dir / _FOLDER


def _circumstances(recipe: Recipe, runtime: Runtime) -> str:
    device = runtime.device
    capacity = torch.get_device_module(device).mem_get_info(device)[1] if device.type in ("cuda", "xpu") else None
    settings = recipe.model_dump(mode="json", include=_BEARING, exclude={"lora": {"init_from"}})
    facts = [settings, str(runtime.layout), device.type, capacity]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]
