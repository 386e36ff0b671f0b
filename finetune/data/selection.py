"""The part of its file that a record picks: a span, by times or by frame numbers, and a crop."""

from typing import NamedTuple

from finetune.data.media.facts import Crop, Media, Probe, Timeline
from finetune.data.media.timeline import time_of
from finetune.data.sources.record import FrameRange, Record, Unusable

IF_ALREADY_CUT = 'if the times tell where it was cut from, set the source\'s `columns: {start: "", end: ""}`'
_FRAMES_IF_ALREADY_CUT = (
    'if the numbers tell where it was cut from, set the source\'s `columns: {start_frame: "", end_frame: ""}`'
)
_MAX_SECONDS_PER_FRAME = 60
_END_SLACK = 0.25  # seconds; tools round an end, or take it from the sound


class Span(NamedTuple):
    """The footage on offer. A still has none."""

    start: float = 0.0
    seconds: float = 0.0
    notice: str | None = None
    overruns: bool = False  # whether more was asked for than the clip has


def span_of(record: Record, probe: Probe, timeline: Timeline) -> Span:
    """Times win over frame numbers. Raises Unusable if nothing of the clip is left."""
    if probe.frames == 1:
        return Span()
    if probe.duration > _MAX_SECONDS_PER_FRAME * probe.frames:
        raise Unusable(f"its timestamps put {probe.frames} frames in {probe.duration:,.0f} s; encode it again")
    if record.frames and record.start is None and record.end is None:
        return _by_frames(record.frames, probe, timeline)
    span = _by_times(record.start or 0.0, probe.duration if record.end is None else record.end, probe)
    if record.frames and not span.notice and not _agree(record.frames, span, probe, timeline):
        return span._replace(notice="its times and its frame range differ, and the times are used")
    return span


def cropped(media: Media, crop: Crop | None) -> Media:
    """A crop that takes nothing away is none, so that the sample keeps its cache entries."""
    width, height = media.probe.width, media.probe.height
    if crop is None or crop == (0, 0, width, height):
        return media
    if crop.x + crop.width > width or crop.y + crop.height > height:
        raise Unusable(
            f"its crop, {crop}, reaches outside the picture, which is shown at {width}x{height}; write it as "
            'x:y:width:height, or, if the file is cropped already, set the source\'s `columns: {crop: ""}`'
        )
    return media._replace(crop=crop)


def _by_times(start: float, end: float, probe: Probe) -> Span:
    if start >= probe.duration:
        raise Unusable(
            f"its start, {start:g} s, is past the end of the clip, {probe.duration:g} s; times are seconds, and "
            f"{IF_ALREADY_CUT}"
        )
    if end <= start:
        raise Unusable(f"its end, {end:g} s, is not after its start, {start:g} s")
    if end > probe.duration + _END_SLACK:
        notice = f"`end` is past the end of the clip, and only what follows `start` is used; {IF_ALREADY_CUT}"
        return Span(start, probe.duration - start, notice, overruns=True)
    return Span(start, min(end, probe.duration) - start)


def _by_frames(frames: FrameRange, probe: Probe, timeline: Timeline) -> Span:
    first, end = frames.start, probe.frames if frames.end is None else frames.end
    if first > 0 and end > probe.frames and probe.frames - (end - first) in (0, 1):  # some count the last frame in
        notice = "its frame range is as long as the clip, so it is taken to tell where that was cut from, and not used"
        return Span(0.0, probe.duration, notice)
    if first >= probe.frames:
        raise Unusable(f"its range starts at frame {first}, but the clip has {probe.frames}; {_FRAMES_IF_ALREADY_CUT}")
    if end <= first:
        raise Unusable(f"its range, from frame {first} up to but without frame {end}, is empty")
    start = time_of(first, probe, timeline)
    if end > probe.frames + 1:
        notice = f"its frame range ends past the clip, and only what lies within is used; {_FRAMES_IF_ALREADY_CUT}"
        return Span(start, probe.duration - start, notice, overruns=True)
    return Span(start, min(time_of(end, probe, timeline), probe.duration) - start)


def _agree(frames: FrameRange, span: Span, probe: Probe, timeline: Timeline) -> bool:
    ends = zip(frames, (span.start, span.start + span.seconds), strict=True)
    slack = _END_SLACK + probe.duration / probe.frames
    return all(number is None or abs(time_of(number, probe, timeline) - time) <= slack for number, time in ends)
