from collections import Counter
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from finetune.config.objective import ChunkSettings
from finetune.core.geometry import Geometry
from finetune.data import Bucket
from finetune.engine.plan import build_update, share_out
from finetune.families.base import Denoiser
from finetune.objectives.chunks import chunks_of

GEOMETRY = Geometry(channels=4, time=4, space=8, patch=(1, 2, 2), frame_step=4, fps=16)
FAMILY = SimpleNamespace(geometry=GEOMETRY, takes_batches=True)
chunkings = st.none() | st.builds(ChunkSettings, frames=st.integers(1, 4), context=st.integers(0, 4))


def micro_batch(frames, width, count):
    return SimpleNamespace(bucket=Bucket(frames, 32, width, count), samples=tuple(object() for _ in range(count)))


updates = st.lists(
    st.builds(micro_batch, st.sampled_from([1, 9, 17, 33]), st.sampled_from([32, 64]), st.integers(1, 3)),
    min_size=1,
    max_size=9,
)


@given(updates, chunkings, st.integers(1, 6), st.sampled_from([1, 2, 8]))
def test_ranks_make_equal_forward_counts_and_score_every_frame_once(batches, chunks, ranks, group_size):
    plan = build_update(1, batches, Denoiser(), "student", FAMILY)
    shares = share_out(plan.slots, chunks, ranks, group_size)

    assert len({tuple(map(len, share)) for share in shares}) == 1
    passes = [one for share in shares for group in share for one in group]
    scored = Counter(
        (position, frame)
        for one in passes
        if not one.filler
        for position in one.slot.positions
        for frame in range(one.chunk.scored, one.chunk.stop)
    )
    lengths = [(batch.bucket.frames + 3) // 4 for batch in batches for _ in batch.samples]
    assert scored == {(position, frame): 1 for position, length in enumerate(lengths) for frame in range(length)}
    assert max(map(len, shares[0])) <= group_size
    if group_size > 1:
        assert all(len({one.shape for group in groups for one in group}) == 1 for groups in zip(*shares, strict=True))
    else:
        assert sum(one.filler for one in passes) < ranks


@given(updates)
def test_truncation_cuts_to_the_shortest_clip_that_is_not_a_still(batches):
    plan = build_update(1, batches, Denoiser(), "student", FAMILY, truncate=True)
    frames = [batch.bucket.frames for batch in batches]
    shortest = min((count for count in frames if count > 1), default=1)
    assert [4 * slot.size[0] - 3 for slot in plan.slots] == [min(count, shortest) for count in frames]
    assert plan.frames_lost == sum(max(0, b.bucket.frames - shortest) * len(b.samples) for b in batches)


def test_a_chunk_sees_the_context_just_before_it():
    assert chunks_of(7, ChunkSettings(frames=2, context=3)) == [(0, 0, 2), (0, 2, 4), (1, 4, 6), (3, 6, 7)]
