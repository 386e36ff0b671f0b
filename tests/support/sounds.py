"""Small clips with sound for tests. A waveform is fp32 [channels,samples], at `RATE` unless a call says otherwise."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from tests.support.media import write_clip

RATE = 48_000
CODECS = {".webm": "libopus", ".avi": "pcm_s16le", ".mpg": "mp2"}
LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}


def tone(seconds, hertz=440.0, *, rate=RATE, channels=1, level=0.5):
    wave = level * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)
    return np.tile(wave.astype(np.float32), (channels, 1))


def click(seconds, at, *, rate=RATE, channels=1):
    """Silence but for 4 ms of a 2 kHz tone, which every codec and sample rate keeps."""
    waveform = np.zeros((channels, round(seconds * rate)), np.float32)
    burst, first = tone(0.004, 2000, rate=rate, level=0.8), round(at * rate)
    waveform[:, first : first + burst.shape[1]] = burst
    return waveform


def write_sounding_clip(path, frames=9, height=32, width=32, fps=24, seed=0, caption=None, hertz=None):
    """As `write_clip`, with a stereo tone that is unlike for each seed."""
    clip = write_clip(path, frames, height, width, fps, seed, caption)
    return add_track(clip, tone(frames / fps, hertz or 220 * (2 + seed % 12), channels=2))


def add_track(path, waveform, *, rate=RATE, codec=None, start=0.0, shift=0.0, gap=None, default=False):
    """Give a video file one more audio track, which begins `start` seconds after its first frame.

    `shift` moves the timestamps of all streams. In an MP4, what it moves before 0 is hidden by an edit list.
    The packets that begin within `gap`, a pair of times, are left out.
    """
    path = Path(path)
    whole = path.with_name(f"whole-{path.name}")
    with av.open(str(path)) as source, av.open(str(whole), "w", options={"fflags": "+bitexact"}) as container:
        copies = {stream.index: container.add_stream_from_template(stream) for stream in source.streams}
        layout = LAYOUTS[len(waveform)]
        track = container.add_stream(codec or CODECS.get(path.suffix, "aac"), rate=rate, layout=layout)
        if default:
            track.disposition = av.stream.Disposition.default
        packets = [packet for packet in source.demux() if packet.size]
        began = min(_seconds(packet) for packet in packets if packet.stream.type == "video")
        for packet in packets:
            ticks = round((shift - began) / packet.time_base)
            packet.pts, packet.dts = (None if time is None else time + ticks for time in (packet.pts, packet.dts))
            packet.stream = copies[packet.stream.index]
        interleaved = np.ascontiguousarray(waveform.T, np.float32).reshape(1, -1)
        sound = av.AudioFrame.from_ndarray(interleaved, format="flt", layout=layout)
        sound.sample_rate, sound.time_base, sound.pts = rate, Fraction(1, rate), round((start + shift) * rate)
        encoded = [*track.encode(sound), *track.encode()]
        container.mux(packets + [one for one in encoded if not (gap and gap[0] <= _seconds(one) - shift < gap[1])])
    return whole.replace(path)


def _seconds(packet):
    return float((packet.dts if packet.pts is None else packet.pts) * packet.time_base)
