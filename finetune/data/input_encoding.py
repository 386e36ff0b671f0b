"""What the cache holds of a sample's attachments: its mask, pooled, and its inputs, as the family encodes them."""

from typing import TYPE_CHECKING

import numpy as np

from finetune.config.data import MASK
from finetune.core.communicator import Communicator
from finetune.data.attachments import Attached, decode_attachments, mask_weights, pool_mask
from finetune.data.cache import Cache
from finetune.data.encoding import Failures, PixelEncoder, Write
from finetune.data.progress import progress
from finetune.data.sample import Attachment, Sample

if TYPE_CHECKING:
    from finetune.core.batch import Tensors
    from finetune.families.base import Family


def encode_attachments(
    family: "Family", encoder: PixelEncoder, attached: list[Attached], cache: Cache, write: Write, comm: Communicator
) -> Failures:
    failures: Failures = {}
    workers = cache.survey.settings.workers
    with progress("Encoding masks and inputs", len(attached), comm) as bar:
        for (sample, attachment), own in decode_attachments(attached, cache.source_frames, workers):
            # What an input reads is decoded only in its turn, so that few clips are in memory at once.
            others = [(sample, other) for other in cache.read_with(sample, attachment)]
            decoded = [((sample, attachment), own), *decode_attachments(others, cache.source_frames, workers)]
            pixels = {one.name: frames for (_, one), frames in decoded if not isinstance(frames, str)}
            if len(pixels) < len(decoded):
                failures |= {_blamed(*pair): reason for pair, reason in decoded if isinstance(reason, str)}
            else:
                write(cache.attachment_entry(sample, attachment), _encode(family, encoder, sample, attachment, pixels))
            bar.update()
    return failures


def _blamed(sample: Sample, attachment: Attachment) -> str:
    return sample.attachment_key(attachment) if attachment in sample.attachments else sample.pixel_key


def _encode(
    family: "Family", encoder: PixelEncoder, sample: Sample, attachment: Attachment, pixels: dict[str, np.ndarray]
) -> "Tensors":
    import torch

    if attachment.kind == "mask":
        return {MASK: torch.from_numpy(pool_mask(mask_weights(pixels[MASK]), family.geometry))}
    with encoder.explaining(f"the {attachment.name} of {sample.path}", sample):
        scaled = {name: encoder.scaled(frames) for name, frames in pixels.items()}
        encoded = family.encode_input(lambda frames: encoder.load()(frames), attachment.name, scaled)
        return {name: tensor.cpu() for name, tensor in encoded.items()}
