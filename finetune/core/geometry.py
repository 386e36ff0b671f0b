"""How pixels become latents and tokens, and so which sizes a model can take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

Size = tuple[int, int, int]  # frames, height, width


@dataclass(frozen=True, kw_only=True)
class Native:
    """The only sizes that a model's makers support. It runs at others, but its videos fall apart there."""

    sizes: tuple[tuple[int, int], ...]  # heights and widths: the buckets of `data.resolution: native`
    lengths: Sequence[int]  # of clips, in frames
    described: str  # both, for a message
    between: tuple[tuple[int, int], ...] = ()  # more heights and widths, which are supported but get no bucket

    def holds(self, size: Size) -> bool:
        frames, height, width = size
        return (height, width) in self.sizes + self.between and (frames == 1 or frames in self.lengths)


@dataclass(frozen=True, kw_only=True)
class Geometry:
    channels: int  # of a latent
    time: int  # pixel frames per latent frame, after the first
    space: int  # pixels per latent cell, along each side
    patch: Size  # latent cells per token
    frame_step: int  # between valid lengths, which are frame_step * k + 1 unless a subclass says otherwise
    fps: float
    min_frames: int = 1  # above 1 where stills make no sense, as in image-to-video
    max_frames: int | None = None  # 1 for an image model
    side_step: int = 1  # a frame's height and width, in tokens, are multiples of this
    max_side: int | None = None  # pixels, where positions come from a table
    fixed_size: tuple[int, int] | None = None  # height and width, where positions are learned
    native: Native | None = None  # None: the model works at any size that it takes

    @property
    def multiple(self) -> tuple[int, int]:
        """What height and width must be multiples of."""
        step = self.space * self.side_step
        return step * self.patch[1], step * self.patch[2]

    def with_native(self, native: Native) -> Self:
        """A copy that keeps to the makers' sizes. A checkpoint that can take none of them is not their model."""
        frames = self.longest_length(max(native.lengths))
        sizes = tuple(size for size in native.sizes if self.problem((frames, *size)) is None)
        return replace(self, native=replace(native, sizes=sizes)) if sizes else self

    def latent_size(self, size: Size) -> Size:
        frames, height, width = size
        return (frames - 1) // self.time + 1, height // self.space, width // self.space

    def latent_frame(self, frame: int) -> int:
        """The latent frame that holds this pixel frame. The first holds one, and each later one holds `time`."""
        return ceil(frame / self.time)

    def pixel_frames(self, latent_frames: int) -> int:
        """How many frames the first `latent_frames` latent frames hold."""
        return (latent_frames - 1) * self.time + 1

    def free_size(self, own: Size, clip: Size) -> Size:
        """The size at which a free input is encoded beside a clip."""
        return self.longest_length(min(own[0], clip[0])), clip[1], clip[2]

    def tokens(self, latent_size: Size) -> int:
        frames, height, width = latent_size
        return ceil(frames / self.patch[0]) * (height // self.patch[1]) * (width // self.patch[2])

    def longest_length(self, frames: int) -> int:
        """The longest valid length that `frames` frames fill. It may be below `min_frames`."""
        frames = min(frames, self.max_frames or frames)
        return (frames - 1) // self.frame_step * self.frame_step + 1

    def problem(self, size: Size) -> str | None:
        """Why the model cannot take this size in pixels, with the nearest that it can; None if it can."""
        frames, height, width = size
        if frames < self.min_frames:
            return f"this model and task need clips of at least {self.min_frames} frames"
        if self.max_frames is not None and frames > self.max_frames:
            return f"frames must be at most {self.max_frames}"
        if (lower := self.longest_length(frames)) != frames:
            return f"frames must be {self._valid_lengths(lower)}"
        if self.fixed_size and (height, width) != self.fixed_size:
            return f"this model takes only height {self.fixed_size[0]} and width {self.fixed_size[1]}"
        for name, value, step in zip(("height", "width"), (height, width), self.multiple, strict=True):
            if value % step:
                return f"{name} must be a multiple of {step}, such as {max(1, round(value / step)) * step}"
            if self.max_side is not None and value > self.max_side:
                return f"{name} must be at most {self.max_side}"
        return None

    def _valid_lengths(self, lower: int) -> str:
        return f"{self.frame_step}k+1, such as {lower} or {lower + self.frame_step}"
