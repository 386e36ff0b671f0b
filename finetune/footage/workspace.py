"""The output folder of `finetune prepare`, and the frames of its table's rows."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from finetune.core.communicator import Communicator
from finetune.data.decoding import Request, decode
from finetune.data.media.facts import Cut, Location, Media
from finetune.data.notices import about_files
from finetune.data.probing import Finding, ProbeRequest, probe_files
from finetune.data.progress import progress
from finetune.data.selection import cropped, span_of
from finetune.data.sources.record import Record, Unusable
from finetune.errors import UserError, writing_to
from finetune.footage.table import Clip, Entry

log = logging.getLogger(__name__)

# Picks frames from a file, given where a row starts in it and how many seconds it lasts.
Picker = Callable[[Media, float, float], Cut]


class Workspace:
    def __init__(self, folder: Path, workers: int | None) -> None:
        self.folder, self.state, self.workers = folder, folder / ".prepare", workers
        self.files: dict[str, Finding | str] = {}  # for each file, its facts or why it cannot be used
        self.unused: dict[str, str] = {}  # the files that get no row, as users know them, and why
        self.failures: dict[Clip, str] = {}  # the rows that got no preview or no caption, and why

    @contextmanager
    def locked(self) -> Iterator[None]:
        with writing_to(self.folder, "name another --output"):
            self.state.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(self.state / "lock").acquire(blocking=False)
            except Timeout:
                raise UserError(f"Another `finetune prepare` is writing to {self.folder}. Let it finish.") from None
        with lock:
            yield

    def probe(self, files: Iterable[str]) -> None:
        requests = [ProbeRequest(Location(file)) for file in files if file not in self.files]
        findings = probe_files(requests, self.state, self.workers, Communicator())
        self.files |= {request.location.file: findings[request] for request in requests}

    def request(self, entry: Entry, pick: Picker) -> Request:
        """Of a row whose file has been probed. Raises Unusable if it shows nothing."""
        file, start, end, crop = entry.clip
        found = self.files[file]
        if entry.problem or isinstance(found, str):
            raise Unusable(entry.problem or found)
        media = cropped(found.media, crop)
        span = span_of(Record(file, start=start, end=end), media.probe, found.timeline)
        return Request(media, pick(media, span.start, span.seconds))

    def requests(self, entries: Sequence[Entry], pick: Picker) -> dict[Clip, Request]:
        """Of those rows that show something."""
        self.probe(entry.clip.file for entry in entries)
        requests = {}
        for entry in entries:
            with suppress(Unusable):
                requests[entry.clip] = self.request(entry, pick)
        return requests

    def frames(self, label: str, requests: Mapping[Clip, Request]) -> Generator[tuple[Clip, np.ndarray], None, None]:
        """In any order, under a progress bar. What cannot be decoded goes to `failures`."""
        clips = list(requests)
        with progress(label, len(clips), Communicator()) as bar:
            for index, frames in decode(list(requests.values()), self.workers):
                if isinstance(frames, str):
                    self.failures[clips[index]] = frames
                else:
                    yield clips[index], frames.pixels
                bar.update()


def as_typed(file: str) -> str:
    return file.removeprefix(os.path.join(os.getcwd(), ""))


def warn_about(notices: Iterable[tuple[str, str]]) -> None:
    """Each is a file, and something to know about it. Files share a line where that is the same."""
    files: dict[str, list[str]] = {}
    for file, what in notices:
        files.setdefault(what, []).append(as_typed(file))
    for what, named in files.items():
        log.warning("%s", *about_files(named, what))
