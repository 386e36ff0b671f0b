"""Small media files for tests."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

CODECS = {".webm": "libvpx-vp9", ".avi": "mpeg4", ".mpg": "mpeg2video", ".wmv": "wmv2", ".flv": "flv"}


def pattern(frames, height, width, seed=0):
    """uint8 [F,H,W,3]: coloured waves that drift, unlike for each seed."""
    phase, speed, across, down = np.random.default_rng(seed).uniform(-1, 1, (4, 3))
    time, rows, columns = (axis[..., None] for axis in np.ogrid[:frames, :height, :width])
    wave = np.sin(3 * phase + 0.4 * speed * time + 6 * across * columns / width + 6 * down * rows / height)
    return (127.5 + 110 * wave).astype(np.uint8)


def write_frames(path, pixels, *, fps=16, times=None, codec=None, pix_fmt=None, options=None, prepare=None):
    """Encode RGB or RGBA arrays, or PyAV frames. `times` are seconds; `prepare(stream)` may tag the stream."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = codec or CODECS.get(path.suffix.lower(), "libx264")
    frames = [
        item
        if isinstance(item, av.VideoFrame)
        else av.VideoFrame.from_ndarray(item, ("rgb24", "rgba")[item.shape[2] - 3])
        for item in pixels
    ]
    rate = Fraction(fps).limit_denominator(1001)
    clock = 1 / rate if times is None else Fraction(1, 1000)
    with av.open(str(path), "w", options={"fflags": "+bitexact"}) as container:
        # x264's vector code can give unlike bytes for equal frames, and the order of samples follows their bytes.
        options = dict(options or {})
        if codec == "libx264":
            parameters = ":".join(filter(None, ["cpu-independent=1", options.pop("x264-params", None)]))
            options = {"crf": "10", "preset": "veryfast", "x264-params": parameters} | options
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.width, stream.height = frames[0].width, frames[0].height
        stream.pix_fmt = pix_fmt or ("yuv444p" if stream.width % 2 or stream.height % 2 else "yuv420p")
        stream.codec_context.time_base, stream.codec_context.thread_count = clock, 1
        if prepare:
            prepare(stream)
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base = index if times is None else round(times[index] * 1000), clock
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_clip(path, frames=9, height=32, width=32, fps=16, seed=0, caption=None):
    return _captioned(write_frames(path, pattern(frames, height, width, seed), fps=fps), caption)


def write_still(path, height=32, width=32, seed=0, caption=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pattern(1, height, width, seed)[0]).save(path)
    return _captioned(path, caption)


def _captioned(path, caption):
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path
