"""Loss masks: which of their frames go with a sample, and their pooling to latent size."""

import numpy as np

from finetune.core.geometry import Geometry
from finetune.data.decoding import Frames, Request
from finetune.data.media.facts import NOISE_LEVEL
from finetune.data.sample import Sample


def mask_request(sample: Sample, source_frames: np.ndarray) -> Request:
    """The mask under the clip's own window, scaling and crop. `source_frames` numbers the frames that the clip gave.

    A mask with as many frames as its clip is matched frame for frame, since masking tools rarely keep timestamps.
    """
    assert sample.mask is not None
    clip, mask = sample.media.probe, sample.mask.probe
    media = sample.mask._replace(probe=mask._replace(width=clip.width, height=clip.height))
    return Request(
        media, sample.cut._replace(background=0), source_frames.tolist() if mask.frames == clip.frames else None
    )


def mask_weights(frames: Frames | str) -> np.ndarray | str:
    """A decoded mask as weights [F,H,W] from 0 to 1, or why its sample cannot be trained."""
    if isinstance(frames, str):
        return f"its mask cannot be used: {frames}"
    level = np.maximum(np.maximum(frames.pixels[..., 0], frames.pixels[..., 1]), frames.pixels[..., 2])
    if level.max() <= NOISE_LEVEL:
        return "its mask is empty within the window and the crop that would be trained"
    return np.where(level <= NOISE_LEVEL, 0, np.where(level >= 255 - NOISE_LEVEL, 255, level)).astype(np.float32) / 255


def pool_mask(weights: np.ndarray, geometry: Geometry) -> np.ndarray:
    """The mean over the pixels of each latent cell, [1,F,H,W]. The VAE gives the first frame a latent frame alone."""
    frames, height, width = geometry.latent_size((weights.shape[0], weights.shape[1], weights.shape[2]))
    cells = weights.reshape(-1, height, geometry.space, width, geometry.space).mean((2, 4))
    later = cells[1:].reshape(-1, geometry.time, height, width).mean(1)
    # A model that patches in time may repeat the first latent frame to fill a patch.
    return np.concatenate([cells[:1]] * (frames - len(later)) + [later])[None]
