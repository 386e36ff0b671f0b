"""A file's sound, placed by its timestamps on the clock of the picture, whose first frame is at 0.

The picture's rate is changed by picking frames and never by changing its speed, so sound is only ever cut.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import isclose
from typing import Any, NamedTuple

import av
import numpy as np

from finetune.data.media.facts import BadMedia, Location, Probe
from finetune.data.media.reading import open_reader
from finetune.data.media.video import VideoReader

_UNDECODABLE = "its audio track cannot be decoded"
_INCOMPLETE = "its audio track starts late, ends early or has a gap"
# Seconds by which a timestamp may miss the end of the sound before it. Containers round, and recorders jitter.
_JITTER = 0.02
_JOIN = 0.5  # seconds; a timestamp that goes further back begins another recording
_MISSED = 0.1  # seconds without sound that deserve a notice; most tracks end a little early
_APART = 0.2  # seconds between the ends of sound and picture; in ordinary files they are up to 0.16 apart
_SILENCE = 1e-4  # -80 dB of full scale: above the dither of 16-bit sound, and below any microphone's noise


class Window(NamedTuple):
    start: float  # seconds
    samples: int


class Excerpt(NamedTuple):
    """The sound of one window."""

    waveform: np.ndarray  # fp32 [channels,samples] in [-1, 1]
    covered: np.ndarray  # [samples] bool: where the track has sound. Elsewhere the waveform is 0.
    notes: tuple[str, ...] = ()  # what its user should know


class _Piece(NamedTuple):
    first: int  # its place on the picture's clock, in samples
    waveform: np.ndarray


def read_sound(
    location: Location, probe: Probe, windows: Sequence[Window], rate: int, channels: int
) -> Iterator[tuple[int, Excerpt | str]]:
    """As each window completes: its index, and its sound or why it has none. The track is decoded once for all.

    Raises:
        BadMedia: if the file has no track, or the rest of it cannot be read.
    """
    with _open_track(location) as (reader, stream):
        origin = reader.first_time()
        notes = tuple(_track_notes(stream, origin, probe))
    with _open_track(location) as (_, stream):
        track = _Track(stream, origin)
        for index, (waveform, covered, _) in _cut(track.pieces(rate, channels), windows, rate, channels):
            if not covered.any():
                yield index, track.fault or "its audio track has nothing within the window"
            elif (peak := np.abs(waveform).max()) < _SILENCE:
                yield index, "its audio track is digital silence within the window"
            else:
                partly = f"sound is trained in only part of a window, since {track.fault or _INCOMPLETE}"
                own_notes = (partly, *notes) if np.count_nonzero(~covered) > _MISSED * rate else notes
                # A downmix can pass full scale, and clipping would distort it.
                yield index, Excerpt(waveform / max(1, peak), covered, own_notes)


@contextmanager
def _open_track(location: Location) -> Iterator[tuple[VideoReader, Any]]:
    """The track that a player would choose: the default one of those that can be decoded, or else the first."""
    with open_reader(location) as reader:
        if not isinstance(reader, VideoReader) or not reader.container.streams.audio:
            raise BadMedia("it has no audio track")
        tracks = [stream for stream in reader.container.streams.audio if stream.codec_context is not None]
        if not tracks:
            raise BadMedia("FFmpeg has no decoder for its audio track; convert it to AAC")
        yield reader, max(tracks, key=lambda stream: bool(stream.disposition & av.stream.Disposition.default))


def _track_notes(stream: Any, origin: float, probe: Probe) -> Iterator[str]:
    if len(stream.container.streams.audio) > 1:
        yield "it has several audio tracks, and only the default one, or else the first, is used"
    packets = (one for one in stream.container.demux(stream) if one.pts is not None and not one.is_discard)
    end = max((packet.pts + (packet.duration or 0) for packet in packets), default=None)
    if end and not isclose(end * stream.time_base - origin, probe.duration, rel_tol=0.03, abs_tol=_APART):
        yield "its sound and its picture do not end together; if only one was sped up or slowed, they are out of sync"


class _Track:
    def __init__(self, stream: Any, origin: float) -> None:
        self._stream, self._origin = stream, origin
        self.fault: str | None = None  # the last reason to leave some of it out

    def pieces(self, rate: int, channels: int) -> Iterator[_Piece]:
        """Its sound in order. Each stretch without a gap is resampled as one, so that no seam can be heard."""
        stretch: _Stretch | None = None
        for frame in self._frames():
            expected = stretch.end if stretch else 0.0
            time = expected if frame.pts is None else float(frame.pts * self._stream.time_base) - self._origin
            if stretch and time < expected - _JOIN:
                self.fault = "the timestamps of its audio track go back, as in joined files"
                break
            if stretch is None or abs(time - expected) > _JITTER or _format(frame) != stretch.format:
                yield from stretch.add(None) if stretch else ()
                stretch = _Stretch(frame, time, rate, channels)
            yield from stretch.add(frame)
        yield from stretch.add(None) if stretch else ()

    def _frames(self) -> Iterator[av.AudioFrame]:
        """FFmpeg follows the edit list, and drops the encoder's padding. A damaged packet leaves a gap."""
        for packet in self._stream.container.demux(self._stream):
            try:
                yield from packet.decode()
            except av.FFmpegError:
                self.fault = _UNDECODABLE


