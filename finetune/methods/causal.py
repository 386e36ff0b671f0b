"""`objective.causal`: a clip as one causal pass, and a video as a rollout of blocks.

Sampling and self-forcing both make their videos with `roll_out`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from finetune.config.objective import CausalSettings
from finetune.core.batch import Batch
from finetune.core.causal import Causal, KVCache
from finetune.families.base import Family

Predict = Callable[[Batch], Tensor]


def causal_batch(batch: Batch, settings: CausalSettings, family: Family) -> Batch:
    """A whole clip, ready for one pass. With teacher forcing, clean copies of all blocks but the last go first."""
    frames = batch.noisy.shape[2]
    clean = (frames - 1) // settings.frames * settings.frames if settings.forcing == "teacher" else 0
    causal = Causal(frames=settings.frames, context=settings.context, clean=clean)
    if not clean:
        return replace(batch, causal=causal)
    both = take_frames(batch, [*range(clean), *range(frames)], family)
    copies = torch.arange(clean + frames, device=batch.given.device) < clean
    return replace(
        both,
        noisy=torch.cat([batch.clean[:, :, :clean], batch.noisy], dim=2),
        levels=both.levels.masked_fill(copies, 0.0),
        given=both.given | copies,
        mask=both.mask.masked_fill(copies[:, None, None], 0.0),
        causal=causal,
    )


def plain_batch(batch: Batch, family: Family) -> Batch:
    """Undo `causal_batch`, for a model that sees the whole clip at once."""
    if batch.causal and batch.causal.clean:
        batch = replace(take_frames(batch, range(batch.causal.clean, batch.noisy.shape[2]), family), start=batch.start)
    return replace(batch, causal=None)


def take_frames(batch: Batch, frames: Sequence[int], family: Family) -> Batch:
    free = [name for name, spec in family.streams.items() if not spec.aligned]
    return batch.take(frames, family.geometry.time, free)


@torch.no_grad()
def roll_out(
    video: Batch,
    settings: CausalSettings,
    family: Family,
    predictors: Sequence[Predict],
    denoise: Callable[[Batch, Sequence[Predict]], Tensor],
    device: torch.device,
) -> Iterator[Tensor]:
    """The clean latents of each block in turn, [B,C,F,H,W].

    Args:
        video: its noise, its given frames and its conditions. Only one block of it is on the `device` at a time.
        predictors: forward passes, such as with the prompt and with the negative one. Each gets a KV cache.
        denoise: makes a block's clean latents, with predictors that see the blocks before it.
    """
    frames = video.noise.shape[2]
    caches = [Causal(frames=settings.frames, context=settings.context, cache=KVCache()) for _ in predictors]
    cached = [partial(_with_cache, *pair) for pair in zip(predictors, caches, strict=True)]
    for start in range(0, frames, settings.frames):
        stop = min(frames, start + settings.frames)
        block = take_frames(video, range(start, stop), family).to(device)
        clean = denoise(block, cached)
        yield clean
        if stop < frames and settings.context != 0:
            # As teacher forcing shows a finished block.
            levels, given = torch.zeros_like(block.levels), torch.ones_like(block.given)
            finished = replace(block, clean=clean, noisy=clean, levels=levels, given=given, mask=0 * block.mask)
            for predict, causal in zip(predictors, caches, strict=True):
                predict(replace(finished, causal=replace(causal, commit=True)))


def passes_per_block(steps: int, settings: CausalSettings) -> int:
    """What one more block adds to `roll_out`, for each predictor: its steps, and a pass that fills the cache."""
    return steps + (settings.context != 0)


def _with_cache(predict: Predict, causal: Causal, block: Batch) -> Tensor:
    return predict(replace(block, causal=causal))
