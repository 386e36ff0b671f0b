"""From a location to a file's facts, or to the frames of its samples.

The frame rate is changed by timestamp, so that motion keeps its speed.
"""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from math import floor, inf
from typing import Any, BinaryIO, TypeVar

import numpy as np
import xxhash
from PIL import Image

from finetune.data.media.facts import MAX_PIXELS, NOISE_LEVEL, BadMedia, Crop, Cut, Inspection, Location, Probe, Render
from finetune.data.media.images import ImageReader, is_image
from finetune.data.media.video import VideoReader

T = TypeVar("T")
_WHITE = 255


class _Stretch(io.RawIOBase):
    """Part of a file, as a file. It has no name, so FFmpeg goes by content and sees no protocol in it."""

    def __init__(self, file: io.FileIO, location: Location) -> None:
        self._file, self._start, self._at = file, location.offset, 0
        self._size = os.fstat(file.fileno()).st_size if location.size is None else location.size
        self.error: OSError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        try:
            self._file.seek(self._start + self._at)
            count = self._file.readinto(memoryview(buffer)[: self._size - self._at])
        except OSError as error:
            self.error = error
            raise
        self._at += count
        return count


@contextmanager
def open_location(location: Location) -> Iterator[BinaryIO]:
    with io.FileIO(location.file) as file:
        stretch = _Stretch(file, location)
        try:
            yield io.BufferedReader(stretch)
        finally:
            # A failing disk says nothing about the content, whatever a decoder made of it.
            if stretch.error:
                raise stretch.error


def digest_of(location: Location) -> str:
    digest = xxhash.xxh3_128()
    with open_location(location) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def probe_media(location: Location) -> Probe:
    return inspect_media(location).probe


def inspect_media(location: Location) -> Inspection:
    with open_reader(location) as reader:
        return reader.inspect()


def is_blank(location: Location, probe: Probe) -> bool:
    """Whether every frame is black or transparent."""
    with open_reader(location) as reader:
        return not any(render(probe.height, probe.width, 0).max() > NOISE_LEVEL for _, render in reader.frames(probe))


@contextmanager
def open_frames(location: Location, probe: Probe) -> Iterator[Iterator[tuple[float, Render]]]:
    """Every frame's time, and a function that draws it."""
    with open_reader(location) as reader:
        yield _to_the_end(reader.frames(probe), probe)


def cover_size(probe: Probe, height: int, width: int) -> tuple[int, int]:
    """The smallest size of the file's shape that covers `height` by `width`."""
    scale = max(height / probe.height, width / probe.width)
    return max(height, round(probe.height * scale)), max(width, round(probe.width * scale))


def read_cuts(
    location: Location,
    probe: Probe,
    cuts: Sequence[Cut],
    numbers: Sequence[list[int]] | None = None,
    crops: Sequence[Crop | None] | None = None,
) -> Iterator[tuple[int, np.ndarray, list[int]]]:
    """As each cut completes: its index, its uint8 frames [F,H,W,3] and their numbers in the file.

    One pass serves all the cuts, and holds only those that are open. `numbers` picks the frames in place of times.
    `crops` gives each cut the part of the picture that it is taken from.
    """
    picks: Sequence[Sequence[float]] = numbers or [moments(cut, probe) for cut in cuts]
    wanted = sorted((when, index, at) for index, row in enumerate(picks) for at, when in enumerate(row))
    started: dict[int, tuple[np.ndarray, list[int]]] = {}
    with open_reader(location) as reader:
        stream = enumerate(_to_the_end(reader.frames(probe), probe))
        frames = ((number if numbers else time, (number, render)) for number, (time, render) in stream)
        shown = shown_at([when for when, _, _ in wanted], frames)
        for (_, index, at), (_, (number, render)) in zip(wanted, shown, strict=True):
            cut = cuts[index]
            if at == 0:
                started[index] = np.empty((cut.frames, cut.height, cut.width, 3), np.uint8), []
            pixels, taken = started[index]
            pixels[at] = (
                pixels[at - 1]
                if taken[-1:] == [number]
                else _fitted(render, probe, cut, crops[index] if crops else None)
            )
            taken.append(number)
            if at == cut.frames - 1:
                yield index, *started.pop(index)


