"""The sheet of `finetune prepare`: a card for each row of its table."""

from collections import Counter
from collections.abc import Sequence

from finetune.data.decoding import Request
from finetune.data.file_index import key_of
from finetune.data.media.facts import Cut, Media
from finetune.data.sources.record import Unusable
from finetune.errors import counted
from finetune.footage.sheet.page import Card, Sheet, fit
from finetune.footage.table import Entry, Table
from finetune.footage.workspace import Workspace, as_typed, warn_about

_FPS, _MAX_FRAMES = 12, 180  # a longer shot is sped up


def add_previews(sheet: Sheet, work: Workspace) -> None:
    requests = work.requests(Table(work.folder).entries, _frames_to_show)
    missing = {clip: request for clip, request in requests.items() if not sheet.views({"": _key(request)})}
    for clip, frames in work.frames("Writing previews", missing):
        sheet.add(_key(missing[clip]), frames, _FPS)


def write_sheet(sheet: Sheet, work: Workspace) -> list[str]:
    """Write the page, warn of the rows that have a problem, and return the summary that heads the page."""
    entries = Table(work.folder).entries
    work.probe(entry.clip.file for entry in entries)
    cards: list[Card] = []
    problems = []
    for entry in entries:
        card = Card(as_typed(entry.clip.file), entry.captions, warnings=entry.flags, is_left_out=entry.is_skipped)
        try:
            card = _with_preview(card, entry, work.request(entry, _frames_to_show), sheet)
            problem = work.failures.get(entry.clip)
        except Unusable as reason:
            card, problem = card._replace(is_left_out=True), str(reason)
        if problem and not entry.is_skipped:
            problems.append((entry.clip.file, problem))
        cards.append(card._replace(warnings=[*card.warnings, problem]) if problem else card)
    warn_about(problems)
    cards += [Card(path, warnings=[reason], is_left_out=True) for path, reason in work.unused.items()]
    summary = _summary(entries, work)
    sheet.write(f"Footage in {work.folder.resolve().name}", summary, cards)
    return summary


def _frames_to_show(media: Media, start: float, seconds: float) -> Cut:
    size = fit(media.shown.height, media.shown.width)
    if media.probe.frames == 1:
        return Cut(0.0, 0.0, 1, *size, background=255)
    frames = min(_MAX_FRAMES, max(1, round(seconds * _FPS)))
    return Cut(start, frames / seconds, frames, *size, background=255)


def _key(request: Request) -> str:
    return key_of(request.media.digest, request.media.crop, request.cut)


def _with_preview(card: Card, entry: Entry, request: Request, sheet: Sheet) -> Card:
    shown, cut = request.media.shown, request.cut
    facts = [
        cut.fps and f"{cut.start:.2f} to {cut.start + cut.frames / cut.fps:.2f} s",
        f"{shown.width}x{shown.height}",
        entry.clip.crop and f"crop {entry.clip.crop}",
        cut.frames == _MAX_FRAMES and f"shown {_FPS / cut.fps:.1f} times as fast",
        entry.is_skipped and "left out",
    ]
    return card._replace(
        views=sheet.views({"": _key(request)}),
        facts=[fact for fact in facts if isinstance(fact, str)],
        group="Shots" if cut.fps else "Pictures",
    )


def _summary(entries: Sequence[Entry], work: Workspace) -> list[str]:
    probes = {file: found.media.probe for file, found in work.files.items() if not isinstance(found, str)}
    clips = [entry.clip for entry in entries if entry.clip.file in probes]
    shots = [clip for clip in clips if probes[clip.file].frames > 1]
    videos = {clip.file for clip in shots}
    covered = sum((clip.end or probes[clip.file].duration) - (clip.start or 0.0) for clip in shots)
    between = sum(probes[file].duration for file in videos) - covered
    flags = Counter(flag.partition(" of ")[0] for entry in entries for flag in entry.flags)
    cropped = sum(entry.clip.crop is not None for entry in entries)
    skipped = sum(entry.is_skipped for entry in entries)
    uncaptioned = sum(not entry.captions and not entry.is_skipped for entry in entries)
    pictures = len(clips) - len(shots)
    found = [f"{counted(len(shots), 'shot')} from {counted(len(videos), 'video')}"] if shots else []
    found += [counted(pictures, "picture")] if pictures or not shots else []
    lines = [
        f"{', and '.join(found)}.",
        cropped and f"Cropped: {counted(cropped, 'row')}.",
        between >= 0.1 and f"In no row: {between:,.1f} s of video, such as fades, dissolves and black frames.",
        flags and f"Flagged: {', '.join(f'{count:,} {flag}' for flag, count in flags.most_common(6))}.",
        skipped and f"Left out: {counted(skipped, 'row')}. Empty a row's `skip` cell to train on it.",
        uncaptioned and f"Without a caption: {counted(uncaptioned, 'row')}. Write them, or set `data.default_caption`.",
    ]
    return [line for line in lines if isinstance(line, str)]
