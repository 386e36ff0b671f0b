"""Pictures of what the model will be given."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from finetune.core.communicator import Communicator
from finetune.core.files import atomic_file
from finetune.data.decoding import Request, decode
from finetune.data.masks import mask_request, mask_weights
from finetune.data.progress import progress
from finetune.data.sample import Sample
from finetune.data.sources.disk import PREVIEW_ENDING
from finetune.errors import UserError


class Previews(NamedTuple):
    frames: dict[str, Path]  # by pixel key: the VAE's input, side by side
    masks: dict[str, Path]  # by mask key: the same, dimmed where the loss does not count
    failures: dict[str, str]  # for `Survey.without`


def write_previews(samples: Sequence[Sample], folder: Path, workers: int | None) -> Previews:
    """One PNG for each sample, named after its file and its content, so that none replaces another file."""
    found = Previews({}, {}, {})
    distinct = list({sample.pixel_key: sample for sample in samples}.values())
    masked = list({sample.mask_key: sample for sample in samples if sample.mask}.values())
    numbers = {}
    with progress("Writing previews", len(distinct), Communicator()) as bar:
        for index, frames in decode([Request(sample.media, sample.cut) for sample in distinct], workers):
            key = distinct[index].pixel_key
            if isinstance(frames, str):
                found.failures[key] = frames
            else:
                numbers[key] = frames.source_frames
                found.frames[key] = _save(np.hstack(list(frames.pixels)), folder, distinct[index], key[:12])
            bar.update()
    masked = [sample for sample in masked if sample.pixel_key in numbers]
    for index, frames in decode([mask_request(sample, numbers[sample.pixel_key]) for sample in masked], workers):
        sample, key = masked[index], str(masked[index].mask_key)
        if isinstance(weights := mask_weights(frames), str):
            found.failures[key] = weights
        else:
            with Image.open(found.frames[sample.pixel_key]) as strip:
                dimmed = np.asarray(strip) * (0.2 + 0.8 * np.hstack(list(weights))[..., None])
            found.masks[key] = _save(dimmed.round().astype(np.uint8), folder, sample, f"{key[:12]}-masked")
    return found


def _save(strip: np.ndarray, folder: Path, sample: Sample, tag: str) -> Path:
    name = re.sub(r"[^\w.-]+", "_", re.split(r"[/\\]", sample.path)[-1])[-50:].lstrip(".")
    path = folder.absolute() / f"{name}-{sample.cut.start:07.2f}s-{tag}{PREVIEW_ENDING}"
    try:
        with atomic_file(path) as partial:
            Image.fromarray(strip).save(partial, compress_level=1)
    except OSError as error:
        raise UserError(f"The previews cannot be written to {folder}: {error.strerror}. Name another folder.") from None
    return path
