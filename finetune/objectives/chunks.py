"""`objective.chunks`: a clip as several forward passes."""

from typing import NamedTuple

from finetune.config.objective import ChunkSettings
from finetune.core.geometry import Geometry, Size


class Chunk(NamedTuple):
    """The latent frames of one forward pass. Those from `start` up to `scored` are context."""

    start: int
    scored: int
    stop: int

    def pixels(self, geometry: Geometry) -> slice:
        """Its frames among those of the clip. Its first latent frame stands for one pixel frame, as a clip's does."""
        return slice(self.start * geometry.time, geometry.pixel_frames(self.stop))


def chunks_of(frames: int, chunks: ChunkSettings | None) -> list[Chunk]:
    if chunks is None:
        return [Chunk(0, 0, frames)]
    starts = range(0, frames, chunks.frames)
    return [Chunk(max(0, start - chunks.context), start, min(frames, start + chunks.frames)) for start in starts]


def tokens_for_shift(latent_size: Size, geometry: Geometry, chunks: ChunkSettings | None) -> int:
    """The length that a sample's shift goes by: that of a whole chunk with its context, if the sample is as long."""
    frames, height, width = latent_size
    if chunks:
        frames = min(frames, chunks.frames + chunks.context)
    return geometry.tokens((frames, height, width))
