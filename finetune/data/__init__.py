"""From users' files to micro-batches: survey them, cache their encodings, and plan the epochs.

Importing this package loads no torch, so that decoding workers start quickly.
"""

from finetune.data.cache import Cache
from finetune.data.encoding import build_cache
from finetune.data.planner import MicroBatch, Planner
from finetune.data.sample import Bucket, Sample, Skipped
from finetune.data.surveying import Survey, survey

__all__ = ["Bucket", "Cache", "MicroBatch", "Planner", "Sample", "Skipped", "Survey", "build_cache", "survey"]
