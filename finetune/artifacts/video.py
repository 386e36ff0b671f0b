"""Video files that browsers and players show in their true colours."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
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


def write_video(path: Path | str, frames: ArrayLike, fps: float, *, draft: bool = False) -> None:
    """Write uint8 sRGB `frames` [F,H,W,3], an array or a CPU tensor, as an H.264 MP4.

    Browsers need even sides, so an odd side gets its last row or column twice. A `draft` is coarser, and quicker.
    """
    pixels = np.asarray(frames)
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3 or not pixels.size:
        raise ValueError(f"Frames must be uint8 [F,H,W,3] and not empty, not {pixels.dtype} {list(pixels.shape)}.")
    if not 0.01 <= fps <= 1000:
        raise ValueError(f"The frame rate must be from 0.01 to 1000, not {fps}.")
    padding = ((0, pixels.shape[1] % 2), (0, pixels.shape[2] % 2), (0, 0))
    with (
        atomic_file(Path(path)) as partial,
        av.open(str(partial.absolute()), "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate=rate, options=dict(_DRAFT if draft else _OPTIONS))
        stream.height, stream.width = pixels.shape[1] + padding[0][1], pixels.shape[2] + padding[1][1]
        stream.pix_fmt = "yuv420p"
        for picture in pixels:
            frame = av.VideoFrame.from_ndarray(np.pad(picture, padding, mode="edge"), format="rgb24")
            frame = frame.reformat(
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=_EXACT,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_picture(path: Path, frames: np.ndarray, fps: float) -> None:
    """As `write_video`, but a path that ends in `.png` gets the first frame as a still."""
    if path.suffix != ".png":
        write_video(path, frames, fps)
        return
    with atomic_file(path) as partial:
        Image.fromarray(frames[0]).save(partial, format="PNG")
