"""Samples that have shapes and no files."""

from types import SimpleNamespace

from finetune.data import Sample
from finetune.data.media.facts import Cut, Location, Media, Probe
from finetune.data.table import Samples


def survey_of(buckets, **fields):
    """As much of a survey as sizing a run needs: one sample in each bucket."""
    common = {"path": "", "captions": ("",), "media": Media(Location(""), "", "0", Probe(16, 16)), "source": ""}
    samples = Samples.of(Sample(bucket=b, cut=Cut(0.0, 16.0, *b.size), **common, **fields) for b in buckets)
    return SimpleNamespace(samples=samples, holdout=Samples.of([]))
