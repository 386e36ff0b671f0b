"""Stills and animated images, through Pillow."""

import io
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageSequence

from finetune.data.media.colour import HDR_TRANSFERS, composite, tone_map
from finetune.data.media.facts import MAX_PIXELS, BadMedia, Inspection, Probe, Render, check_pixels
from finetune.data.media.metadata import orientation_of, upright, without_notes
from finetune.data.media.timeline import timeline_of

_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF")
# The further pictures of a JPEG, a TIFF or a HEIC photo are thumbnails, depth maps or pages, not motion.
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftypmif1")


def is_image(head: bytes) -> bool:
    """Whether a file that starts with these bytes is one for Pillow."""
    marks = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"BM", b"II*\0", b"MM\0*")
    return head.startswith(marks) or head[8:12] in (b"WEBP", b"avif", b"avis") or head[4:12] in _HEIF_BRANDS


class ImageReader:
    def __init__(self, file: BinaryIO) -> None:
        self._has_bad_metadata = False
        try:
            self._image = _load(file)
        except (BadMedia, ValueError, SyntaxError):
            file.seek(0)
            whole = file.read()
            if (bare := without_notes(whole)) == whole:
                raise
            self._image, self._has_bad_metadata = _load(io.BytesIO(bare)), True

    def close(self) -> None:
        self._image.close()

    def inspect(self) -> Inspection:
        times, duration, alpha = [], 0.0, False
        for picture, seconds in self._pictures():
            times.append(duration)
            duration += seconds
            alpha = alpha or (picture.has_transparency_data and np.asarray(picture.convert("RGBA"))[..., 3].min() < 255)
        duration = duration if len(times) > 1 else 0.0
        probe = Probe(*picture.size, len(times), times[-1], duration, _hdr_transfer(picture), bool(alpha))
        notices = []
        if self._has_bad_metadata:
            notices.append("some of its metadata is damaged or huge, and is ignored; check that it is upright")
        if self._image.format == "TIFF" and getattr(self._image, "is_animated", False):
            notices.append("it has several pages, and only the first is used")
        return Inspection(probe, timeline_of(times), tuple(notices))

    def frames(self, probe: Probe) -> Iterator[tuple[float, Render]]:
        time = 0.0
        for picture, seconds in self._pictures():
            yield time, partial(_render, picture)
            time += seconds

    def _pictures(self) -> Iterator[tuple[Image.Image, float]]:
        """Each frame, upright, and how long it stays."""
        orientation = orientation_of(self._image)
        self._has_bad_metadata |= orientation is None
        for frame in ImageSequence.Iterator(self._image) if self._image.format in _ANIMATED else [self._image]:
            picture = upright(frame, orientation)
            milliseconds = frame.info.get("duration") or 0
            # Browsers show such frames for a tenth of a second, and GIFs are made for browsers.
            yield picture, milliseconds / 1000 if milliseconds > 10 else 0.1


def _load(file: BinaryIO) -> Image.Image:
    formats: tuple[str, ...] = _FORMATS
    if file.read(12)[4:] in _HEIF_BRANDS:
        from pillow_heif import register_heif_opener  # here, since every decoding worker would wait for it

        register_heif_opener()
        formats += ("HEIF",)
    try:
        with warnings.catch_warnings(action="ignore"):  # of large pictures, which are checked below, and of metadata
            image = Image.open(file, formats=formats)
    except Image.DecompressionBombError:
        raise BadMedia(f"it is over the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except Image.UnidentifiedImageError:
        raise BadMedia("it cannot be decoded: its header is damaged") from None
    check_pixels(*image.size)
    image.load()
    return image


def _hdr_transfer(picture: Image.Image) -> str | None:
    """Cameras tag their HDR photos in HEIF as they tag video."""
    return HDR_TRANSFERS.get(picture.info.get("nclx_profile", {}).get("transfer_characteristics"))


def _render(picture: Image.Image, height: int, width: int, background: int) -> np.ndarray:
    if picture.mode.startswith(("I", "F")):
        levels = np.asarray(picture, np.float32) * (255 if picture.mode == "F" else 1 / 257)
        picture = Image.fromarray(np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8))
    if transfer := _hdr_transfer(picture):
        signal = np.asarray(picture.convert("RGB").resize((width, height), Image.Resampling.BICUBIC), np.uint16)
        return tone_map(signal * 257, transfer)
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
