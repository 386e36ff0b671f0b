"""The memory estimate of `finetune plan`."""

from dataclasses import asdict
from typing import Any

from finetune.config.recipe import Recipe
from finetune.data import Survey
from finetune.engine.context import settle_context
from finetune.engine.resolve import resolve_hardware
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.memory.budget import GB, gigabytes
from finetune.memory.checkpointing import Budget, fastest_modes, fixed_mode
from finetune.memory.estimate import Estimator, NoEstimate
from finetune.memory.policy import MODES
from finetune.models.checks import check_weight_options
from finetune.parallel.launch import Launch
from finetune.parallel.layout import Layout

Estimate = dict[str, Any]  # as `--json` prints it


def choose_layout(recipe: Recipe, processes: int | None, *, ddp: bool) -> Layout:
    """By default, the smallest launch that the recipe can run on."""
    parallel = recipe.parallel
    context = 1 if parallel.context == "auto" else parallel.context
    count = processes or context * parallel.tensor * parallel.pipeline
    fsdp = not ddp and (count > 1 or bool(parallel.cpu_offload))
    return Layout.choose(Launch(processes=count, fsdp=fsdp), parallel)


def estimate_memory(recipe: Recipe, family: Family, survey: Survey, processes: int | None, *, ddp: bool) -> Estimate:
    """As on GPUs, wherever the plan is made. A reason stands in for an estimate that cannot be made."""
    if not survey.samples:
        return {"unavailable": "there is nothing to train on"}
    try:
        layout = choose_layout(recipe, processes, ddp=ddp)
        check_weight_options(recipe.memory, layout, lora=recipe.lora is not None)
        resolved = resolve_hardware(recipe, None, precision="bf16", data_ranks=layout.data_ranks)
        resolved, context = settle_context(resolved, family, layout, survey)
        if context:
            layout = layout.sharing_tokens(context.size)
        buckets = _buckets(resolved, family, layout, survey)
    except (NoEstimate, UserError) as reason:
        return {"unavailable": str(reason)}
    return {"layout": str(layout), "precision": resolved.train.precision, "buckets": buckets}


def memory_table(estimate: Estimate) -> tuple[list[str], list[list[int | str]]]:
    """The header and the rows. A star marks the mode that the run would use."""
    rows = []
    for bucket in estimate["buckets"]:
        modes, used = bucket["modes"], bucket["checkpointing"]
        devices = [("*" if mode == used else "") + gigabytes(modes[mode]["device"]) for mode in MODES]
        rows.append([*bucket["bucket"], bucket["batch_size"], *devices, gigabytes(modes[used or "full"]["host"])])
    return ["frames", "height", "width", "batch size", *MODES, "host"], rows


def memory_notes(estimate: Estimate, recipe: Recipe) -> list[str]:
    first = estimate["buckets"][0]
    fixed = first["modes"]["full"]
    assumed = ", as `auto` is on a recent GPU" if recipe.train.precision == "auto" else ""
    undecided = (
        "`auto` takes the first mode that fits; set `memory.device_gb` to see which. The host's figure is for `full`."
    )
    return [
        f"Estimated peak memory of each GPU, by checkpointing mode: {estimate['layout']}, "
        f"{estimate['precision']}{assumed}.",
        f"Each figure includes {gigabytes(fixed['weights'])} of weights and {gigabytes(fixed['state'])} of optimizer "
        "state. The host's is for each process.",
        "They count tensors only, uncompiled; a compiled run usually takes less. Leave 10% and 1 GB of a GPU spare.",
        "* marks the mode that the run uses." if first["checkpointing"] else undecided,
    ]


def _buckets(recipe: Recipe, family: Family, layout: Layout, survey: Survey) -> list[dict[str, Any]]:
    estimator = Estimator(recipe, family, layout, survey, gpu=True)
    buckets = sorted(estimator.shapes)
    used: dict[Any, str] = {}  # stays empty where the memory that is free at the start decides
    if fixed := fixed_mode(recipe.train, recipe.memory, gpu=True):
        used = dict.fromkeys(buckets, fixed)
    elif recipe.memory.device_gb:
        used = fastest_modes(recipe, layout, estimator, buckets, Budget(recipe.memory.device_gb * GB), gpu=True)
    described = []
    for bucket in buckets:
        footprints = {mode: estimator.footprint(bucket, mode) for mode in MODES}
        modes = {mode: {"device": one.device} | asdict(one) for mode, one in footprints.items()}
        described.append(
            {"bucket": bucket.size, "batch_size": bucket.batch_size, "checkpointing": used.get(bucket), "modes": modes}
        )
    return described
