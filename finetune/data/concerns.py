"""What users should know about how their files will be treated."""

from collections.abc import Callable, Iterable, Sequence

from finetune.config.data import DataSettings
from finetune.core.geometry import Geometry
from finetune.core.words import counted
from finetune.data.sample import Sample

_UPSCALE, _HEAVY_CROP, _SLOW = 1.1, 0.75, 0.97
_FREE_REMEDIES = "lower the resolution", "add a bucket of that shape"


def naming(paths: Iterable[str], what: str) -> list[str]:
    """One line about some files, naming the first few; none if there are no files."""
    names = list(dict.fromkeys(paths))
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    count = counted(len(names), "file")
    return [f"{count}: {what} ({', '.join(names[:3])}{more})"] if names else []


def concerns(samples: Sequence[Sample], data: DataSettings, geometry: Geometry) -> list[str]:
    found = checks(data, geometry).items()
    return [line for what, holds in found for line in naming((s.path for s in samples if holds(s)), what)]


def checks(data: DataSettings, geometry: Geometry) -> dict[str, Callable[[Sample], object]]:
    """Each thing to know, and whether it is true of a sample."""
    fps = data.fps or geometry.fps
    native = geometry.native
    # A model with sizes of its own cannot be fitted to the footage.
    smaller, reshape = ("use larger files", "check the previews") if native else _FREE_REMEDIES
    return {
        f"at a size or length that the model's makers do not support; they give {native and native.described}, "
        "so use `data.resolution: native`, and clips that fill such a length": (
            lambda s: native is not None and not native.holds(s.bucket.size)
        ),
        f"upscaled, which teaches blur; {smaller}": lambda s: max(_scales(s)) > _UPSCALE,
        f"cropped by more than a quarter; {reshape}": (
            lambda s: min(_scales(s)) / max(_scales(s)) < _HEAVY_CROP - 1e-6
        ),
        f"slower than {fps:g} fps, so frames repeat; lower `data.fps` or leave them out": (
            lambda s: s.bucket.frames > 1 and (s.media.probe.fps or fps) < fps * _SLOW
        ),
        "trained as single frames; `windows: N` takes N from each clip": (
            lambda s: s.bucket.frames == 1 and s.media.probe.frames > 1
        ),
        "HDR, tone-mapped to SDR": lambda s: s.media.probe.hdr,
        "interlaced, and deinterlaced here": lambda s: s.media.probe.interlaced,
        f"transparency is composited on {data.background} (`data.background`)": lambda s: s.media.probe.alpha,
    }


def _scales(sample: Sample) -> tuple[float, float]:
    return sample.bucket.height / sample.media.probe.height, sample.bucket.width / sample.media.probe.width
