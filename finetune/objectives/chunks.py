"""`objective.chunks`: a clip as several forward passes."""

from typing import NamedTuple

from finetune.config.objective import ChunkSettings


class Chunk(NamedTuple):
    """The latent frames of one forward pass. Those from `start` up to `scored` are context."""

    start: int
    scored: int
    stop: int


def chunks_of(frames: int, chunks: ChunkSettings | None) -> list[Chunk]:
    if chunks is None:
        return [Chunk(0, 0, frames)]
    starts = range(0, frames, chunks.frames)
    return [Chunk(max(0, start - chunks.context), start, min(frames, start + chunks.frames)) for start in starts]
