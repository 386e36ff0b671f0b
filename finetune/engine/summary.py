"""What a run is about to do, told once at start-up."""

import logging
from collections import Counter
from collections.abc import Iterable
from math import ceil
from typing import Any

from finetune.config.recipe import Recipe
from finetune.core.family import Family
from finetune.core.words import counted
from finetune.data import Planner, Survey
from finetune.data.outlook import cut_captions
from finetune.engine.context import ContextChoice
from finetune.engine.denoisers import Draft
from finetune.engine.memory.choice import Modes
from finetune.engine.plan import plan_update, share_out
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)

_MANY_FILLERS = 0.2
_FILES_SHOWN = 10


def summarize(
    recipe: Recipe,
    family: Family,
    runtime: Runtime,
    drafts: Iterable[Draft],
    survey: Survey,
    planner: Planner,
    *,
    modes: Modes,
    blocks: str,
    batch: str | None,
    context: ContextChoice | None,
) -> dict[str, Any]:
    """Log the summary, and return it for `summary.json`. `batch` and `context` say how an `auto` was settled."""
    geometry, train = family.geometry, recipe.train
    counts = Counter(sample.bucket for sample in survey.samples)
    buckets = sorted(counts, key=lambda bucket: bucket.size, reverse=True)
    summary: dict[str, Any] = {
        "layout": f"{runtime.layout}, {runtime.device.type}",
        "precision": train.precision,
        "trainable_parameters": sum(draft.count(trainable=True) for draft in drafts),
        "total_parameters": sum(draft.count() for draft in drafts),
        "buckets": [
            dict(zip(("frames", "height", "width"), bucket.size, strict=True))
            | {"batch_size": bucket.batch_size, "samples": counts[bucket]}
            | {"tokens": geometry.tokens(geometry.latent_size(bucket.size))}
            for bucket in buckets
        ],
        "skipped": [{"path": skip.path, "reason": skip.reason} for skip in survey.skipped],
    }
    batches = int(train.batches_per_step)
    per_update = len(survey.samples) / planner.batches_per_epoch * batches
    method = f"LoRA of rank {recipe.lora.rank}, alpha {recipe.lora.alpha:g}" if recipe.lora else "full finetune"
    rows = [
        ("Model", f"{recipe.model.path} ({family.name}, {family.task})"),
        ("Layout", f"{summary['layout']}, {train.precision}"),
        ("Context", context and f"{context.size} (auto): {context.reason}"),
        ("Blocks", blocks),
        ("Trainable", f"{summary['trainable_parameters']:,} of {summary['total_parameters']:,} parameters ({method})"),
        *(
            ("Bucket", f"{_bucket(**facts)}; {modes.describe(bucket)}")
            for bucket, facts in zip(buckets, summary["buckets"], strict=True)
        ),
        ("Update", f"{counted(batches, 'micro-batch')}, with a mean of {per_update:.1f} samples in all"),
        ("", batch),
        ("Steps", f"{train.steps:,}, {ceil(planner.batches_per_epoch / batches):,} to an epoch"),
        ("Output", str(recipe.output_dir)),
    ]
    log.info("\n".join(f"{label:<10} {text}" for label, text in rows if text))
    if runtime.is_main:
        warn_about_data(survey, family)
        _warn_about_fillers(recipe, family, runtime, planner)
    return summary


def _bucket(frames: int, height: int, width: int, batch_size: int, samples: int, tokens: int) -> str:
    return f"{frames} x {height} x {width}: {counted(samples, 'sample')}, batch size {batch_size}, {tokens:,} tokens"


def warn_about_data(survey: Survey, family: Family) -> None:
    for skip in survey.skipped[:_FILES_SHOWN]:
        log.warning("Skipped %s: %s", skip.path, skip.reason)
    if len(survey.skipped) > _FILES_SHOWN:
        log.warning("%d more files were skipped; `finetune plan` lists them.", len(survey.skipped) - _FILES_SHOWN)
    for warning in survey.warnings + cut_captions(survey, family):
        log.warning("%s", warning)


def _warn_about_fillers(recipe: Recipe, family: Family, runtime: Runtime, planner: Planner) -> None:
    layout, count = runtime.layout, int(recipe.train.batches_per_step)
    passes = []
    for step in range(20):
        plan = plan_update(step, planner.batches(step * count, count), family.denoisers[0], family.geometry)
        shares = share_out(plan.slots, recipe.objective.chunks, layout.data_ranks, layout.group_size)
        passes += [one.filler for share in shares for group in share for one in group]
    if (idle := sum(passes) / len(passes)) >= _MANY_FILLERS:
        log.warning(
            "%.0f%% of the passes are fillers, which train nothing. The result is the same, but a larger "
            "`train.batches_per_step` that %d data ranks divide would waste less.",
            *(100 * idle, layout.data_ranks),
        )
