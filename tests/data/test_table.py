"""The sample table gives back what was put in, and the order of a run is that of plain lists."""

from dataclasses import replace

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune.data import BatchSampler, Bucket, Sample, Skipped, table
from finetune.data.cutting import Item
from finetune.data.media.facts import Crop, Cut, Location, Media, Probe
from finetune.data.plain_json import from_json
from finetune.data.sample import Attachment, SourceOptions
from finetune.data.sources.record import Extra
from finetune.data.table import Samples, Table, store_table, table_bytes


def sample(name, content, bucket):
    media = Media(Location(name), "", str(content), Probe(16, 16))
    return Sample(path=name, captions=("",), bucket=bucket, media=media, cut=Cut(0, 16, *bucket.size), source="")


@pytest.mark.parametrize("mapped", [False, True])
def test_every_field_comes_back_exactly(tmp_path, monkeypatch, mapped):
    if mapped:
        monkeypatch.setattr(table, "_SMALL", 0)
    plain = sample("a", 1, Bucket(1, 16, 16))
    media = Media(Location("caf\udce9.tar", 512, 9), "1 2 3 ", "ab", Probe(8, 8, 3, 0.1, 1 / 3, "PQ"), Crop(1, 2, 3, 4))
    rich = replace(
        plain,
        captions=("狐 \N{FOX FACE}\n", '"'),
        media=media,
        cut=Cut(0.0, 16.0, 1, 16, 16, 255),
        attachments=(Attachment("reference", "free", media, plain.cut, True),),
        extras=(Extra("speed", (), 2), Extra("actions", (3, 2), "digest")),
        options=SourceOptions("preserve", 0.5, 0.0),
    )
    items, skipped = [Item((plain, rich), 3, 1.5, ("a notice",)), Item((rich,), 1, 0.0)], [Skipped("b", "why")]
    stored = Table(store_table(table_bytes(items, skipped), tmp_path))
    assert repr((stored.items(), stored.skipped())) == repr((items, skipped))  # which tells 0 from 0.0


def test_a_field_that_could_not_come_back_is_refused():
    with pytest.raises(TypeError, match="cannot be restored"):
        from_json(tuple[set[str], ...], "[]")


def epoch_of_lists(samples, seed, epoch, group, lead, cost):
    bits = np.random.PCG64([seed, epoch])

    def mixed(values):
        return [values[index] for index in np.argsort(bits.random_raw(len(values)), kind="stable")]

    batches = []
    for bucket in sorted({one.bucket for one in samples}):
        held = mixed([one for one in samples if one.bucket == bucket])
        batches += [held[at : at + bucket.batch_size] for at in range(0, len(held), bucket.batch_size)]
    batches = mixed(batches)
    if group > 1:
        end = lead + max(0, len(batches) - lead) // group * group
        alike = sorted(batches[lead:end], key=lambda b: cost(b[0].bucket.size) * len(b) if cost else b[0].bucket.frames)
        groups = mixed([alike[at : at + group] for at in range(0, len(alike), group)])
        batches[lead:end] = [batch for one in groups for batch in one]
    return batches


buckets = st.builds(Bucket, st.sampled_from([1, 5, 9]), st.just(16), st.sampled_from([16, 32]), st.integers(1, 3))
files = st.lists(st.tuples(st.integers(0, 11), buckets, st.integers(0, 3)), min_size=1, max_size=25)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(files.filter(lambda files: files[0][2]), st.integers(0, 2**63), st.integers(1, 4), st.sampled_from([None, sum]))
def test_the_stream_and_the_fingerprint_are_those_of_plain_lists(files, seed, group, cost):
    """Some files are copies of others, some are repeated, and some are left out."""
    distinct = [sample(f"file {number}", content, bucket) for number, (content, bucket, _) in enumerate(files)]
    rows = np.arange(len(files)).repeat([repeats for *_, repeats in files])
    samples = Samples(Samples.of(distinct).table, rows)
    ordered = sorted((distinct[row] for row in rows), key=lambda one: one.sort_key)
    assert samples.fingerprint == xxhash.xxh3_128_hexdigest("".join(one.fingerprint for one in ordered).encode())

    sampler, expected = BatchSampler(samples, seed, group, cost), []
    for epoch in range(3):
        expected += epoch_of_lists(ordered, seed, epoch, group, -len(expected) % group, cost)
    assert [list(batch.samples) for batch in sampler.batches(0, 3 * sampler.batches_per_epoch)] == expected
