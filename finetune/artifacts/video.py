"""Video files that browsers and players show in their true colours, with their sound in time."""

from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, Interpolation
from numpy.typing import ArrayLike
from PIL import Image

from finetune.core.files import atomic_file

# Players guess the colours of an untagged file from its size, and guess differently.
_TAGS = "colormatrix=bt709:colorprim=bt709:transfer=iec61966-2-1:fullrange=off"
# With x264's CPU-specific shortcuts, equal frames can give unequal files, even within one process.
_OPTIONS = {"crf": "16", "x264-params": f"{_TAGS}:cpu-independent=1"}
_DRAFT = {"crf": "24", "preset": "veryfast", "x264-params": _TAGS}
_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP
_LAYOUTS = {1: "mono", 2: "stereo"}
_AAC_RATES = (16000, 22050, 24000, 32000, 44100, 48000)  # those that all browsers play; others become the last
_BIT_RATE = 96_000  # of each channel


class Take(NamedTuple):
    """Pictures and their sound, as `write_video` describes them."""

    frames: ArrayLike
    audio: ArrayLike | None = None
    sample_rate: int | None = None


def write_video(
    path: Path | str,
    frames: ArrayLike,
    fps: float,
    *,
    audio: ArrayLike | None = None,
    sample_rate: int | None = None,
    draft: bool = False,
) -> None:
    """Write uint8 sRGB `frames` [F,H,W,3], an array or a CPU tensor, as an H.264 MP4.

    Browsers need even sides, so an odd side gets its last row or column twice. A `draft` is coarser, and quicker.
    `audio` is [channels,samples] in [-1, 1], from the first frame on. It is cut or padded to end with the last.
    """
    write_takes(path, [Take(frames, audio, sample_rate)], fps, draft=draft)


def write_takes(path: Path | str, takes: Iterable[Take], fps: float, *, draft: bool = False) -> None:
    """One video of takes of one size, read one at a time. If the first has sound all must, at any rates."""
    if not 0.01 <= fps <= 1000:
        raise ValueError(f"The frame rate must be from 0.01 to 1000, not {fps}.")
    checked = (_checked(take, fps) for take in takes)
    pixels, sound = next(checked)
    padding = ((0, pixels.shape[1] % 2), (0, pixels.shape[2] % 2), (0, 0))
    with (
        atomic_file(Path(path)) as partial,
        av.open(str(partial.absolute()), "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate=rate, options=dict(_DRAFT if draft else _OPTIONS))
        stream.height, stream.width = pixels.shape[1] + padding[0][1], pixels.shape[2] + padding[1][1]
        stream.pix_fmt = "yuv420p"
        soundtrack = None if sound is None else _Soundtrack(container, sound)
        for pictures, own_sound in chain([(pixels, sound)], checked):
            if soundtrack:
                soundtrack.add(own_sound)
            for picture in pictures:
                container.mux(stream.encode(_as_yuv(np.pad(picture, padding, mode="edge"))))
        container.mux(stream.encode())
        if soundtrack:
            soundtrack.finish()


def _checked(take: Take, fps: float) -> tuple[np.ndarray, av.AudioFrame | None]:
    pixels = np.asarray(take.frames)
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3 or not pixels.size:
        raise ValueError(f"Frames must be uint8 [F,H,W,3] and not empty, not {pixels.dtype} {list(pixels.shape)}.")
    return pixels, None if take.audio is None else _sound(take.audio, take.sample_rate, len(pixels) / fps)


def _as_yuv(picture: np.ndarray) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(picture, format="rgb24").reformat(
        format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG, interpolation=_EXACT
    )


def _sound(audio: ArrayLike, sample_rate: int | None, seconds: float) -> av.AudioFrame:
    waveform = np.asarray(audio)
    if waveform.dtype.kind != "f" or waveform.ndim != 2 or len(waveform) not in _LAYOUTS:
        raise ValueError(f"Audio must be floats, [1 or 2,samples], not {waveform.dtype} {list(waveform.shape)}.")
    if not sample_rate or sample_rate < 1:
        raise ValueError(f"Audio needs its `sample_rate` in Hz, not {sample_rate}.")
    fitted = np.zeros((len(waveform), max(1, round(seconds * sample_rate))), np.float32)
    # A model that has diverged makes NaN, which the encoder refuses. Its picture is still worth seeing.
    fitted[:, : waveform.shape[1]] = np.nan_to_num(waveform[:, : fitted.shape[1]]).clip(-1, 1)
    sound = av.AudioFrame.from_ndarray(fitted, format="fltp", layout=_LAYOUTS[len(fitted)])
    sound.sample_rate, sound.time_base, sound.pts = sample_rate, Fraction(1, sample_rate), 0
    return sound


class _Soundtrack:
    """AAC starts with a frame of padding. The muxer's edit list skips it, as long as the sound starts at time 0."""

    def __init__(self, container: OutputContainer, like: av.AudioFrame) -> None:
        rate = like.sample_rate if like.sample_rate in _AAC_RATES else _AAC_RATES[-1]
        self._container, self._stream = container, container.add_stream("aac", rate=rate, layout=like.layout)
        self._stream.bit_rate = _BIT_RATE * like.layout.nb_channels
        self._samples = 0

    def add(self, sound: av.AudioFrame | None) -> None:
        stream = self._stream
        resampler = av.AudioResampler("fltp", stream.layout, stream.rate)
        for part in (*resampler.resample(sound), *resampler.resample(None)):
            part.pts, part.time_base = self._samples, Fraction(1, stream.rate)
            self._samples += part.samples
            self._container.mux(stream.encode(part))

    def finish(self) -> None:
        self._container.mux(self._stream.encode())


def write_picture(path: Path, frames: np.ndarray, fps: float) -> None:
    """As `write_video`, but a path that ends in `.png` gets the first frame as a still."""
    if path.suffix != ".png":
        write_video(path, frames, fps)
        return
    with atomic_file(path) as partial:
        Image.fromarray(frames[0]).save(partial, format="PNG")