class _Stretch:
    """Frames of one format that follow one another without a gap."""

    def __init__(self, first: av.AudioFrame, time: float, rate: int, channels: int) -> None:
        self.format, self.end = _format(first), time
        self._next, self._channels = round(time * rate), channels
        # FFmpeg changes the level by 3 dB between mono and stereo, so it only mixes down what has more channels.
        self._resampler = av.AudioResampler("fltp", "mono" if first.layout.nb_channels == 1 else "stereo", rate)

    def add(self, frame: av.AudioFrame | None) -> Iterator[_Piece]:
        """None ends the stretch."""
        if frame is not None:
            self.end += frame.samples / frame.sample_rate
        for resampled in self._resampler.resample(frame):
            waveform = resampled.to_ndarray()
            if not np.isfinite(waveform).all():
                raise BadMedia(f"{_UNDECODABLE}: it holds values that are not numbers")
            yield _Piece(self._next, waveform.mean(0, keepdims=True) if self._channels == 1 else waveform)
            self._next += resampled.samples


def _format(frame: av.AudioFrame) -> tuple[str, str, int]:
    """A broadcast changes it between programmes."""
    return frame.format.name, frame.layout.name, frame.sample_rate


def _cut(
    pieces: Iterable[_Piece], windows: Sequence[Window], rate: int, channels: int
) -> Iterator[tuple[int, Excerpt]]:
    """Holds only the windows that are open, and reads no further than the last one's end."""

    def blank(index: int) -> Excerpt:
        samples = windows[index].samples
        return Excerpt(np.zeros((channels, samples), np.float32), np.zeros(samples, bool))

    firsts = [round(window.start * rate) for window in windows]
    waiting = deque(sorted(range(len(windows)), key=firsts.__getitem__))
    started: dict[int, Excerpt] = {}
    for first, waveform in pieces:
        end = first + waveform.shape[1]
        while waiting and firsts[waiting[0]] < end:
            index = waiting.popleft()
            started[index] = blank(index)
        for index, excerpt in list(started.items()):
            offset, samples = first - firsts[index], windows[index].samples
            if (low := max(offset, 0)) < (high := min(end - firsts[index], samples)):
                excerpt.waveform[:, low:high] = waveform[:, low - offset : high - offset]  # mono fills both sides
                excerpt.covered[low:high] = True
            if high == samples:
                yield index, started.pop(index)
        if not started and not waiting:
            return
    yield from started.items()
    yield from ((index, blank(index)) for index in waiting)
