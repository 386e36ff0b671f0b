from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from finetune.data import BatchSampler, Bucket, Sample
from finetune.data.media.facts import Cut, Location, Media, Probe
from finetune.engine.plan import Slot, share_out


def samples_for(shapes):
    """Each shape is a length, a batch size and a number of samples."""
    samples = []
    for width, (frames, batch_size, count) in enumerate(shapes, start=1):
        bucket = Bucket(frames, 16, 16 * width, batch_size)
        for name in (f"{width}-{index}" for index in range(count)):
            media = Media(Location(name), "", name, Probe(16, 16))
            cut = Cut(0, 16, *bucket.size)
            samples.append(Sample(path=name, captions=("",), bucket=bucket, media=media, cut=cut, source=""))
    return samples


def paths(batches):
    return [sample.path for batch in batches for sample in batch.samples]


shapes = st.lists(st.tuples(st.sampled_from([1, 5, 9]), st.integers(1, 5), st.integers(1, 12)), min_size=1, max_size=5)
seeds, groups = st.integers(0, 2**63), st.integers(1, 5)


@given(shapes, seeds, groups, st.integers(0, 10**6))
def test_an_epoch_holds_each_sample_once_in_batches_of_one_bucket(shapes, seed, group, epoch):
    samples = samples_for(shapes)
    sampler = BatchSampler(samples, seed, group)
    batches = sampler.batches(epoch * sampler.batches_per_epoch, sampler.batches_per_epoch)
    assert Counter(paths(batches)) == Counter(sample.path for sample in samples)
    assert all({sample.bucket for sample in batch.samples} == {batch.bucket} for batch in batches)
    assert all(len(batch.samples) <= batch.bucket.batch_size for batch in batches)
    short = [batch.bucket for batch in batches if len(batch.samples) < batch.bucket.batch_size]
    assert len(short) == len(set(short))


@given(shapes, seeds, groups, st.integers(0, 40), st.integers(0, 40), st.randoms())
def test_the_stream_depends_on_neither_the_way_it_is_read_nor_the_order_of_files(
    shapes, seed, group, start, count, random
):
    samples = samples_for(shapes)
    whole = BatchSampler(samples, seed, group).batches(0, start + count, first_epoch=3)
    assert BatchSampler(random.sample(samples, len(samples)), seed, group).batches(start, count, 3) == whole[start:]


@given(shapes, seeds, st.integers(1, 6), st.integers(1, 5))
def test_ranks_run_equally_many_passes_and_together_see_each_sample_once(shapes, seed, per_step, ranks):
    samples = samples_for(shapes)
    sampler, seen = BatchSampler(samples, seed), Counter()
    for step in range(sampler.batches_per_epoch):
        slots = [Slot(batch.samples, (), batch.bucket.size) for batch in sampler.batches(step * per_step, per_step)]
        shares = [[one for group in share for one in group] for share in share_out(slots, None, ranks)]
        assert len({len(share) for share in shares}) == 1
        seen.update(paths(one.slot for share in shares for one in share if not one.filler))
    assert seen == {sample.path: per_step for sample in samples}


def test_epochs_and_seeds_differ_and_first_epoch_renumbers():
    samples = samples_for([(5, 1, 20)])
    first, second = BatchSampler(samples, 0).batches(0, 20), BatchSampler(samples, 0).batches(20, 20)
    assert first != second and first != BatchSampler(samples, 1).batches(0, 20)
    assert BatchSampler(samples, 0).batches(0, 20, first_epoch=1) == second


def test_the_order_is_the_same_in_every_release():
    assert " ".join(paths(BatchSampler(samples_for([(5, 2, 3), (9, 1, 2)]), 7).batches(0, 4))) == "1-1 2-1 2-0 1-0 1-2"


def test_a_late_start_arranges_one_epoch(monkeypatch):
    arranged = []
    monkeypatch.setattr(
        BatchSampler, "_arrange", lambda *a, real=BatchSampler._arrange: arranged.append(a[1]) or real(*a)
    )
    BatchSampler(samples_for([(5, 1, 10)]), 0).batches(10**7, 4)
    assert arranged == [10**6]


def test_groups_hold_like_lengths():
    samples = samples_for([(5, 1, 50), (9, 1, 51)])

    def mixed_steps(group):
        sampler = BatchSampler(samples, 0, group)
        return sum(len({batch.bucket for batch in sampler.batches(4 * step, 4)}) > 1 for step in range(101))

    assert mixed_steps(4) <= 8 < 50 < mixed_steps(1)


def test_threads_may_share_a_planner():
    samples = samples_for([(5, 2, 30)])
    sampler = BatchSampler(samples, 0)
    with ThreadPoolExecutor(4) as pool:
        pieces = list(pool.map(lambda start: sampler.batches(start, 7), range(0, 700, 7)))
    assert [batch for piece in pieces for batch in piece] == BatchSampler(samples, 0).batches(0, 700)
