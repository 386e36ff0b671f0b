"""Which shapes there are to train at, which one a file gets, and which parts of a long clip are used."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil, floor, log, sqrt

from finetune.config.data import DataSettings, Shapes, SourceSettings, Windows
from finetune.core.geometry import Geometry, Size
from finetune.data.sample import Bucket
from finetune.errors import UserError

SampleCost = Callable[[Size], int]  # of training on one sample; its repr must name all that it depends on

_WIDE_ASPECTS = (1, 4 / 3, 3 / 2, 16 / 9, 21 / 9)
# 832x480 and 1280x720 are one shape to a user, though their ratios differ by 2.5%.
_SAME_ASPECT = 0.04


def source_buckets(source: Shapes, data: DataSettings, geometry: Geometry, place: str) -> list[Bucket]:
    """All the buckets that a source's files may get. `place` is its key in the recipe."""
    return [bucket for buckets in bucket_sets(source, data, geometry, place) for bucket in buckets]


def bucket_sets(source: Shapes, data: DataSettings, geometry: Geometry, place: str) -> list[list[Bucket]]:
    """A source's buckets at each resolution: a file gets one of every set. Its own keys win over those of `data`."""
    if source.buckets:
        return [_explicit(source, geometry, place)]
    if data.buckets and not (source.areas or source.frames or source.batch_size):
        return [_explicit(data, geometry, "data")]
    areas, lengths = source.areas or data.areas, source.lengths or data.lengths
    if not areas or not lengths:
        raise UserError(f"`{place}` needs both `resolution` and `frames` for automatic buckets, or else `buckets`.")
    size_sets = [aspect_sizes(area, geometry) for area in areas]
    for frames in lengths:
        if problem := geometry.problem((frames, *size_sets[0][0])):
            verb = "is" if len(lengths) == 1 else "lists"
            raise UserError(f"`{place if source.frames else 'data'}.frames` {verb} {frames}, but {problem}.")
    asked = source.batch_size or data.batch_size
    batch_size = asked if isinstance(asked, int) else 1  # `BatchSizes` settles `auto`
    return [[Bucket(frames, *size, batch_size) for frames in lengths for size in sizes] for sizes in size_sets]


