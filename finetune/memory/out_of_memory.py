"""Running out of memory: where it happened, and what to try next."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import torch

from finetune.config.recipe import Recipe
from finetune.data.sample import Bucket
from finetune.errors import TrainingError
from finetune.families.base import Family
from finetune.parallel.layout import Layout
from finetune.parallel.runtime import Runtime

_CPU_ALLOCATOR = "DefaultCPUAllocator"  # raises a plain RuntimeError


class OutOfMemory(TrainingError, torch.OutOfMemoryError):
    """A message for the user, which a script still catches as torch's own error."""


def explaining_loading(recipe: Recipe, layout: Layout, device: torch.device) -> AbstractContextManager[None]:
    def explain(on_host: bool) -> str:
        tries = _weight_remedies(recipe, layout, apart=device.type != "cpu" and not on_host)
        return f"Loading the model ran out of {_place(device, on_host)}. {_advice(tries, recipe, device, on_host)}"

    return explaining(explain)


def explain_step(
    step: int, failed: tuple[Bucket, str] | None, recipe: Recipe, family: Family, runtime: Runtime, *, on_host: bool
) -> str:
    """`failed` is the bucket and the checkpointing mode of the last pass that was begun."""
    device, bucket, where = runtime.device, None, "outside of the model's passes"
    if failed:
        bucket, mode = failed
        where = f"in {bucket_name(bucket)}"
        recipe = recipe.with_overrides({"train.activation_checkpointing": mode})  # `auto` may have come to `full`
    tries = remedies(recipe, family, runtime.layout, bucket, on_cpu=device.type == "cpu" or on_host)
    return f"Step {step} ran out of {_place(device, on_host)} {where}. {_advice(tries, recipe, device, on_host)}"


def explaining_sampling(device: torch.device) -> AbstractContextManager[None]:
    advice = "Stop whatever else uses it, such as the run itself, or lower --frames, --height or --width."
    return explaining(lambda on_host: f"Sampling ran out of {_place(device, on_host)}. {advice}")


def remedies(recipe: Recipe, family: Family, layout: Layout, bucket: Bucket | None, *, on_cpu: bool) -> list[str]:
    """The settings that would lower this run's need of device memory, from the cheapest."""
    apart = not on_cpu  # moving tensors to the host helps only where the device has a memory of its own
    clip = bucket is None or bucket.frames > 1
    in_parts = recipe.objective.chunks or recipe.objective.causal
    can_chunk = clip and family.takes_frame_levels and not (in_parts or family.audio)
    batched = bucket and bucket.batch_size > 1 and family.takes_batches
    parallel = recipe.parallel
    activations = {
        "`train.activation_checkpointing: full`": recipe.train.activation_checkpointing != "full",
        "a smaller `batch_size`, with a larger `train.batches_per_step`": batched,
        "`memory.offload_activations: true`": apart and not recipe.memory.offload_activations,
        "`parallel.reshard_after_forward: true`": layout.fsdp and parallel.reshard_after_forward is False,
        "`parallel.pipeline_schedule: 1f1b`": layout.pipeline > 1 and parallel.pipeline_schedule != "1f1b",
    }
    sizes = {
        "`objective.chunks`, which trains a clip in parts": can_chunk,
        "a smaller size in `data.buckets`": recipe.data.buckets,
        "a lower `data.resolution` or `data.frames`" if clip else "a lower `data.resolution`": not recipe.data.buckets,
    }
    return [*_applying(activations), *_weight_remedies(recipe, layout, apart=apart), *_applying(sizes)]


def is_out_of_memory(error: Exception, device: torch.device) -> bool:
    """Whether the memory that the device computes in has run out."""
    return device.type == "cpu" if _on_host(error) else isinstance(error, torch.OutOfMemoryError)


def bucket_name(bucket: Bucket) -> str:
    return "bucket {} x {} x {} (batch size {})".format(*bucket.size, bucket.batch_size)


@contextmanager
def explaining(explain: Callable[[bool], str]) -> Iterator[None]:
    """`explain` is told whether it was the host's memory."""
    try:
        yield
    except OutOfMemory:
        raise
    except (RuntimeError, MemoryError) as error:
        on_host = _on_host(error)
        if not on_host and not isinstance(error, torch.OutOfMemoryError):
            raise
        said = ". ".join(str(error).partition("\n")[0].split(". ")[:4])  # the rest is advice about the allocator
        raise OutOfMemory(explain(on_host) + (f" The allocator said: {said}" if said else "")) from error


def _on_host(error: Exception) -> bool:
    return isinstance(error, MemoryError) or _CPU_ALLOCATOR in str(error)


def _weight_remedies(recipe: Recipe, layout: Layout, *, apart: bool) -> list[str]:
    memory, lora = recipe.memory, recipe.lora is not None
    return _applying(
        {
            "`memory.stream_blocks: true`": apart and lora and not layout.fsdp and not memory.stream_blocks,
            "a lower `memory.resident_blocks`": apart and memory.resident_blocks,
            "`parallel.cpu_offload: true`": apart and layout.fsdp and not recipe.parallel.cpu_offload,
            "`memory.quantize: int8`": lora and memory.quantize is None,
            "`memory.quantize: nf4`": memory.quantize in ("fp8", "int8"),
            "`optimizer.name: adamw8bit`, in a new run": not lora and recipe.optimizer.name == "adamw",
            "`train.ema: null`": not lora and recipe.train.ema,
            "sharding over more GPUs, with accelerate_configs/fsdp2.yaml": apart and not memory.stream_blocks,
            "a LoRA in place of a full finetune": not lora,
        }
    )


def _applying(offers: Mapping[str, object]) -> list[str]:
    return [text for text, applies in offers.items() if applies]


def _place(device: torch.device, on_host: bool) -> str:
    return f"{'host' if on_host or device.type == 'cpu' else device} memory"


def _advice(tries: list[str], recipe: Recipe, device: torch.device, on_host: bool) -> str:
    if on_host and device.type != "cpu":
        moved = {
            "memory.offload_activations": recipe.memory.offload_activations,
            "memory.stream_blocks": recipe.memory.stream_blocks,
            "parallel.cpu_offload": recipe.parallel.cpu_offload,
        }
        tries = [*(f"`{key}: false`" for key in _applying(moved)), *tries]
    lines = "".join(f"\n  {text}" for text in tries or ["a smaller model"])
    return f"Try, in this order:{lines}\n`finetune plan` estimates what a change saves."
