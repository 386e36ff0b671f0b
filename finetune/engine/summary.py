"""What a run is about to do, told once at start-up."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from math import ceil
from typing import Any

from finetune.config.model import spell_blocks
from finetune.config.recipe import Recipe
from finetune.data import BatchSampler, Cache
from finetune.data.file_index import FileIndex, key_of
from finetune.data.notices import caption_notices
from finetune.data.sound_notices import sound_summary
from finetune.engine.attention import AttentionChoice
from finetune.engine.batching import planned_rounds
from finetune.engine.context import ContextChoice
from finetune.engine.roles import MetaRole
from finetune.errors import UserError, counted
from finetune.families.base import Family
from finetune.memory.policy import CheckpointingPolicy
from finetune.methods.method import Method
from finetune.methods.registry import is_plain, name_of
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)

_MANY_FILLERS = 0.2
_FILES_SHOWN = 10


@dataclass(frozen=True)
class Choices:
    """What start-up has decided for itself."""

    checkpointing: CheckpointingPolicy
    blocks: str  # whether they are tuned and compiled
    batch: str | None  # where the size of an update came from, if it is `auto`
    context: ContextChoice | None
    attention: AttentionChoice | None


def summarize(
    recipe: Recipe,
    family: Family,
    runtime: Runtime,
    method: Method,
    trained: MetaRole,
    cache: Cache,
    sampler: BatchSampler,
    choices: Choices,
) -> dict[str, Any]:
    """Log the summary, and return it for `summary.json`."""
    survey, context = cache.survey, choices.context
    # Only rank 0 shows and writes these lists, which may be long.
    skipped = survey.skipped if runtime.is_main else []
    held_out = sorted({sample.path for sample in survey.holdout}) if runtime.is_main else []
    sound = sound_summary(cache) if runtime.is_main else None
    geometry, train = family.geometry, recipe.train
    counts = survey.samples.buckets
    buckets = sorted(counts, key=lambda bucket: bucket.size, reverse=True)
    summary: dict[str, Any] = {
        "layout": f"{runtime.layout}, {runtime.device.type}",
        "precision": train.precision,
        "trainable_parameters": sum(parameter.numel() for parameter in trained.parameters().values()),
        "total_parameters": sum(meta.count() for meta in trained.denoisers),
        "buckets": [
            dict(zip(("frames", "height", "width"), bucket.size, strict=True))
            | {"batch_size": bucket.batch_size, "samples": counts[bucket]}
            | {"tokens": geometry.tokens(geometry.latent_size(bucket.size))}
            for bucket in buckets
        ],
        "skipped": [{"path": skip.path, "reason": skip.reason} for skip in skipped],
        "holdout": held_out,
        **({"sound": sound.text} if sound else {}),
    }
    batches = int(train.batches_per_step)
    per_update = len(survey.samples) / sampler.batches_per_epoch * batches
    roles = ", ".join(role.name if role.trains else f"{role.name} (frozen)" for role in method.roles)
    kind = f"LoRA of rank {recipe.lora.rank}, alpha {recipe.lora.alpha:g}" if recipe.lora else "full finetune"
    rows = [
        ("Model", f"{recipe.model.path} ({family.name}, {family.task})"),
        ("Helpers", str(recipe.model.helpers)),
        ("Guidance", f"{recipe.objective.guidance:g}, built in and kept" if recipe.objective.guided else None),
        ("Method", None if is_plain(method) else f"{name_of(method)}: {roles}"),
        ("Layout", f"{summary['layout']}, {train.precision}"),
        ("Context", context and f"{context.size} (auto): {context.reason}"),
        ("Attention", choices.attention and str(choices.attention)),
        ("Blocks", choices.blocks),
        ("Trainable", f"{summary['trainable_parameters']:,} of {summary['total_parameters']:,} parameters ({kind})"),
        ("", _trained_blocks(family, trained)),
        *(
            ("Bucket", f"{_bucket(**facts)}; {choices.checkpointing.describe(bucket)}")
            for bucket, facts in zip(buckets, summary["buckets"], strict=True)
        ),
        ("Sound", sound and sound.text),
        ("Held out", _held_out(held_out, len(survey.holdout))),
        ("Update", f"{counted(batches, 'micro-batch')}, with a mean of {per_update:.1f} samples in all"),
        ("", choices.batch),
        ("Steps", f"{train.steps:,}, {ceil(sampler.batches_per_epoch / batches):,} to an epoch"),
        ("Output", str(recipe.output_dir)),
    ]
    log.info("\n".join(f"{label:<10} {text}" for label, text in rows if text))
    if runtime.is_main:
        warn_about_data(cache, family)
        _warn_about_fillers(recipe, family, runtime, sampler)
    return summary


def _trained_blocks(family: Family, trained: MetaRole) -> str | None:
    blocks = family.numbered_blocks(trained.denoisers[0].model)
    numbers = [at for at, block in enumerate(blocks) if any(one.requires_grad for one in block.parameters())]
    return f"in blocks {spell_blocks(numbers)} of its {len(blocks)}" if numbers else None


def _bucket(frames: int, height: int, width: int, batch_size: int, samples: int, tokens: int) -> str:
    size = f"{frames} x {height} x {width}"
    return f"{size}: {counted(samples, 'sample')}, batch size {batch_size}, {counted(tokens, 'token')}"


def _held_out(paths: list[str], samples: int) -> str | None:
    more = f" and {len(paths) - _FILES_SHOWN:,} more, which summary.json names" if len(paths) > _FILES_SHOWN else ""
    return f"{counted(samples, 'sample')}: {', '.join(paths[:_FILES_SHOWN])}{more}" if paths else None


def warn_about_data(cache: Cache, family: Family) -> None:
    survey = cache.survey
    for skip in survey.skipped[:_FILES_SHOWN]:
        log.warning("Skipped %s: %s", skip.path, skip.reason)
    if len(survey.skipped) > _FILES_SHOWN:
        log.warning("%d more files were skipped; `finetune plan` lists them.", len(survey.skipped) - _FILES_SHOWN)
    sound = sound_summary(cache)
    for warning in survey.warnings + _caption_notices(cache, family) + (sound.warnings if sound else []):
        log.warning("%s", warning)


def _caption_notices(cache: Cache, family: Family) -> list[str]:
    """The cache remembers them, since finding them means tokenising every caption."""
    index, key = FileIndex(cache.folder, "caption-notices"), key_of(cache.name, family.text_length)
    if (notices := index.get(key)) is None:
        notices = caption_notices(cache.survey.distinct, family.tokens_cut)
        with suppress(UserError), index:  # a full cache serves even if it cannot be written
            index.put(key, notices)
    return notices


def _warn_about_fillers(recipe: Recipe, family: Family, runtime: Runtime, sampler: BatchSampler) -> None:
    layout = runtime.layout
    passes = [one.filler for together in planned_rounds(recipe, family, sampler, layout, 20) for one in together]
    if (idle := sum(passes) / len(passes)) >= _MANY_FILLERS:
        log.warning(
            "%.0f%% of the passes are fillers, which train nothing. The result is the same, but a larger "
            "`train.batches_per_step` that %d data ranks divide would waste less.",
            *(100 * idle, layout.data_ranks),
        )
