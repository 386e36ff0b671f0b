"""What a run does when the estimate behind its memory plan was too low: keep less, and remember to."""

import hashlib
import json
import logging
from contextlib import suppress
from typing import Any

import torch
from pydantic import ValidationError

from finetune.artifacts.run_folder import RunFolder
from finetune.config.recipe import Recipe
from finetune.config.training import TrainSettings
from finetune.core.files import write_text
from finetune.memory.out_of_memory import OutOfMemory, is_out_of_memory
from finetune.memory.policy import CheckpointingPolicy, OomRecord, Shape
from finetune.methods.work_item import WorkItem
from finetune.models.memory_plan import MemoryPlan
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)

_NEAR = 0.8  # A pass with this share of the failed one's size would likely be the next to fail.
# What a pass's need of memory depends on, besides its shape and its mode.
_BEARING: dict[str, Any] = {
    **dict.fromkeys(("model", "lora", "memory", "parallel"), True),
    "optimizer": {"name"},
    "train": {"activation_checkpointing", "precision", "tuning", "compile", "ema", "attention_backend"},
}


def can_retry(error: Exception, plan: MemoryPlan, recipe: Recipe, runtime: Runtime) -> bool:
    """Whether keeping less could spare a pass with this `plan` its error."""
    return is_out_of_memory(error, runtime.device) and _blame(plan, 0, recipe) is not None


def keep_less(
    error: Exception, policy: CheckpointingPolicy, item: WorkItem, recipe: Recipe, runtime: Runtime
) -> CheckpointingPolicy:
    """The policy to try the update again with. Several processes cannot: they end, and the next start knows."""
    failed = policy(item.batch)
    # Ranks in unlike buckets must gather the units of `parallel.wrap` alike, and so keep to one plan.
    cells = 0 if runtime.layout.fsdp and recipe.parallel.wrap else int(_NEAR * Shape.of(item.batch).cells)
    failure = _blame(failed, cells, recipe)
    assert failure is not None
    policy, remembered = policy.after(failure), _remember(failure, recipe, runtime)
    event = f"Step {item.rng.step} ran out of {runtime.device} memory with checkpointing `{failed}`."
    # DDP and FSDP2 are left in the middle of a pass, and the other ranks in the middle of a collective.
    if torch.distributed.is_initialized():
        if not remembered:
            raise error
        raise OutOfMemory(f"{event} Run the same command again: it goes on with `{policy(item.batch)}`.") from error
    log.warning("%s It is made again with `%s`, as are all passes of about that size.", event, policy(item.batch))
    return policy


def _blame(plan: MemoryPlan, cells: int, recipe: Recipe) -> OomRecord | None:
    """What to give up next: of all that the recipe leaves open, that which saves the least time."""
    any_mode = _may_change_mode(recipe.train)
    if any_mode and plan.fastest == "none":
        return OomRecord(cells=cells, mode="none")
    if plan.resident_activations or plan.resident_weights:
        # By halves, since the host may not have room for them all.
        return OomRecord(cells=cells, resident=plan.resident_activations // 2)
    if any_mode and plan.fastest == "attention":
        return OomRecord(cells=cells, mode="attention")
    return None


def _may_change_mode(train: TrainSettings) -> bool:
    """Each mode compiles to code that rounds in its own way, so a deterministic run keeps its own."""
    return train.activation_checkpointing == "auto" and not train.deterministic


def earlier_failures(recipe: Recipe, runtime: Runtime) -> list[OomRecord]:
    """What did not fit any rank in earlier starts, with these settings on such devices. All ranks call it."""
    folder = RunFolder(recipe.output_dir).out_of_memory

    def read() -> list[OomRecord]:
        found = []
        for path in sorted(folder.glob(f"{_circumstances(recipe, runtime)}-*.json")):
            with suppress(OSError, ValidationError):  # what is lost is learned again
                found.append(OomRecord.model_validate_json(path.read_bytes()))
        return found

    failures = list(dict.fromkeys(one for own in runtime.comm.each(read) for one in own))
    failures = [one for one in failures if one.mode is None or _may_change_mode(recipe.train)]
    if failures:
        log.info("An earlier start ran out of memory, so this one keeps less. Delete %s to try again.", folder)
    return failures


def _remember(failure: OomRecord, recipe: Recipe, runtime: Runtime) -> bool:
    """The rank that failed writes it, since it may never reach the others again."""
    name = f"{_circumstances(recipe, runtime)}-{failure.mode or failure.resident}-{failure.cells}.json"
    try:
        write_text(RunFolder(recipe.output_dir).out_of_memory / name, failure.model_dump_json() + "\n")
    except OSError as error:
        log.warning("The next start will not know that memory ran out: %s", error)
        return False
    return True


def _circumstances(recipe: Recipe, runtime: Runtime) -> str:
    device = runtime.device
    capacity = torch.get_device_module(device).mem_get_info(device)[1] if device.type in ("cuda", "xpu") else None
    idle: dict[str, Any] = {"lora": {"init_from"}, "model": {"helpers": {"samples"}}}
    settings = recipe.model_dump(mode="json", include=_BEARING, exclude=idle)
    facts = [settings, str(runtime.layout), device.type, capacity]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]
