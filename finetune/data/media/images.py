"""Stills and animated images, through Pillow."""

import io
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps, ImageSequence

from finetune.data.media.colour import composite
from finetune.data.media.facts import MAX_PIXELS, BadMedia, Probe, Render, check_pixels

_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF")
# The further pictures of a JPEG or a TIFF are thumbnails, depth maps or pages, not motion.
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")


def is_image(head: bytes) -> bool:
    """Whether a file that starts with these bytes is one for Pillow."""
    marks = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"BM", b"II*\0", b"MM\0*")
    return head.startswith(marks) or head[8:12] in (b"WEBP", b"avif", b"avis")


class ImageReader:
    def __init__(self, file: BinaryIO) -> None:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                self._image = Image.open(file, formats=_FORMATS)
        except Image.DecompressionBombError:
            raise BadMedia(f"it is over the limit of {MAX_PIXELS:,} pixels; scale it down") from None
        except Image.UnidentifiedImageError:
            raise BadMedia("it cannot be decoded: its header is damaged") from None
        check_pixels(*self._image.size)

    def close(self) -> None:
        self._image.close()

    def probe(self) -> Probe:
        frames, last, duration, alpha = 0, 0.0, 0.0, False
        for picture, seconds in self._pictures():
            frames, last, duration = frames + 1, duration, duration + seconds
            alpha = alpha or (picture.has_transparency_data and np.asarray(picture.convert("RGBA"))[..., 3].min() < 255)
        return Probe(*picture.size, frames, last, duration if frames > 1 else 0.0, alpha=bool(alpha))

    def frames(self, probe: Probe) -> Iterator[tuple[float, Render]]:
        time = 0.0
        for picture, seconds in self._pictures():
            yield time, partial(_render, picture)
            time += seconds

    def _pictures(self) -> Iterator[tuple[Image.Image, float]]:
        """Each frame, upright, and how long it stays."""
        for frame in ImageSequence.Iterator(self._image) if self._image.format in _ANIMATED else [self._image]:
            picture = ImageOps.exif_transpose(frame)
            milliseconds = frame.info.get("duration") or 0
            # Browsers show such frames for a tenth of a second, and GIFs are made for browsers.
            yield picture, milliseconds / 1000 if milliseconds > 10 else 0.1


def _render(picture: Image.Image, height: int, width: int, background: int) -> np.ndarray:
    if picture.mode.startswith(("I", "F")):
        levels = np.asarray(picture, np.float32) * (255 if picture.mode == "F" else 1 / 257)
        picture = Image.fromarray(np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8))
    flat = _in_srgb(picture)
    if picture.has_transparency_data:
        flat.putalpha(picture.convert("RGBA").getchannel("A"))
        flat = Image.fromarray(composite(np.asarray(flat), background))
    return np.asarray(flat.resize((width, height), Image.Resampling.BICUBIC))


def _in_srgb(picture: Image.Image) -> Image.Image:
    """Phones save Display P3, and print shops CMYK. Viewers ignore a broken profile, and so do we."""
    plain = (picture.convert("RGBA") if picture.has_transparency_data else picture).convert("RGB")
    if profile := picture.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError):
            source = picture if picture.mode == "CMYK" else plain
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(source, io.BytesIO(profile), srgb, outputMode="RGB") or plain
    return plain
