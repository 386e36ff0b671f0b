"""Running out of memory: where it happened, and what to try next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from finetune.config.recipe import Recipe
from finetune.core.family import Family
from finetune.data.sample import Bucket
from finetune.errors import TrainingError
from finetune.parallel.layout import Layout

if TYPE_CHECKING:
    from finetune.engine.run import Run

_CPU_ALLOCATOR = "DefaultCPUAllocator"  # raises a plain RuntimeError


class OutOfMemory(TrainingError, torch.OutOfMemoryError):
    """A message for the user, which a script still catches as torch's own error."""


@contextmanager
def explaining_exhaustion(run: "Run") -> Iterator[None]:
    step = run.progress.step + 1
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_host = isinstance(error, MemoryError) or _CPU_ALLOCATOR in str(error)
        if not on_host and not isinstance(error, torch.OutOfMemoryError):
            raise
        raise OutOfMemory(_explain(run, step, error, on_host=on_host)) from error


def remedies(recipe: Recipe, family: Family, layout: Layout, bucket: Bucket | None, *, on_cpu: bool) -> list[str]:
    """The settings that would lower this run's need of device memory, from the cheapest."""
    memory, lora, checkpointing = recipe.memory, recipe.lora is not None, recipe.train.activation_checkpointing
    apart = not on_cpu  # moving tensors to the host helps only where the device has a memory of its own
    clip = bucket is None or bucket.frames > 1
    can_chunk = clip and family.takes_frame_levels and recipe.objective.chunks is None
    offers = {
        "`train.activation_checkpointing: full`": checkpointing != "full",
        "a smaller `batch_size`, with a larger `train.batches_per_step`": bucket and bucket.batch_size > 1,
        "`memory.offload_activations: true`": apart and not memory.offload_activations,
        "`memory.stream_blocks: true`": apart and lora and not layout.fsdp and not memory.stream_blocks,
        "`parallel.reshard_after_forward: true`": layout.fsdp and recipe.parallel.reshard_after_forward is False,
        "`parallel.pipeline_schedule: 1f1b`": layout.pipeline > 1 and recipe.parallel.pipeline_schedule != "1f1b",
        "`parallel.cpu_offload: true`": apart and layout.fsdp and not recipe.parallel.cpu_offload,
        "`memory.quantize: int8`": lora and memory.quantize is None,
        "`memory.quantize: nf4`": memory.quantize in ("fp8", "int8"),
        "`optimizer.name: adamw8bit`, in a new run": not lora and recipe.optimizer.name == "adamw",
        "`train.ema: null`": not lora and recipe.train.ema,
        "sharding over more GPUs, with accelerate_configs/fsdp2.yaml": apart and not memory.stream_blocks,
        "a LoRA in place of a full finetune": not lora,
        "`objective.chunks`, which trains a clip in parts": can_chunk,
        "a smaller size in `data.buckets`": recipe.data.buckets,
        f"a lower `data.resolution`{' or `data.frames`' * clip}": not recipe.data.buckets,
    }
    return [text for text, applies in offers.items() if applies]


def bucket_name(bucket: Bucket) -> str:
    return "bucket {} x {} x {} (batch size {})".format(*bucket.size, bucket.batch_size)


def _explain(run: "Run", step: int, error: Exception, *, on_host: bool) -> str:
    recipe, runtime, bucket = run.recipe, run.runtime, _current_bucket(run, step)
    on_cpu = runtime.device.type == "cpu"
    place = f"in {bucket_name(bucket)}" if bucket else "outside of the model's passes"
    tries = remedies(recipe, run.family, runtime.layout, bucket, on_cpu=on_cpu or on_host)
    if on_host and not on_cpu:
        moved = {
            "memory.offload_activations": recipe.memory.offload_activations,
            "memory.stream_blocks": recipe.memory.stream_blocks,
            "parallel.cpu_offload": recipe.parallel.cpu_offload,
        }
        tries = [*(f"`{key}: false`" for key, used in moved.items() if used), *tries]
    said = ". ".join(str(error).partition("\n")[0].split(". ")[:4])  # the rest is advice about the allocator
    return (
        f"Step {step} ran out of {'host' if on_host or on_cpu else runtime.device} memory {place}. Try, in this order:"
        + "".join(f"\n  {text}" for text in tries)
        + "\n`finetune plan` estimates what a change saves."
        + (f" The allocator said: {said}" if said else "")
    )


def _current_bucket(run: "Run", step: int) -> Bucket | None:
    item, progress = run.executor.current, run.progress
    if item is None:
        return None
    slots = run.feed.plan(step, progress.position, progress.first_epoch).slots
    # A filler has no positions, but the shape of the micro-batch that it borrows from.
    alike = [slot for slot in slots if slot.size[1:] == item.batch.noisy.shape[3:]]
    own = [slot for slot in alike if slot.positions == item.positions]
    return next((slot.samples[0].bucket for slot in own or alike), None)