def read_letterboxed(location: Location, height: int, width: int) -> np.ndarray:
    """A file's first frame, whole and as large as fits, in the middle of a white one: uint8 [1,H,W,3]."""
    probe = probe_media(location)
    ((_, pixels, _),) = read_cuts(location, probe, [letterbox_cut(probe, height, width)], [[0]])
    return on_white(pixels, height, width)


def letterbox_cut(probe: Probe, height: int, width: int) -> Cut:
    """The first frame, at the largest size of its shape that fits inside `height` by `width`."""
    scale = min(height / probe.height, width / probe.width)
    return Cut(0.0, 0.0, 1, max(1, round(probe.height * scale)), max(1, round(probe.width * scale)), _WHITE)


def on_white(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Frames [F,H,W,3] in the middle of larger white ones."""
    rows, columns = height - pixels.shape[1], width - pixels.shape[2]
    margins = (0, 0), (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2), (0, 0)
    return np.pad(pixels, margins, constant_values=_WHITE)


def _fitted(render: Render, probe: Probe, cut: Cut, crop: Crop | None) -> np.ndarray:
    """Scaled to cover the cut, then cropped about the centre."""
    if crop:
        # Cropped before it is scaled, or the filter would smear a black bar into the edge.
        x, y, width, height = crop
        part = Image.fromarray(render(probe.height, probe.width, cut.background)[y : y + height, x : x + width])
        render, probe = partial(_resized, part), probe._replace(width=width, height=height)
    height, width = cover_size(probe, cut.height, cut.width)
    if height * width > MAX_PIXELS:
        raise BadMedia(f"it is {probe.width}x{probe.height}, too thin to fill {cut.width}x{cut.height}")
    top, left = (height - cut.height) // 2, (width - cut.width) // 2
    return render(height, width, cut.background)[top : top + cut.height, left : left + cut.width]


def _resized(picture: Image.Image, height: int, width: int, _background: int) -> np.ndarray:
    return np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC))


def _to_the_end(frames: Iterator[tuple[float, Render]], probe: Probe) -> Iterator[tuple[float, Render]]:
    """Refuse a stream that ends early, whose last frame would otherwise be trained on as a freeze."""
    time = None
    for time, render in frames:
        yield time, render
    if time is None or time < probe.last - 2.5 * probe.duration / probe.frames:
        raise BadMedia(f"it is damaged: decoding stops at {time or 0:.2f} s of {probe.duration:.2f} s")


@contextmanager
def open_reader(location: Location) -> Iterator[ImageReader | VideoReader]:
    with open_location(location) as file:
        head = file.read(64)
        file.seek(0)
        if not head:
            raise BadMedia("it is empty")
        if head.startswith(b"version https://git-lfs"):
            raise BadMedia("it is a Git LFS pointer; run `git lfs pull`")
        if head.startswith(b"\xff\x0a") or head[4:8] == b"JXL ":
            raise BadMedia("it is a JPEG XL picture, which cannot be read here; convert it to PNG")
        try:
            with closing(ImageReader(file) if is_image(head) else VideoReader(file)) as reader:
                yield reader
        except (BadMedia, MemoryError):
            raise
        except Exception as error:  # decoders report damage with nearly every type there is
            raise BadMedia(f"it cannot be decoded: {getattr(error, 'strerror', None) or error}") from error


def frames_in(seconds: float, fps: float) -> int:
    """How many frames at `fps` some footage fills. Rounded, since containers round their timestamps."""
    return max(1, floor(seconds * fps + 0.5))


def moments(cut: Cut, probe: Probe) -> list[float]:
    """The times at which to look at the source for each frame of `cut`."""
    if probe.fps is None or not cut.fps:
        return [0.0] * cut.frames
    # A little late, so that rounding or jitter in a timestamp does not show the frame before it again.
    late = 0.4 / max(cut.fps, probe.fps)
    return [cut.start + index / cut.fps + late for index in range(cut.frames)]


def shown_at(times: Sequence[float], frames: Iterable[tuple[float, T]]) -> Iterator[tuple[float, T]]:
    """For each of the rising `times`, the frame then on screen. Reads one frame past the last that it needs."""
    stream = iter(frames)
    if (shown := next(stream, None)) is None:
        return
    coming = next(stream, None)
    for time in times:
        while (coming[0] if coming else inf) <= time:
            shown, coming = coming or shown, next(stream, None)
        yield shown
