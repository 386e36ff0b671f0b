"""From users' files to micro-batches: survey them, cache their encodings, and order the epochs.

Importing this package loads no torch, so that decoding workers start quickly.
"""

from finetune.data.cache import Cache, CachedSample
from finetune.data.filling import build_cache, open_cache
from finetune.data.sample import Bucket, Sample, Skipped
from finetune.data.sampler import BatchSampler, MicroBatch
from finetune.data.surveying import Survey, survey

__all__ = [
    "BatchSampler",
    "Bucket",
    "Cache",
    "CachedSample",
    "MicroBatch",
    "Sample",
    "Skipped",
    "Survey",
    "build_cache",
    "open_cache",
    "survey",
]
