"""Video files, through PyAV. They are decoded from the start and never sought in: seeks land wrongly in real files."""

import re
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from itertools import chain, pairwise
from math import inf
from typing import Any, BinaryIO

import av
import av.filter
import av.logging
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from finetune.data.media.colour import HDR_TRANSFERS, composite, tone_map
from finetune.data.media.facts import MAX_PIXELS, BadMedia, Inspection, Probe, Render, Timeline, check_pixels
from finetune.data.media.timeline import timeline_of

# Containers that hold their own frames. A playlist, whatever its name, would have FFmpeg open other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,nut,dv,rm,ivf,obu,h264,hevc,m4v,yuv4mpegpipe"
_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
_SAME_SHAPE = 0.03  # of the aspect ratio; a stream that adapts its size rounds each to whole blocks
_UNSPECIFIED, _BT2020 = 2, 9
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop WebM's alpha channel
# FFmpeg's default shortcuts repeat chroma samples and darken the picture by about a level.
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class VideoReader:
    def __init__(self, file: BinaryIO) -> None:
        self.container = av.open(file, "r", options=_OPTIONS, metadata_errors="ignore")
        streams = [s for s in self.container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        if not streams:
            raise BadMedia("it has no video stream" + (", only audio" if self.container.streams.audio else ""))
        self._stream, self._tracks = streams[0], len(streams)
        self._decoder: Any = self._stream.codec_context
        if self._decoder is None:
            raise BadMedia("FFmpeg has no decoder for its video; convert it to H.264")
        check_pixels(self._decoder.width, self._decoder.height)
        tags = {name.lower(): value for name, value in self._stream.metadata.items()}
        if tags.get("alpha_mode") == "1" and self._decoder.name in _ALPHA_DECODERS:
            self._decoder = av.CodecContext.create(_ALPHA_DECODERS[self._decoder.name], "r")
        self._decoder.options = {"max_pixels": str(MAX_PIXELS)}
        self._tick = float(self._stream.time_base or 0)
        self._is_avi, self._has_started = self.container.format.name == "avi", False
        self._scaler, self._packer = VideoReformatter(), VideoReformatter()

    def close(self) -> None:
        self.container.close()

    def inspect(self) -> Inspection:
        """Count the packets, since headers omit or overstate the count, and decode only the first frame."""
        first, spans, clock = None, [], []
        for packet in self.container.demux(self._stream):
            if first is None:
                first = next(iter(self._decode(packet)), None)
            if packet.size and not packet.is_discard:
                spans.append((packet.dts if packet.pts is None else packet.pts, packet.duration or 0))
                clock += [] if packet.dts is None else [packet.dts]
        if first is None or not spans:
            raise BadMedia("no frame of it can be decoded")
        count, last, duration, timeline = self._timing(spans, None if self._is_avi else first.pts)
        width = max(1, round(first.width * (self._stream.sample_aspect_ratio or 1)))
        check_pixels(width, first.height)
        size = (first.height, width) if _orientation(first)[0] else (width, first.height)
        probe = Probe(
            *size, count, last, duration, HDR_TRANSFERS.get(first.color_trc), _has_alpha(first), first.interlaced_frame
        )
        notices = []
        if self._tracks > 1:
            notices.append("it has several video tracks, and only the first is used")
        if _asks_for_a_crop(self.container):
            notices.append("its container tells players to hide the edges, which train unless its row has a `crop`")
        if any(later < earlier for earlier, later in pairwise(clock)):
            notices.append("its timestamps go back, as in joined files, so its speed may be wrong; encode it again")
        return Inspection(probe, timeline, tuple(notices))

    def frames(self, probe: Probe) -> Iterator[tuple[float, Render]]:
        """Each frame's time, and a function that draws it. Frames that are not drawn cost only their decoding."""
        decoded = self._decoded()
        if (first := next(decoded, None)) is None:
            return
        origin, orientation, time = first.pts, _orientation(first), -inf
        size = self._shown_size(first)
        for frame in _progressive(chain([first], decoded)):
            stated = -inf if frame.pts is None or origin is None else (frame.pts - origin) * self._tick
            time = stated if stated > time else max(0.0, time + probe.duration / probe.frames)
            width, height = self._shown_size(frame)
            if abs(width * size[1] / (height * size[0]) - 1) > _SAME_SHAPE:
                change = f"from {size[0]}x{size[1]} to {width}x{height} at {time:.2f} s"
                yield time, partial(_refuse, f"its frames change shape, {change}; split it there")
            else:
                yield time, partial(self._render, frame, orientation)

    def first_time(self) -> float:
        """When the first frame appears, on the clock that the file's streams share."""
        if self._is_avi:  # whose frames bear the time at which the decoder gave them up
            return next((one.dts or 0 for one in self.container.demux(self._stream) if one.is_keyframe), 0) * self._tick
        first = next(self._decoded(), None)
        return (first.pts or 0) * self._tick if first else 0.0

    def _decoded(self) -> Iterator[av.VideoFrame]:
        return (frame for packet in self.container.demux(self._stream) for frame in self._decode(packet))

    def _shown_size(self, frame: av.VideoFrame) -> tuple[int, int]:
        """Before any rotation. A broadcast changes the shape of its pixels between programmes."""
        return max(1, round(frame.width * (self._decoder.sample_aspect_ratio or 1))), frame.height

    def _timing(self, spans: list[tuple[Any, int]], origin: int | None) -> tuple[int, float, float, Timeline]:
        """The number of frames, the last one's time, the duration and the timeline, from the packets' spans."""
        last = final = 0.0
        timeline: Timeline = ()
        if all(time is not None for time, _ in spans):
            # A file that was cut without encoding starts with frames that cannot be decoded.
            spans = sorted(span for span in spans if origin is None or span[0] >= origin) or spans
            last, final = (spans[-1][0] - spans[0][0]) * self._tick, spans[-1][1] * self._tick
            timeline = timeline_of([(time - spans[0][0]) * self._tick for time, _ in spans])
        if (count := len(spans)) == 1:
            return 1, 0.0, 0.0, ()
        last = last or (count - 1) / float(self._stream.guessed_rate or 25)
        # Some cameras give the last frame no time at all.
        return count, last, last + max(final, last / (count - 1)), timeline

    def _decode(self, packet: av.Packet) -> list[av.VideoFrame]:
        try:
            frames = self._decoder.decode(packet)
        except av.InvalidDataError:
            if self._has_started:
                raise
            return []  # a recording may begin between two keyframes
        self._has_started |= bool(frames)
        # AVI stores no presentation times, and those that FFmpeg makes up are out of order around B-frames.
        if self._is_avi:
            for frame in frames:
                frame.pts = frame.dts
        return frames

    def _render(
        self, frame: av.VideoFrame, orientation: tuple[bool, int, int], height: int, width: int, background: int
    ) -> np.ndarray:
        turned, down, across = orientation
        if turned:
            height, width = width, height
        # Players take untagged HD for BT.709; FFmpeg takes it for BT.601.
        is_hd = frame.width >= 1280 or frame.height > 576
        matrix = Colorspace.ITU709 if frame.colorspace == _UNSPECIFIED and is_hd and not frame.format.is_rgb else None
        scale = partial(self._scaler.reformat, width=width, height=height, interpolation=_SCALING, threads=1)
        if transfer := HDR_TRANSFERS.get(frame.color_trc):
            signal = scale(frame, format="rgb48le", src_colorspace=matrix).to_ndarray()
            pixels = tone_map(signal, transfer, bt2020=frame.color_primaries in (_BT2020, _UNSPECIFIED))
        elif _has_alpha(frame):
            # Before scaling, or the colour under transparent pixels would bleed into the edges.
            flat = composite(frame.to_ndarray(format="rgba", src_colorspace=matrix), background)
            pixels = scale(av.VideoFrame.from_ndarray(flat, format="rgb24")).to_ndarray()
        else:
            # The same pixels as going straight to packed RGB, for which the accurate scaler has no SIMD code.
            planes = scale(frame, format="gbrp", src_colorspace=matrix)
            pixels = self._packer.reformat(planes, format="rgb24", threads=1).to_ndarray()
        return (pixels.swapaxes(0, 1) if turned else pixels)[::down, ::across]


def _refuse(reason: str, *_: int) -> np.ndarray:
    """Stands for the drawing of a frame that cannot be used, so that the frames before it still can."""
    raise BadMedia(reason)


def _asks_for_a_crop(container: Any) -> bool:
    """QuickTime's clean aperture, or Matroska's pixel crop. PyAV shows them only in FFmpeg's printed summary."""
    level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)
    try:
        return re.search(r"(?m)^\s+Frame Cropping: [0/]*[1-9]", container.dumps_format()) is not None
    finally:
        av.logging.set_level(level)


