"""Probing and hashing each file, once: the cache folder remembers what was found."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from finetune.core.communicator import Communicator
from finetune.data.file_index import FileIndex, stamp_of
from finetune.data.media.facts import Location, Media, Probe, Timeline
from finetune.data.progress import progress
from finetune.data.sample import PREPROCESSING_VERSION
from finetune.data.workers import run_jobs, worker_count


class ProbeRequest(NamedTuple):
    location: Location
    refuse_blank: bool = False  # whether a file that is black throughout is of no use


class Finding(NamedTuple):
    media: Media
    timeline: Timeline
    notices: tuple[str, ...]


class Trouble(str):
    """A reason that may be gone at the next start."""


Findings = dict[ProbeRequest, Finding | str]  # the facts, or why the file cannot be used

_FINDINGS_VERSION = 2  # raise it when a probe finds more, or reads files that it used to refuse
_INDEX = f"media-{PREPROCESSING_VERSION}.{_FINDINGS_VERSION}"


def probe_files(requests: Iterable[ProbeRequest], cache_dir: Path, workers: int | None, comm: Communicator) -> Findings:
    """Hash and probe the files that are new or changed, shared among the ranks. Only rank 0 gives `requests`."""
    findings, unseen = comm.together(
        lambda: _recall(requests, FileIndex(cache_dir, _INDEX)) if comm.rank == 0 else ({}, [])
    )
    if unknown := comm.first(lambda: unseen):
        for part in comm.each(lambda: _read(unknown[comm.rank :: comm.size], cache_dir, workers, comm)):
            findings.update(part)
    return findings


def _recall(requests: Iterable[ProbeRequest], file_index: FileIndex) -> tuple[Findings, list[tuple[ProbeRequest, str]]]:
    findings: Findings = {}
    unknown = []
    for request in dict.fromkeys(requests):
        try:
            stamp = stamp_of(request.location.file)
            if known := file_index.get(_name(request), stamp):
                findings[request] = _finding(request, stamp, known)
            elif stat.S_ISREG(os.stat(request.location.file).st_mode):
                unknown.append((request, stamp))
            else:
                findings[request] = "it is not a file"
        except (FileNotFoundError, NotADirectoryError):
            findings[request] = "it does not exist"
        except (OSError, ValueError) as error:
            findings[request] = Trouble(f"it cannot be read: {getattr(error, 'strerror', error)}")
    file_index.save()
    return findings, unknown


def _read(
    unknown: list[tuple[ProbeRequest, str]], cache_dir: Path, workers: int | None, comm: Communicator
) -> Findings:
    findings: Findings = {}
    size = sum(location.size or int(stamp.split()[0]) for (location, _), stamp in unknown)
    workers = worker_count(workers, len(unknown), seconds=len(unknown) * 0.02 + size / 2e8)
    with FileIndex(cache_dir, _INDEX, load=False) as file_index, progress("Reading files", len(unknown), comm) as bar:
        for index, reply in run_jobs("probe", [request for request, _ in unknown], workers):
            if reply is not None:
                request, stamp = unknown[index]
                if reply.trouble:
                    findings[request] = Trouble(reply.trouble)
                else:
                    findings[request] = _finding(request, stamp, reply.damage or reply.value)
                    file_index.put(_name(request), reply.damage or reply.value, stamp)
                bar.update()
    return findings


def _name(request: ProbeRequest) -> str:
    name = f"{request.location.file} {request.location.offset}"
    return f"{name} mask" if request.refuse_blank else name


def _finding(request: ProbeRequest, stamp: str, value: Any) -> Finding | str:
    if isinstance(value, str):
        return value
    digest, probe, timeline, notices = value
    media = Media(request.location, stamp, digest, Probe(*probe))
    return Finding(media, tuple((number, time) for number, time in timeline), tuple(notices))
