"""Reading what a video is given besides its prompt: frames, inputs and extras, cut as a training sample's are."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

from finetune.core.geometry import Geometry, Size
from finetune.data.media.facts import BadMedia, Cut, Location, Probe
from finetune.data.media.reading import frames_in, letterbox_cut, on_white, probe_media, read_cuts
from finetune.errors import UserError

Given = str | Path | ArrayLike  # a file, or from Python the values themselves

_WHITE = 255


def read_still(path: str | Path, height: int, width: int) -> np.ndarray:
    """A still, or a clip's first frame, turned, scaled and cropped as a training sample is: uint8 [1,H,W,3]."""
    return _File(path, "image").read(Cut(0, 0, 1, height, width, _WHITE))


def read_ending(path: str | Path, size: Size, fps: float, geometry: Geometry) -> np.ndarray:
    """The last frames of a clip: as many as fill whole latent frames, up to those of `size`."""
    file, (most, height, width) = _File(path, "clip"), size
    available = file.frames_at(fps)
    frames = (min(available, most) - 1) // geometry.time * geometry.time + 1
    return file.read(Cut((available - frames) / fps, fps, frames, height, width, _WHITE))


def read_input(
    name: str, given: Given, size: Size, fps: float, geometry: Geometry, *, aligned: bool, background: int
) -> np.ndarray:
    """One of `data.inputs` for a video of this size. An aligned clip is matched by time, and a still is held."""
    frames, height, width = size
    if not isinstance(given, str | Path):
        return _checked_pixels(name, np.asarray(given), size, aligned)
    file = _File(given, name)
    available = file.frames_at(fps)
    if not aligned:
        frames, height, width = geometry.free_size((available, file.probe.height, file.probe.width), size)
    elif file.probe.frames > 1 and available < frames:
        raise UserError(
            f"The {name} {given} is too short: it fills {available} frames at {fps:g} fps, and the video has {frames}."
        )
    return file.read(Cut(0, fps, frames, height, width, background))


def read_reference(name: str, given: Given, height: int, width: int) -> np.ndarray:
    """A letterboxed input: one still of any size, whole and on white, as uint8 [1,H,W,3]."""
    if isinstance(given, str | Path):
        file = _File(given, name)
        return on_white(file.read(letterbox_cut(file.probe, height, width)), height, width)
    pixels = np.asarray(given)
    still = pixels[0] if pixels.ndim == 4 and len(pixels) == 1 else pixels
    if still.dtype != np.uint8 or still.shape[2:] != (3,) or not still.size:
        raise UserError(f"The {name} is {pixels.dtype} {list(pixels.shape)}. It must be a file, or uint8 [H, W, 3].")
    return np.array(ImageOps.pad(Image.fromarray(still), (width, height), color="white"))[None]


def read_extra(name: str, given: Given, frames: int, *, per_frame: bool) -> np.ndarray:
    """fp32: a number, or one row for each frame of the video. Rows past its end are not used."""
    try:
        is_file = isinstance(given, str | Path) and Path(given).suffix.lower() == ".npy"
        values = np.load(Path(str(given)).expanduser(), allow_pickle=False) if is_file else given
        numbers = np.array(values, np.float32)
    except OSError as error:
        raise UserError(f"The `{name}` in {given!s} cannot be read: {error.strerror or error}.") from None
    except (ValueError, TypeError, EOFError):
        raise UserError(f"`{name}` must be numbers, or a .npy file of numbers, not {str(given)[:80]!r}.") from None
    if not np.isfinite(numbers).all():
        raise UserError(f"`{name}` holds a value that is not finite.")
    if not per_frame:
        if numbers.size != 1:
            raise UserError(f"`{name}` is a scalar in `data.extras`, but {numbers.size} numbers were given.")
        return numbers.reshape(())
    rows = len(numbers) if numbers.ndim else 1
    if rows < frames or not numbers.ndim:
        raise UserError(f"`{name}` needs a row for each of the video's {frames} frames, but it has {rows}.")
    return numbers[:frames]


def _checked_pixels(name: str, pixels: np.ndarray, size: Size, aligned: bool) -> np.ndarray:
    frames, height, width = size
    clip = pixels[None] if pixels.ndim == 3 else pixels
    if clip.dtype != np.uint8 or clip.shape[1:] != (height, width, 3) or (aligned and len(clip) not in (1, frames)):
        raise UserError(
            f"The {name} is {pixels.dtype} {list(pixels.shape)}. It must be a file, or uint8 frames "
            f"[{frames if aligned else 'F'}, {height}, {width}, 3]."
        )
    return clip.repeat(frames, axis=0) if aligned and len(clip) == 1 else np.array(clip)


class _File:
    def __init__(self, path: str | Path, subject: str) -> None:
        self._location, self._subject = Location(str(Path(path).expanduser())), f"The {subject} {path}"
        try:
            self.probe: Probe = probe_media(self._location)
        except (OSError, BadMedia) as error:
            raise self._unusable(error) from None

    def frames_at(self, fps: float) -> int:
        return frames_in(self.probe.duration, fps) if self.probe.frames > 1 else 1

    def read(self, cut: Cut) -> np.ndarray:
        try:
            ((_, pixels, _),) = read_cuts(self._location, self.probe, [cut])
        except (OSError, BadMedia) as error:
            raise self._unusable(error) from None
        return pixels

    def _unusable(self, error: Exception) -> UserError:
        return UserError(f"{self._subject} cannot be used: {getattr(error, 'strerror', None) or error}.")
