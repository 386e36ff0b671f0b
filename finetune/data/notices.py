"""Notices: what users should know about how their files will be treated."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import ceil

from finetune.config.data import DataSettings
from finetune.core.geometry import Geometry
from finetune.data.attachments import SAME_DURATION, SAME_SHAPE
from finetune.data.media.facts import Cut, Probe
from finetune.data.media.reading import frames_in, letterbox_cut
from finetune.data.sample import Sample
from finetune.errors import counted

_UPSCALE, _HEAVY_CROP, _SLOW = 1.1, 0.75, 0.97
_FREE_REMEDIES = "lower the resolution", "add a bucket of that shape"

_InputCheck = Callable[[Probe, Cut, Probe], object]  # of an input's file, its cut, and its clip's file


def about_files(paths: Iterable[str], what: str) -> list[str]:
    """One line about some files, naming the first few; none if there are no files."""
    names = list(dict.fromkeys(paths))
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    count = counted(len(names), "file")
    return [f"{count}: {what} ({', '.join(names[:3])}{more})"] if names else []


def frame_notices(samples: Sequence[Sample], data: DataSettings, geometry: Geometry) -> list[str]:
    found = frame_checks(data, geometry).items()
    return [line for what, holds in found for line in about_files((s.path for s in samples if holds(s)), what)]


def caption_notices(samples: Sequence[Sample], tokens_cut: Callable[[str], int]) -> list[str]:
    """A line about the captions whose end the text encoder never sees, if there are any."""
    captions = {caption for sample in samples for caption in sample.captions}
    lost = {caption: count for caption in captions if (count := tokens_cut(caption))}
    paths = (sample.path for sample in samples if any(caption in lost for caption in sample.captions))
    return about_files(paths, f"the tokenizer cuts the caption, by up to {max(lost.values(), default=0):,} tokens")


def frame_checks(data: DataSettings, geometry: Geometry) -> dict[str, Callable[[Sample], object]]:
    """Each thing to know, and whether it is true of a sample."""
    fps = data.fps or geometry.fps
    native = geometry.native
    # A model with sizes of its own cannot be fitted to the footage.
    smaller, reshape = ("use larger files", "check the previews") if native else _FREE_REMEDIES
    found: dict[str, Callable[[Sample], object]] = {
        f"at a size or length that the model's makers do not support; they give {native and native.described}, "
        "so use `data.resolution: native`, and clips that fill such a length": (
            lambda s: native is not None and not native.holds(s.bucket.size)
        ),
        f"upscaled, which teaches blur; {smaller}": lambda s: max(_scales(s.media.shown, s.cut)) > _UPSCALE,
        f"cropped by more than a quarter; {reshape}": lambda s: _share_kept(s.media.shown, s.cut) < _HEAVY_CROP - 1e-6,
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
    for name, kind in data.inputs.items():
        of_kind = _free_checks(fps) if kind == "free" else _aligned_checks()
        for what, holds in (of_kind | _input_checks(data.background)).items():
            found[f"`{name}` {what}"] = partial(_of_input, name, holds)
    return found


def _of_input(name: str, holds: _InputCheck, sample: Sample) -> object:
    attachment = next(one for one in sample.inputs if one.name == name)
    probe, cut, clip = attachment.media.probe, attachment.cut, sample.media
    if attachment.letterboxed:
        cut = letterbox_cut(probe, cut.height, cut.width)
    elif attachment.kind == "aligned" and clip.crop:
        across, down = clip.crop.width / clip.probe.width, clip.crop.height / clip.probe.height
        probe = probe._replace(width=ceil(probe.width * across), height=ceil(probe.height * down))
    return holds(probe, cut, clip.probe)


def _aligned_checks() -> dict[str, _InputCheck]:
    def differs(probe: Probe, clip: Probe) -> bool:
        """In duration, by more than another frame rate explains."""
        slack = SAME_DURATION + probe.duration / probe.frames
        return probe.frames > 1 and abs(probe.duration - clip.duration) > slack

    return {
        "has the clip's number of frames at another rate, and is matched frame for frame": (
            lambda probe, _, clip: probe.frames == clip.frames and abs(probe.last - clip.last) > SAME_DURATION
        ),
        "is longer or shorter than the clip, and is matched by time from their starts": (
            lambda probe, _, clip: probe.frames != clip.frames and differs(probe, clip)
        ),
    }


def _free_checks(fps: float) -> dict[str, _InputCheck]:
    return {
        "loses its end, since it keeps to a length that the model takes and to that of its sample": (
            lambda probe, cut, _: frames_in(probe.duration, fps) > cut.frames
        ),
        "is shorter than others in its bucket, so its last frame is held to their length": (
            lambda probe, cut, _: frames_in(probe.duration, fps) < cut.frames
        ),
        "has another shape than its bucket, and is cropped about the centre": (
            lambda probe, cut, _: _share_kept(probe, cut) < 1 - SAME_SHAPE
        ),
    }


def _input_checks(background: str) -> dict[str, _InputCheck]:
    return {
        "is upscaled": lambda probe, cut, _: max(_scales(probe, cut)) > _UPSCALE,
        "is HDR, tone-mapped to SDR": lambda probe, *_: probe.hdr,
        "is interlaced, and deinterlaced here": lambda probe, *_: probe.interlaced,
        f"has transparency, which is composited on {background} (`data.background`)": lambda probe, *_: probe.alpha,
    }


def _scales(probe: Probe, cut: Cut) -> tuple[float, float]:
    return cut.height / probe.height, cut.width / probe.width


def _share_kept(probe: Probe, cut: Cut) -> float:
    """Of the picture, by the crop."""
    return min(_scales(probe, cut)) / max(_scales(probe, cut))