def _has_alpha(frame: av.VideoFrame) -> bool:
    return any(component.is_alpha for component in frame.format.components)


def _orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Whether to swap rows and columns, and then the direction of each. `frame.rotation` would miss a mirror."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    # The stored pixel (x, y) is shown at (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    turned = abs(b) > abs(a)
    down, across = (b, c) if turned else (d, a)
    return turned, -1 if down < 0 else 1, -1 if across < 0 else 1


def _progressive(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """A recording may open with progressive titles, so the filter starts at the first frame that needs it."""
    for frame in frames:
        if frame.interlaced_frame:
            yield from _deinterlaced(frame, chain([frame], frames))
        else:
            yield frame


def _deinterlaced(first: av.VideoFrame, frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    graph = av.filter.Graph()
    clock = first.time_base or Fraction(1, 1000)
    source = graph.add_buffer(width=first.width, height=first.height, format=first.format, time_base=clock)
    graph.link_nodes(
        source, graph.add("bwdif", "mode=send_frame:deint=interlaced"), graph.add("buffersink")
    ).configure()
    for frame in chain(frames, [None]):
        graph.vpush(frame)
        while True:
            try:
                whole = graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                break
            if whole.pts is not None:
                whole.pts //= 2  # the filter's clock ticks once per field
            yield whole
