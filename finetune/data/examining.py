"""Finding out what each file holds, once."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from finetune.core.communicator import Communicator
from finetune.data.file_index import FileIndex, stamp_of
from finetune.data.media.facts import Location, Media, Probe
from finetune.data.progress import progress
from finetune.data.sample import PREPROCESSING_VERSION
from finetune.data.workers import run_jobs, worker_count

Subject = tuple[Location, bool]  # a file, and whether it serves as a mask
Findings = dict[Subject, Media | str]  # the facts, or why the file cannot be used

_INDEX = f"media-{PREPROCESSING_VERSION}"


def examine(subjects: Iterable[Subject], cache_dir: Path, workers: int | None, comm: Communicator) -> Findings:
    """Hash and probe the files that are new or changed, shared among the ranks. All ranks get all findings."""
    findings, unknown = comm.first(lambda: _recall(subjects, FileIndex(cache_dir, _INDEX)))
    if unknown:
        for part in comm.each(lambda: _read(unknown[comm.rank :: comm.size], cache_dir, workers, comm)):
            findings.update(part)
    return findings


def _recall(subjects: Iterable[Subject], file_index: FileIndex) -> tuple[Findings, list[tuple[Subject, str]]]:
    findings: Findings = {}
    unknown = []
    for subject in dict.fromkeys(subjects):
        try:
            stamp = stamp_of(subject[0].file)
            if known := file_index.get(_name(subject), stamp):
                findings[subject] = _finding(subject, stamp, known)
            elif stat.S_ISREG(os.stat(subject[0].file).st_mode):
                unknown.append((subject, stamp))
            else:
                findings[subject] = "it is not a file"
        except (FileNotFoundError, NotADirectoryError):
            findings[subject] = "it does not exist"
        except (OSError, ValueError) as error:
            findings[subject] = f"it cannot be read: {getattr(error, 'strerror', error)}"
    file_index.save()
    return findings, unknown


def _read(unknown: list[tuple[Subject, str]], cache_dir: Path, workers: int | None, comm: Communicator) -> Findings:
    findings: Findings = {}
    size = sum(location.size or int(stamp.split()[0]) for (location, _), stamp in unknown)
    workers = worker_count(workers, len(unknown), seconds=len(unknown) * 0.02 + size / 2e8)
    with FileIndex(cache_dir, _INDEX, load=False) as file_index, progress("Reading files", len(unknown), comm) as bar:
        for index, reply in run_jobs("examine", [subject for subject, _ in unknown], workers):
            if reply is not None:
                subject, stamp = unknown[index]
                findings[subject] = _finding(subject, stamp, reply.trouble or reply.damage or reply.value)
                if not reply.trouble:
                    file_index.put(_name(subject), reply.damage or reply.value, stamp)
                bar.update()
    return findings


def _name(subject: Subject) -> str:
    location, is_mask = subject
    return f"{location.file} {location.offset}{' mask' * is_mask}"


def _finding(subject: Subject, stamp: str, value: Any) -> Media | str:
    return value if isinstance(value, str) else Media(subject[0], stamp, value[0], Probe(*value[1]))
