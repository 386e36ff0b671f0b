"""Pictures that a text encoder reads before the caption."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

FIRST_FRAME, LAST_FRAME = "first_frame", "last_frame"  # any other picture is named after its entry in `data.inputs`

PictureSets = tuple[tuple[str, ...], ...]  # each names pictures that are read together, in their order


@dataclass(frozen=True)
class Illustrated:
    """A caption, and the pictures that come before it."""

    caption: str
    key: str  # stands for the pictures
    pictures: tuple[np.ndarray, ...] = field(compare=False, repr=False)  # each uint8 [H,W,3]


Text = str | Illustrated


def illustrated(caption: str, pictures: Sequence[np.ndarray]) -> Text:
    """The caption with these pictures, which are known by their pixels."""
    if not pictures:
        return caption
    digest = xxhash.xxh3_128()
    for pixels in pictures:
        digest.update(str(pixels.shape).encode() + pixels.tobytes())
    return Illustrated(caption, digest.hexdigest(), tuple(pictures))
