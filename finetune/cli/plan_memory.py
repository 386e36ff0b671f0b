"""The memory estimate of `finetune plan`."""

from dataclasses import asdict
from typing import Any

from finetune.config.recipe import Recipe
from finetune.data import Bucket, Survey
from finetune.engine.context import settle_context
from finetune.engine.resolve import resolve_hardware
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.memory.budget import GB, gigabytes
from finetune.memory.checkpointing import fixed_mode
from finetune.memory.estimate import Estimator, Footprint, NoEstimate, Stages
from finetune.memory.planner import Budget, Planner
from finetune.models.checks import check_weight_options
from finetune.models.memory_plan import MODES, MemoryPlan
from finetune.models.skeleton import skeleton
from finetune.parallel.checks import check_layout
from finetune.parallel.launch import Launch
from finetune.parallel.layout import Layout

Estimate = dict[str, Any]  # as `--json` prints it

_STAGES = {
    "clips": "caching clips",
    "sound": "caching sound",
    "captions": "caching captions",
    "samples": "sample videos",
}


def choose_layout(recipe: Recipe, processes: int | None, *, ddp: bool) -> Layout:
    """By default, the smallest launch that the recipe can run on."""
    parallel = recipe.parallel
    context = 1 if parallel.context == "auto" else parallel.context
    count = processes or context * parallel.tensor * parallel.pipeline
    fsdp = not ddp and (count > 1 or bool(parallel.cpu_offload))
    return Layout.choose(Launch(processes=count, fsdp=fsdp), parallel)


def estimate_memory(
    recipe: Recipe, family: Family, survey: Survey, processes: int | None, *, ddp: bool, stages: bool = False
) -> Estimate:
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
        if layout.context > 1:
            check_layout(layout, family, skeleton(family, family.denoisers[0].name), lora=recipe.lora is not None)
        estimator = Estimator(resolved, family, layout, survey, gpu=True)
        fixed, plans = fixed_mode(resolved.train, resolved.memory, gpu=True), {}
        if gb := recipe.memory.device_gb:  # Otherwise the memory that is free at the start decides.
            plans = Planner(resolved, layout, estimator, Budget(gb * GB), fixed, gpu=True).plans()
        estimate: Estimate = {
            "layout": str(layout),
            "precision": resolved.train.precision,
            "buckets": _buckets(estimator, plans, fixed),
        }
    except (NoEstimate, UserError) as reason:
        return {"unavailable": str(reason)}
    if stages:
        between = (estimator.between_steps(one, plans.get(one) or fixed or "full") for one in estimator.shapes)
        estimate["stages"] = _stages(resolved, family, survey, max(between, key=lambda held: held.host))
    return estimate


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
        "`auto` takes the fastest mix that fits; set `memory.device_gb` to see it. The host's figure is for `full`."
    )
    return [
        f"Estimated peak memory of each GPU, by checkpointing mode: {estimate['layout']}, "
        f"{estimate['precision']}{assumed}.",
        f"Each figure includes {gigabytes(fixed['weights'])} of weights and {gigabytes(fixed['state'])} of optimizer "
        "state. The host's is for each process.",
        "They count tensors only, uncompiled; a compiled run usually takes less. Leave 10% and 1 GB of a GPU spare.",
        "* marks the mode that the run uses." if first["checkpointing"] else undecided,
        *(_describe_plan(bucket) for bucket in estimate["buckets"] if bucket["plan"]),
    ]


def _describe_plan(bucket: dict[str, Any]) -> str:
    plan, size = bucket["plan"], " x ".join(map(str, bucket["bucket"]))
    needs = f"{gigabytes(plan['device'])} of the GPU and {gigabytes(plan['host'])} of the host"
    return f"To fill `memory.device_gb`, {size} takes {needs}, with checkpointing {plan['text']}."


def stage_table(estimate: Estimate) -> tuple[list[str], list[list[int | str]]]:
    rows: list[list[int | str]] = [
        [_STAGES[name], *(gigabytes(need[place]) if place in need else "?" for place in ("device", "host"))]
        for name, need in estimate["stages"].items()
    ]
    return ["stage", "GPU", "host"], rows


def stage_notes(estimate: Estimate, recipe: Recipe) -> list[str]:
    least = "The figure for captions is the least, layer by layer; a text encoder that fits the GPU is loaded whole."
    return [
        "Estimated peak memory of the other stages, which run one at a time.",
        *([] if recipe.memory.device_gb else [least]),
        *(
            f"No estimate for {_STAGES[name]}: {need['unavailable']}"
            for name, need in estimate["stages"].items()
            if "unavailable" in need
        ),
    ]


def _stages(recipe: Recipe, family: Family, survey: Survey, training: Footprint) -> dict[str, dict[str, Any]]:
    stages = Stages(recipe, family, survey)
    needs: dict[str, dict[str, Any]] = {}
    sound = {"sound": stages.sound} if family.trains_audio else {}
    traces = {"clips": stages.clips, **sound, "captions": stages.captions, "samples": lambda: stages.samples(training)}
    for name, trace in traces.items():
        try:
            needs[name] = asdict(trace())
        except NoEstimate as reason:
            needs[name] = {"unavailable": str(reason)}
    return needs


def _buckets(estimator: Estimator, plans: dict[Bucket, MemoryPlan], fixed: str | None) -> list[dict[str, Any]]:
    def figures(bucket: Bucket, plan: MemoryPlan) -> dict[str, int]:
        need = estimator.footprint(bucket, plan)
        return {"device": need.device} | asdict(need)

    described = []
    for bucket in sorted(estimator.shapes):
        plan = plans.get(bucket)
        described.append(
            {
                "bucket": bucket.size,
                "batch_size": bucket.batch_size,
                "checkpointing": plan.mode if plan else fixed,
                "plan": plan and {"text": str(plan)} | asdict(plan) | figures(bucket, plan),
                "modes": {mode: figures(bucket, MemoryPlan(mode)) for mode in MODES},
            }
        )
    return described
