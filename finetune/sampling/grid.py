"""Several videos of one size, side by side in one, with a label on each row and column."""

import textwrap
from collections.abc import Sequence
from math import ceil

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

_LIMIT = (2048, 3584)  # height and width of all the cells together: what players decode, with room for the labels
_NARROWEST = 128  # a cell is at least as wide as its label
_WIDEST_LABEL = 360  # of a row
_MAX_LINES = 3  # to which one line of a label is wrapped
_GAP = 4
_PAPER, _INK = (24, 24, 24), (240, 240, 240)


class Grid:
    def __init__(self, rows: Sequence[str], columns: Sequence[str], size: tuple[int, int, int]) -> None:
        """`size` is each video's frames, height and width. Cells shrink to fit a 4K screen; tiny ones grow."""
        frames, height, width = size
        scale = min(ceil(_NARROWEST / width), _LIMIT[0] / (len(rows) * height), _LIMIT[1] / (len(columns) * width))
        self._height, self._width = max(1, int(height * scale)), max(1, int(width * scale))
        self._resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
        font = ImageFont.load_default(min(32, max(14, self._width // 16)))
        margin = int(font.getlength("M"))
        rows = [_wrapped(label, font, _WIDEST_LABEL) for label in rows]
        columns = [_wrapped(label, font, self._width - _GAP) for label in columns]
        measure = ImageDraw.Draw(Image.new("RGB", (1, 1))).textbbox
        self._top = 2 * margin + ceil(max(measure((0, 0), label, font)[3] for label in columns))
        self._left = 2 * margin + ceil(max(measure((0, 0), label, font)[2] for label in rows))

        sheet = Image.new("RGB", self._corner(len(rows), len(columns))[::-1], _PAPER)
        draw = ImageDraw.Draw(sheet)
        for row, label in enumerate(rows):
            draw.text((margin, self._corner(row, 0)[0] + self._height / 2), label, _INK, font, anchor="lm")
        for column, label in enumerate(columns):
            middle = self._corner(0, column)[1] + self._width / 2
            draw.text((middle, self._top - margin), label, _INK, font, anchor="md", align="center")
        self.frames: NDArray[np.uint8] = np.repeat(np.asarray(sheet)[None], frames, axis=0)  # [F,H,W,3]

    def place(self, row: int, column: int, video: ArrayLike) -> None:
        """`video` is uint8 [F,H,W,3]."""
        top, left = self._corner(row, column)
        for frame, picture in zip(self.frames, np.asarray(video), strict=True):
            cell = Image.fromarray(picture).resize((self._width, self._height), self._resampling)
            frame[top : top + self._height, left : left + self._width] = cell

    def _corner(self, row: int, column: int) -> tuple[int, int]:
        return self._top + row * (self._height + _GAP), self._left + column * (self._width + _GAP)


def _wrapped(label: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, pixels: int) -> str:
    for letters in range(80, 3, -1):
        parts = (textwrap.wrap(part, letters, max_lines=_MAX_LINES, placeholder="...") for part in label.split("\n"))
        lines = [line for part in parts for line in part]
        if all(font.getlength(line) <= pixels for line in lines):
            break
    return "\n".join(lines)
