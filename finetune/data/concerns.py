"""What users should know about how their files will be treated."""

from collections.abc import Callable, Iterable, Sequence

from finetune.config.data import DataSettings
from finetune.core.geometry import Geometry
from finetune.core.words import counted
from finetune.data.sample import Sample

_UPSCALE, _HEAVY_CROP, _SLOW = 1.1, 0.75, 0.97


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
    return {
        "upscaled, which teaches blur; lower the resolution": lambda s: max(_scales(s)) > _UPSCALE,
        "cropped by more than a quarter; add a bucket of that shape": (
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
