"""Pictures of what the model will be given."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from finetune.core.communicator import Communicator
from finetune.core.files import atomic_file
from finetune.data.attachments import decode_attachments, mask_weights
from finetune.data.decoding import Request, decode
from finetune.data.progress import progress
from finetune.data.sample import Sample
from finetune.data.sources.disk import PREVIEW_ENDING
from finetune.errors import UserError


class Previews(NamedTuple):
    """Both go by the keys in `Sample.keys`."""

    files: dict[str, Path]
    failures: dict[str, str]  # for `Survey.without`


def write_previews(
    samples: Sequence[Sample], folder: Path, workers: int | None, show: Callable[[str, np.ndarray, float], None]
) -> Previews:
    """A PNG for each sample and each attachment: the VAE's input, side by side. A mask dims what it leaves out.

    They are named after the sample's file and their content, so that none replaces another file. `show` gets the same
    frames, with their key and their rate.
    """
    found = Previews({}, {})
    distinct = list({sample.pixel_key: sample for sample in samples if not sample.is_prompt}.values())
    numbers = {}
    with progress("Writing previews", len(distinct), Communicator()) as bar:
        for index, frames in decode([Request(sample.media, sample.cut) for sample in distinct], workers):
            key = distinct[index].pixel_key
            if isinstance(frames, str):
                found.failures[key] = frames
            else:
                numbers[key] = frames.source_frames
                found.files[key] = _save(np.hstack(list(frames.pixels)), folder, distinct[index], key[:12])
                show(key, frames.pixels, distinct[index].cut.fps)
            bar.update()
    decoded = (sample for sample in samples if sample.pixel_key in numbers)
    attached = list({s.attachment_key(one): (s, one) for s in decoded for one in s.attachments}.values())
    with progress("Writing previews of masks and inputs", len(attached), Communicator()) as bar:
        for (sample, attachment), pixels in decode_attachments(attached, lambda s: numbers[s.pixel_key], workers):
            key = sample.attachment_key(attachment)
            if isinstance(pixels, str):
                found.failures[key] = pixels
            elif attachment.kind == "mask":
                strip = _dimmed(found.files[sample.pixel_key], mask_weights(pixels))
                found.files[key] = _save(strip, folder, sample, f"{key[:12]}-masked")
                show(key, np.stack(np.hsplit(strip, len(pixels))), attachment.cut.fps)
            else:
                found.files[key] = _save(np.hstack(list(pixels)), folder, sample, f"{key[:12]}-{attachment.name}")
                show(key, pixels, attachment.cut.fps)
            bar.update()
    return found


def _dimmed(preview: Path, weights: np.ndarray) -> np.ndarray:
    with Image.open(preview) as strip:
        dimmed = np.asarray(strip) * (0.2 + 0.8 * np.hstack(list(weights))[..., None])
    return dimmed.round().astype(np.uint8)


def _save(strip: np.ndarray, folder: Path, sample: Sample, tag: str) -> Path:
    name = re.sub(r"[^\w.-]+", "_", re.split(r"[/\\]", sample.path)[-1])[-50:].lstrip(".")
    path = folder.absolute() / f"{name}-{sample.cut.start:07.2f}s-{tag}{PREVIEW_ENDING}"
    try:
        with atomic_file(path) as partial:
            Image.fromarray(strip).save(partial, compress_level=1)
    except OSError as error:
        raise UserError(f"The previews cannot be written to {folder}: {error.strerror}. Name another folder.") from None
    return path
