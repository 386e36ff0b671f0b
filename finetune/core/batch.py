"""What one forward pass is given."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from finetune.core.audio import AUDIO
from finetune.core.causal import Causal

Tensors = dict[str, Tensor]

VIDEO = "video"  # the name of a batch's own stream
KEYFRAMES = "keyframes"  # a condition, [B,F] bool, where the family `appends_keyframes`: the latent frames that get one


@dataclass(frozen=True, kw_only=True)
class StreamSpec:
    """How a family or a method takes one of `data.inputs`."""

    aligned: bool = True  # whether it is cut with the clip, as a control video is and a reference picture is not
    scored: bool = False  # whether it is noised and predicted beside the video. Otherwise it is a clean condition.
    shift: float = 1.0  # of a scored stream's noise levels, on top of the video's
    optional: bool = False  # whether a recipe may leave it out. Once it is declared, every sample needs it.
    letterbox: bool = False  # whether a free input is one still, fitted whole inside the clip's size on white
    downscale: int = 1  # how many times smaller than the clip's `Family.encode_input` makes its height and width
    reads: tuple[str, ...] = ()  # other inputs, or "video", whose pixels `Family.encode_input` needs for it


@dataclass(frozen=True, kw_only=True)
class Stream:
    """Latents of one shape, noised. A still has F = 1. Latents and levels are fp32."""

    clean: Tensor  # [B,C,F,H,W], normalised latents
    noise: Tensor  # [B,C,F,H,W]
    noisy: Tensor  # [B,C,F,H,W], scaled as the denoiser takes it
    target: Tensor  # [B,C,F,H,W]
    levels: Tensor  # [B,F], from 0 (clean) to 1 (noise)
    given: Tensor  # [B,F] bool: frames that are context, and are not scored
    mask: Tensor  # [B,1,F,H,W]: how much each element counts in the loss

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `change` applied to every tensor."""

        def visit(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: visit(item) for name, item in value.items()}
            if isinstance(value, Stream):
                return value.map(change)
            return change(value) if isinstance(value, Tensor) else value

        return replace(self, **{item.name: visit(getattr(self, item.name)) for item in fields(self)})

    def _at(self, frames: list[int]) -> Self:
        latents = {name: getattr(self, name)[:, :, frames] for name in ("clean", "noise", "noisy", "target", "mask")}
        return replace(self, **latents, levels=self.levels[:, frames], given=self.given[:, frames])

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=tensor.is_pinned()))


@dataclass(frozen=True, kw_only=True)
class Batch(Stream):
    """The video's stream, and all that goes with it."""

    per_frame: bool = False  # whether this run's levels can differ between a sample's frames
    conditions: Tensors = field(default_factory=dict)  # the family's own, each [B,...]
    extras: Tensors = field(default_factory=dict)  # the user's columns: [B] or [B,pixel frames,...]
    streams: dict[str, Stream] = field(default_factory=dict)  # `data.inputs`. A condition has level 0 and mask 0.
    # With the stream `audio`: which samples have no sound. Their part of it has mask 0, and the video must not hear it.
    silent: tuple[bool, ...] = ()
    start: int = 0  # the place of its first latent frame in the clip: above 0 in a later chunk
    causal: Causal | None = None  # with `objective.causal`: which frames see which
    # A batch's first latent frame has one row in `extras`. Where it is not its clip's first, these are its others.
    earlier_extras: Tensors = field(default_factory=dict)

    def by_latent_frame(self, extra: str, time: int) -> Tensor:
        """A per-frame extra as [B,F,time,...], where `time` is the geometry's. A clip's first row fills its frame."""
        rows = self.extras[extra]
        earlier = self.earlier_extras.get(extra)
        if earlier is None:
            earlier = rows[:, :1].repeat_interleave(time - 1, dim=1)
        return torch.cat([earlier, rows], dim=1).unflatten(1, (-1, time))

    def take(self, frames: Sequence[int], time: int, free: Collection[str] = ()) -> "Batch":
        """These latent frames in this order, with their extras and their part of each stream that is not `free`.

        Sound has a rate of its own, and stays whole.
        """
        index, free = list(frames), {*free, AUDIO} if self.silent else free
        rows = {
            name: self.by_latent_frame(name, time)[:, index].flatten(1, 2)
            for name, one in self.extras.items()
            if one.ndim > 1
        }
        return replace(
            self._at(index),
            streams={name: stream if name in free else stream._at(index) for name, stream in self.streams.items()},
            extras=self.extras | {name: one[:, time - 1 :] for name, one in rows.items()},
            earlier_extras={name: one[:, : time - 1] for name, one in rows.items()},
            start=self.start + index[0],
        )
