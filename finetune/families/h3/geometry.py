"""H3's VAE, which encodes a clip in separate groups of frames."""

from dataclasses import dataclass
from math import ceil

from finetune.core.geometry import Geometry, Size

_WIDEST = 4  # the ratio of a reference's sides, beyond which the stock pipeline refuses it


@dataclass(frozen=True, kw_only=True)
class GroupedFrames(Geometry):
    """Each group of 17 frames becomes five latent frames, of 1, 4, 4, 4 and 4. A clip ends two into its last group.

    So 17k+5 frames give 5k+2 latent frames, and a still gives one. `frame_step` is the length of a group.
    """

    tail: int  # frames in a clip's last group
    reference_edge: int | None = None  # pixels along the shorter side of a reference, which keeps its own shape

    @property
    def shortest_decoded(self) -> int:
        """The decoder needs a whole group."""
        return self.frame_step + self.tail

    def latent_size(self, size: Size) -> Size:
        frames, height, width = size
        return self.latent_frame(frames - 1) + 1, height // self.space, width // self.space

    def latent_frame(self, frame: int) -> int:
        groups, within = divmod(frame, self.frame_step)
        return groups * self._latents_per_group + ceil(within / self.time)

    def pixel_frames(self, latent_frames: int) -> int:
        groups, within = divmod(latent_frames - 1, self._latents_per_group)
        return groups * self.frame_step + within * self.time + 1

    def longest_length(self, frames: int) -> int:
        frames = min(frames, self.max_frames or frames)
        return frames - (frames - self.tail) % self.frame_step if frames >= self.tail else min(frames, 1)

    def free_size(self, own: Size, clip: Size) -> Size:
        if self.reference_edge is None:
            return super().free_size(own, clip)
        scale = self.reference_edge / min(own[1:])
        sides = (min(side * scale, _WIDEST * self.reference_edge) for side in own[1:])
        height, width = (round(side / step) * step for side, step in zip(sides, self.multiple, strict=True))
        return 1, height, width

    @property
    def _latents_per_group(self) -> int:
        return ceil(self.frame_step / self.time)

    def _valid_lengths(self, lower: int) -> str:
        higher = lower + self.frame_step if lower > 1 else self.tail
        return f"{self.frame_step}k+{self.tail}, such as {lower} or {higher}"
