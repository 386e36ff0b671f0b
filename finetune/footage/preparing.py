"""`finetune prepare`: list the files, give the new ones rows, caption the rows that have no caption, and show them."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from finetune.data.media.facts import Cut, Media
from finetune.errors import UserError
from finetune.footage.captioner import Captioner, CaptionError
from finetune.footage.listing import list_files, update_table
from finetune.footage.sheet.of_rows import add_previews, write_sheet
from finetune.footage.sheet.page import Sheet, fit
from finetune.footage.table import NAME, Clip, Table
from finetune.footage.workspace import Workspace, warn_about

_SAVE_EVERY_SECONDS = 20
_CAPTION_SIDE, _CAPTION_FRAMES = 640, 8


def prepare(
    paths: Sequence[Path], output: Path, load_captioner: Callable[[], Captioner] | None, workers: int | None = None
) -> list[str]:
    """Write or update the table and the contact sheet in `output`, and return the lines that sum them up."""
    _check_places(paths, output)
    sheet, work = Sheet(output), Workspace(output, workers)
    with work.locked():
        update_table(list_files(paths, work), work)
        warn_about((path, f"not in the table, since {reason}") for path, reason in work.unused.items())
        if not Table(output).entries:
            raise UserError(f"None of the files can be used, so {output / NAME} has no rows.")
        add_previews(sheet, work)
        try:
            if load_captioner:
                _add_captions(load_captioner, work)
        finally:
            summary = write_sheet(sheet, work)
    return summary


def _check_places(paths: Sequence[Path], output: Path) -> None:
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Name a folder of videos and pictures, or single files.")
        if path.resolve() in (output.resolve(), output.resolve() / NAME):
            raise UserError(
                f"--output is {output}, which is also what is read, and originals are never changed. Name a folder "
                f"of its own, such as {output.resolve().name}-prepared."
            )


def _add_captions(load_captioner: Callable[[], Captioner], work: Workspace) -> None:
    entries = [entry for entry in Table(work.folder).entries if not entry.captions and not entry.is_skipped]
    requests = work.requests(entries, _frames_to_caption)
    if not requests:
        return
    captioner, saved_at = load_captioner(), time.monotonic()
    captions: dict[Clip, list[str]] = {}
    try:
        with closing(work.frames("Captioning", requests)) as decoded:
            for clip, frames in decoded:
                try:
                    captions[clip] = [captioner.describe(frames, requests[clip].cut.fps)]
                except CaptionError as error:
                    work.failures[clip] = f"the captioner failed: {error}; the same command tries again"
                if time.monotonic() - saved_at >= _SAVE_EVERY_SECONDS:
                    _save(captions, work.folder)
                    captions, saved_at = {}, time.monotonic()
    finally:
        _save(captions, work.folder)


def _save(captions: dict[Clip, list[str]], folder: Path) -> None:
    table = Table(folder)  # with what the user has changed meanwhile
    table.fill_captions(captions)
    table.save()


def _frames_to_caption(media: Media, start: float, seconds: float) -> Cut:
    """About one a second. An even number, since some models look at frames in pairs."""
    size = fit(media.shown.height, media.shown.width, _CAPTION_SIDE)
    if media.probe.frames == 1:
        return Cut(0.0, 0.0, 1, *size, background=255)
    frames = min(_CAPTION_FRAMES, 2 * max(1, round(seconds / 2)))
    return Cut(start + seconds / frames / 2, frames / seconds, frames, *size, background=255)
