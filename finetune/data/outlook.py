"""What a survey will cost and lose once it meets a model, as far as that is known without its weights."""

import os
import shutil
from collections import Counter
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from finetune.data.concerns import naming
from finetune.data.surveying import Survey

if TYPE_CHECKING:
    from finetune.families.base import Family

_CAPTIONS_MEASURED = 500


class Footage(NamedTuple):
    used: float  # seconds
    offered: float


class Space(NamedTuple):
    needed: int  # bytes, for the whole cache
    taken: int  # by the entries in its folder now
    free: int


def footage(survey: Survey) -> Footage:
    used = (
        min(item.seconds, sum(sample.cut.frames / sample.cut.fps for sample in item.samples if sample.cut.fps))
        for item in survey.items
    )
    return Footage(sum(used), sum(item.seconds for item in survey.items))


def cache_space(survey: Survey, family: "Family") -> Space:
    geometry, folder = survey.geometry, survey.cache_dir
    buckets = Counter({(s.media.digest, s.cut): s.bucket for s in survey.distinct}.values())
    cells = sum(prod(geometry.latent_size(bucket.size)) * count for bucket, count in buckets.items())
    # The posterior's mean and deviation in fp32; image-to-video keeps about one more latent as its condition.
    media = cells * geometry.channels * 4 * (3 if family.task == "i2v" else 2)
    inputs = {s.attachment_key(one): one.cut.size for s in survey.distinct for one in s.inputs}
    media += sum(prod(geometry.latent_size(size)) for size in inputs.values()) * geometry.channels * 4 * 2
    captions = sorted({"", *(caption for sample in survey.distinct for caption in sample.captions)}, key=len)
    measured = captions[:: max(1, len(captions) // _CAPTIONS_MEASURED)]
    text = sum(map(family.text_bytes, measured)) * len(captions) // len(measured)
    shards = [shard for kind in ("media", "inputs", "text") for shard in folder.glob(f"{kind}/??")]
    taken = sum(entry.stat().st_size for shard in shards for entry in os.scandir(shard) if entry.name[0] != ".")
    existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    return Space(media + text, taken, shutil.disk_usage(existing).free)


def cut_captions(survey: Survey, family: "Family") -> list[str]:
    """A warning about the captions whose end the text encoder never sees, if there are any."""
    captions = {caption for sample in survey.distinct for caption in sample.captions}
    lost = {caption: count for caption in captions if (count := family.tokens_cut(caption))}
    paths = (sample.path for sample in survey.distinct if any(caption in lost for caption in sample.captions))
    return naming(paths, f"the tokenizer cuts the caption, by up to {max(lost.values(), default=0):,} tokens")
