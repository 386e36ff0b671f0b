"""Several videos of one size, side by side in one, with a label on each row and column."""

import textwrap
from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from finetune.artifacts.video import Take

_LIMIT = (2048, 3584)  # height and width of all the cells together: what players decode, with room for the labels
_NARROWEST = 128  # a cell is at least as wide as its label
_WIDEST_LABEL = 360  # of a row
_MAX_LINES = 3  # to which one line of a label is wrapped
_GAP = 4
_PAPER, _INK, _HEARD = (24, 24, 24), (240, 240, 240), (255, 200, 0)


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
        self._sounds: dict[tuple[int, int], tuple[ArrayLike, int | None]] = {}  # by row and column

    def place(self, row: int, column: int, video: Take) -> None:
        if video.audio is not None:
            self._sounds[row, column] = video.audio, video.sample_rate
        top, left = self._corner(row, column)
        for frame, picture in zip(self.frames, np.asarray(video.frames), strict=True):
            cell = Image.fromarray(picture).resize((self._width, self._height), self._resampling)
            frame[top : top + self._height, left : left + self._width] = cell

    def takes(self) -> Iterator[Take]:
        """Several sounds at once would be noise, so the grid plays once for each, and outlines the cell that is heard.

        A large grid takes gigabytes. All takes are therefore one array, which holds only until the next is asked for.
        """
        if not self._sounds:
            yield Take(self.frames)
        for cell, sound in sorted(self._sounds.items()):
            self._outline(*cell, _HEARD)
            yield Take(self.frames, *sound)
            self._outline(*cell, _PAPER)

    def _outline(self, row: int, column: int, colour: tuple[int, int, int]) -> None:
        top, left = self._corner(row, column)
        around = self.frames[:, top - _GAP : top + self._height + _GAP, left - _GAP : left + self._width + _GAP]
        around[:, :_GAP] = around[:, -_GAP:] = around[:, :, :_GAP] = around[:, :, -_GAP:] = colour

    def _corner(self, row: int, column: int) -> tuple[int, int]:
        return self._top + row * (self._height + _GAP), self._left + column * (self._width + _GAP)


def _wrapped(label: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, pixels: int) -> str:
    for letters in range(80, 3, -1):
        parts = (textwrap.wrap(part, letters, max_lines=_MAX_LINES, placeholder="...") for part in label.split("\n"))
        lines = [line for part in parts for line in part]
        if all(font.getlength(line) <= pixels for line in lines):
            break
    return "\n".join(lines)
