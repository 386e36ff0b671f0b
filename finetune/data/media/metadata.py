"""A picture's metadata, which may be damaged or huge while its pixels are sound."""

import struct
import warnings
import zlib

from PIL import ExifTags, Image

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_JPEG_SCAN = 0xDA
# Application segments, but for EXIF's and for Adobe's, which says how the colours are stored.
_JPEG_NOTES = frozenset(range(0xE0, 0xF0)) - {0xE1, 0xEE}


def orientation_of(picture: Image.Image) -> int | None:
    """The EXIF orientation, which is 1 for an upright picture; None if the EXIF data cannot be read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return int(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow reports damage with nearly every type there is
        return None


def upright(picture: Image.Image, orientation: int | None) -> Image.Image:
    """A copy. `ImageOps.exif_transpose` also writes all the other tags anew, and fails on any that is malformed."""
    return picture.transpose(_TURNS[orientation]) if orientation in _TURNS else picture.copy()


def without_notes(data: bytes) -> bytes:
    """A PNG or a JPEG without the parts that its pixels do not depend on. Other formats stay as they are."""
    if data.startswith(b"\x89PNG"):
        return _bare_png(data)
    return _bare_jpeg(data) if data.startswith(b"\xff\xd8") else data


def _bare_png(data: bytes) -> bytes:
    kept, at = [data[:8]], 8
    while at + 12 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        chunk = data[at : at + size + 12]
        is_needed = kind[:1].isupper() or kind in (b"tRNS", b"acTL", b"fcTL", b"fdAT")
        if is_needed or (kind not in _PNG_TEXT and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])):
            kept.append(chunk)
        at += size + 12
    return b"".join([*kept, data[at:]])


def _bare_jpeg(data: bytes) -> bytes:
    kept, at = [data[:2]], 2
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != _JPEG_SCAN:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1] not in _JPEG_NOTES:
            kept.append(data[at:end])
        at = end
    return b"".join([*kept, data[at:]])
