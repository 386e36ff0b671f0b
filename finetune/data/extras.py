"""Users' own columns: checking them against the clips, and cutting them to a sample's frames."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from finetune.data.blobs import BlobStore
from finetune.data.media.facts import Probe
from finetune.data.sources.record import Extra, Record, Unusable
from finetune.errors import TrainingError

RowShapes = Mapping[str, tuple[int, ...]]


def usual_row_shapes(records: Iterable[Record]) -> RowShapes:
    """The commonest shape of one frame's values, for each extra. Samples are stacked, so all must have it."""
    counts = Counter((extra.name, extra.shape[1:]) for record in records for extra in record.extras)
    return dict(sorted(counts, key=lambda pair: (counts[pair], pair)))


def check_extras(extras: Iterable[Extra], probe: Probe, shapes: RowShapes) -> None:
    for name, shape, _ in extras:
        if shape and shape[0] != probe.frames:
            raise Unusable(f"its `{name}` has {shape[0]} rows, but the file has {probe.frames} frames")
        if shape[1:] != shapes[name]:
            raise Unusable(f"a row of its `{name}` has the shape {list(shape[1:])}; most have {list(shapes[name])}")


def cut_extra(extra: Extra, source_frames: np.ndarray, blobs: BlobStore) -> np.ndarray:
    """fp32: [] for a scalar, or the rows of the very frames that the sample shows, [F,...]."""
    if not isinstance(extra.value, str):
        return np.array(extra.value, np.float32)
    if (data := blobs.get(extra.value)) is None:
        raise TrainingError(
            f"The cache's copy of a sample's `{extra.name}` is missing or damaged ({blobs.path(extra.value)}). Run the "
            "same command again: it makes a new copy and resumes."
        )
    return np.frombuffer(data, "<f4").reshape(extra.shape).take(source_frames, axis=0, mode="clip")
