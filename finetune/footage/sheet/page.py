"""Writes the sheet's page, and the small clips and pictures that it shows."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from PIL import Image

from finetune.artifacts.video import write_video
from finetune.core.files import atomic_file, write_text
from finetune.data.sources.disk import SHEET_FOLDER
from finetune.errors import UserError, writing_to

SIDE = 384  # pixels: the longer side of what the sheet shows
_SIGNATURE = b'<meta name="generator" content="reeltune contact sheet">'
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(mp4|jpg)")
_REMEDY = "name another folder"


class View(NamedTuple):
    label: str
    url: str


class Card(NamedTuple):
    path: str
    captions: Sequence[str] = ()
    views: Sequence[View] = ()  # the sample, then its mask and inputs
    facts: Sequence[str] = ()  # such as its times and size
    warnings: Sequence[str] = ()
    group: str = ""  # what it can be picked by, such as its bucket
    is_left_out: bool = False


def fit(height: int, width: int, side: int = SIDE) -> tuple[int, int]:
    """That shape, no longer than `side`."""
    scale = min(1.0, side / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


class Sheet:
    """`folder/index.html`. What it shows lies in one subfolder, each file named by a key of its content."""

    def __init__(self, folder: Path) -> None:
        self.path, self._media = folder / "index.html", folder / SHEET_FOLDER
        with writing_to(folder, _REMEDY):
            if self.path.exists() and _SIGNATURE not in self.path.read_bytes():
                raise UserError(f"{self.path} is not a contact sheet, and would be lost. Move it, or {_REMEDY}.")
            files = [file for file in self._media.glob("*") if _OWN_FILE.fullmatch(file.name)]
        self._files = {file.stem: file for file in files}

    def views(self, keys: Mapping[str, str]) -> list[View]:
        """For each label, what was added under its key, now or by an earlier command."""
        files = {label: self._files[key] for label, key in keys.items() if key in self._files}
        return [View(label, f"{SHEET_FOLDER}/{file.name}") for label, file in files.items()]

    def add(self, key: str, frames: np.ndarray, fps: float) -> None:
        """uint8 [F,H,W,3], to be shown as a clip or, if it is one frame, as a picture."""
        if key in self._files:
            return
        frames = frames if fps else frames[:1]  # a still that is held for the length of a clip
        size = fit(*frames.shape[1:3])[::-1]
        pictures = [Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR) for frame in frames]
        file = self._media / f"{key}.{'mp4' if len(frames) > 1 else 'jpg'}"
        with writing_to(self._media, _REMEDY):
            if len(frames) > 1:
                write_video(file, np.array(pictures), fps, draft=True)
            else:
                with atomic_file(file) as partial:
                    pictures[0].save(partial, quality=90)
        self._files[key] = file

    def write(self, title: str, summary: Sequence[str], cards: Sequence[Card]) -> None:
        """Write the page, and remove the files that only an earlier page showed."""
        script = _asset("page.js")
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        page = environment.from_string(_asset("page.html.jinja")).render(
            style=_asset("page.css"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            title=title,
            summary=summary,
            cards=[card._asdict() for card in cards],
        )
        shown = {view.url for card in cards for view in card.views}
        with writing_to(self.path.parent, _REMEDY):
            write_text(self.path, page)
            for key in [key for key, file in self._files.items() if f"{SHEET_FOLDER}/{file.name}" not in shown]:
                self._files.pop(key).unlink(missing_ok=True)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
