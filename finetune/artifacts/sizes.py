"""The size at which to show what a run has learned."""

from collections import Counter
from collections.abc import Iterable

from finetune.artifacts.run_folder import RunFolder
from finetune.config.data import BucketSettings
from finetune.core.geometry import Geometry, Size
from finetune.errors import UserError


def sample_size(buckets: list[BucketSettings] | None, geometry: Geometry, trained: Iterable[Size]) -> Size:
    """The first of `data.buckets`, or else the commonest of the samples' sizes, with clips before stills.

    Sizes that the model's makers support go before those that they do not.
    """
    counts = Counter(trained)

    def preference(size: Size) -> tuple[bool, bool, int, Size]:
        is_still = size[0] == 1
        unsupported = geometry.native is not None and not geometry.native.holds(size)
        return is_still, unsupported, -counts[size], size

    sizes = [(bucket.frames, bucket.height, bucket.width) for bucket in buckets or ()]
    sizes += sorted(counts, key=preference)
    return next((size for size in sizes if geometry.problem(size) is None), sizes[0])


def run_sample_size(folder: RunFolder, buckets: list[BucketSettings] | None, geometry: Geometry) -> Size:
    """The same, for a run whose data need not be at hand."""
    trained = folder.trained_sizes()
    if not buckets and not trained:
        raise UserError(f"{folder.path} does not say what size it trained at. Restore its {folder.summary_file.name}.")
    return sample_size(buckets, geometry, trained)
