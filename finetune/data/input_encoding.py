"""What the cache holds of a sample's attachments: its mask, pooled, and its inputs, encoded."""

from typing import TYPE_CHECKING

import numpy as np

from finetune.config.data import MASK
from finetune.core.communicator import Communicator
from finetune.core.geometry import Geometry
from finetune.data.attachments import Attached, decode_attachments, mask_weights, pool_mask
from finetune.data.cache import Cache
from finetune.data.encoding import Failures, PixelEncoder, Write
from finetune.data.progress import progress
from finetune.data.sample import Attachment, Sample

if TYPE_CHECKING:
    from finetune.core.batch import Tensors


def encode_attachments(
    encoder: PixelEncoder, attached: list[Attached], cache: Cache, write: Write, comm: Communicator
) -> Failures:
    failures, workers = {}, cache.survey.settings.workers
    with progress("Encoding masks and inputs", len(attached), comm) as bar:
        for (sample, attachment), pixels in decode_attachments(attached, cache.source_frames, workers):
            if isinstance(pixels, str):
                failures[sample.attachment_key(attachment)] = pixels
            else:
                encoded = _encode(sample, attachment, pixels, encoder, cache.survey.geometry)
                write(cache.attachment_entry(sample, attachment), encoded)
            bar.update()
    return failures


def _encode(
    sample: Sample, attachment: Attachment, pixels: np.ndarray, encoder: PixelEncoder, geometry: Geometry
) -> "Tensors":
    import torch

    if attachment.kind == "mask":
        return {MASK: torch.from_numpy(pool_mask(mask_weights(pixels), geometry))}
    # An image-to-video family is never shown a still. It gets the last frame held, whose latents are dropped.
    if len(pixels) < geometry.min_frames:
        pixels = pixels.take(range(geometry.min_frames), axis=0, mode="clip")
    encoded = encoder.encode(pixels, f"the {attachment.name} of {sample.path}", sample)
    frames, _, _ = geometry.latent_size(attachment.cut.size)
    return {name: encoded[name][:, :frames] for name in ("mean", "std")}