class BatchSizes:
    """`batch_size: auto`. It goes by the buckets that the recipe allows, so no added file changes a batch size."""

    def __init__(
        self, sources: Sequence[SourceSettings], data: DataSettings, geometry: Geometry, cost: SampleCost | None
    ) -> None:
        self._data, self._cost, self._costliest = data, cost, 0
        if not any(map(data.has_auto_batches, sources)):
            return
        if cost is None:
            raise UserError(
                "`batch_size: auto` needs `num_attention_heads` and `attention_head_dim` in the config of the model's "
                "transformer. Give `batch_size` a number, or list `data.buckets` with a batch size for each."
            )
        for index, source in enumerate(sources):
            if source.role != "holdout":
                buckets = source_buckets(source, data, geometry, f"data.sources.{index}")
                self._costliest = max(self._costliest, *(one.batch_size * cost(one.size) for one in buckets))

    def settle(self, source: SourceSettings, bucket: Bucket) -> Bucket:
        """The bucket with the batch size that this source has in it."""
        if self._cost is None or not self._data.has_auto_batches(source):
            return bucket
        # Rounded up only from .7: a batch that is too small idles its own rank, but one too large idles all others.
        return replace(bucket, batch_size=max(1, (10 * self._costliest // self._cost(bucket.size) + 3) // 10))


def aspect_sizes(resolution: int | str, geometry: Geometry) -> list[tuple[int, int]]:
    """Valid heights and widths, from tall to wide, whose area is near that of `resolution`."""
    if geometry.fixed_size:
        return [geometry.fixed_size]
    if resolution == "native":
        if geometry.native is None:
            raise UserError(
                "`data.resolution` is native, but this model has no fixed sizes. Give an area, such as 512 or 480p."
            )
        return sorted(geometry.native.sizes, reverse=True)
    aspects = list(_WIDE_ASPECTS)
    if isinstance(resolution, int):
        area = float(resolution**2)
    elif resolution.endswith("p"):
        area = int(resolution[:-1]) ** 2 * 16 / 9
    else:
        short, long = sorted(map(int, resolution.split("x")))
        area = short * long
        aspects = [long / short, *(other for other in aspects if abs(log(other * short / long)) > _SAME_ASPECT)]
    return sorted({_nearest_size(area, aspect**turn, geometry) for aspect in aspects for turn in (1, -1)})[::-1]


def choose_bucket(buckets: Sequence[Bucket], size: tuple[int, int, int], geometry: Geometry) -> Bucket:
    """The bucket for `size` (frames at the training rate, height, width).

    The nearest aspect comes first, then the longest length that the clip fills, then the largest area that needs no
    upscaling. A clip that fills none gets the shortest of them, cut to the longest valid length that it does fill.
    """
    frames, height, width = size
    is_still = geometry.longest_length(frames) == 1
    buckets = [bucket for bucket in buckets if (bucket.frames == 1) == is_still] or buckets

    def mismatch(bucket: Bucket) -> float:
        return abs(log(bucket.width * height / (bucket.height * width)))

    def preference(bucket: Bucket) -> tuple[float, ...]:
        fills, covers = bucket.frames <= frames, bucket.height <= height and bucket.width <= width
        area = bucket.height * bucket.width
        # Areas within a factor of about 1.2 tie, so that the aspect decides among automatic buckets.
        scale = round(log(area / (nearest.height * nearest.width)) / 0.4)
        return fills, bucket.frames if fills else -bucket.frames, scale if covers else -1e3 - scale, -mismatch(bucket)

    nearest = min(buckets, key=mismatch)
    best = max((bucket for bucket in buckets if mismatch(bucket) <= mismatch(nearest) + _SAME_ASPECT), key=preference)
    return best if best.frames <= frames else replace(best, frames=geometry.longest_length(frames))


def window_offsets(available: int, length: int, windows: Windows) -> list[int]:
    """Where windows of `length` frames start among `available` frames. They never overlap."""
    if windows == "all":
        return list(range(0, available - length + 1, length))
    count = 1 if windows == "first" else min(windows, available // length)
    return [index * (available - length) // max(1, count - 1) for index in range(count)]


def _explicit(shapes: Shapes, geometry: Geometry, place: str) -> list[Bucket]:
    buckets = [Bucket(**settings.model_dump()) for settings in shapes.buckets or ()]
    for index, bucket in enumerate(buckets):
        if problem := geometry.problem(bucket.size):
            shape = f"{bucket.frames} frames, height {bucket.height}, width {bucket.width}"
            raise UserError(f"`{place}.buckets.{index}` ({shape}) cannot be used: {problem}.")
    return buckets


def _nearest_size(area: float, aspect: float, geometry: Geometry) -> tuple[int, int]:
    height, width = sqrt(area / aspect), sqrt(area * aspect)
    shrink = min(1.0, geometry.max_side / max(height, width)) if geometry.max_side else 1.0

    def near(side: float, step: int) -> list[int]:
        most = geometry.max_side // step if geometry.max_side else ceil(side)
        return [min(most, max(1, rounded(side * shrink / step))) * step for rounded in (floor, ceil)]

    def error(size: tuple[int, int]) -> float:
        return 2 * abs(log(size[0] * size[1] / (area * shrink**2))) + abs(log(size[1] / size[0] / aspect))

    rows, columns = geometry.multiple
    if aspect == 1 and rows == columns:
        return min(((side, side) for side in near(height, rows)), key=error)
    return min(((tall, wide) for tall in near(height, rows) for wide in near(width, columns)), key=error)
