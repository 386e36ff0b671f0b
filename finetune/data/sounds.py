"""The sound of many samples, with each file decoded once, and what is remembered of it for `plan` and start-up."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune.core.audio import AudioGeometry
from finetune.core.communicator import Communicator
from finetune.data.decoding import check_reply
from finetune.data.file_index import FileIndex, key_of
from finetune.data.media.facts import Location
from finetune.data.media.sound import Window, read_sound
from finetune.data.media.tasks import Reply
from finetune.data.progress import progress
from finetune.data.sample import Sample
from finetune.data.workers import run_jobs, worker_count

SOUND_VERSION = 1  # raise it when a change to decoding changes a waveform, or what is heard of it
VERDICTS = "sounds"  # the index of each window's verdict
_SECONDS_PER_FILE, _TIMES_REAL_TIME = 0.02, 200  # roughly what one core takes to open a file, and to decode its track


class Verdict(NamedTuple):
    """Whether a sample has sound to train on."""

    reason: str | None = None  # why it has none
    missing: float = 0.0  # the seconds of its window that the track does not cover


class Sound(NamedTuple):
    waveform: np.ndarray  # fp32 [channels,samples] in [-1, 1]
    heard: np.ndarray  # [T] bool: the latents that the track covers


def may_have_sound(sample: Sample) -> bool:
    return not sample.is_prompt and sample.cut.frames > 1


def sound_key(sample: Sample, audio: AudioGeometry) -> str:
    """Names the waveform that the encoder gets. A window has one, at however many resolutions it trains."""
    cut, taken = sample.cut, (audio.sample_rate, audio.waveform_channels, audio.latent_rate)
    return key_of(SOUND_VERSION, sample.media.digest, cut.start, cut.fps, cut.frames, taken)


def decode_sounds(
    samples: Sequence[Sample], audio: AudioGeometry, workers: int | None
) -> Iterator[tuple[Sample, Verdict, Sound | None]]:
    """Each of the samples, which `may_have_sound`, in any order."""
    by_file: dict[Location, list[Sample]] = {}
    for sample in samples:
        by_file.setdefault(sample.media.location, []).append(sample)
    files = list(by_file.values())
    jobs = [(place, [_window(one, audio) for one in group], vars(audio)) for place, group in by_file.items()]
    seconds = sum(_SECONDS_PER_FILE + group[0].media.probe.duration / _TIMES_REAL_TIME for group in files)
    done: set[tuple[int, int]] = set()
    with closing(run_jobs(f"{__name__}:sound_job", jobs, worker_count(workers, len(jobs), seconds))) as answers:
        for job, reply in answers:
            if reply is None:
                continue
            group = files[job]
            check_reply(reply, group[0].media)
            if reply.damage:
                yield from ((one, Verdict(reply.damage), None) for at, one in enumerate(group) if (job, at) not in done)
                continue
            at, reason, missing, heard = reply.value
            done.add((job, at))
            sound = None if reply.pixels is None else Sound(reply.pixels.view(np.float32), np.array(heard))
            yield group[at], Verdict(reason, missing), sound


def find_verdicts(
    samples: Iterable[Sample], audio: AudioGeometry, cache_dir: Path, workers: int | None
) -> dict[str, Verdict]:
    """By `sound_key`, of the samples that may have sound. Only those that the cache has not heard are decoded."""
    by_key = {sound_key(sample, audio): sample for sample in samples if may_have_sound(sample)}
    with FileIndex(cache_dir, VERDICTS) as index:
        unknown = [sample for key, sample in by_key.items() if index.get(key) is None]
        with progress("Reading sound", len(unknown), Communicator()) as bar:
            for sample, verdict, _ in decode_sounds(unknown, audio, workers):
                index.put(sound_key(sample, audio), verdict)
                bar.update()
        return {key: Verdict(*index.get(key)) for key in by_key}


def sound_job(location: list[Any], wanted: list[Any], geometry: dict[str, Any]) -> Iterator[Reply]:
    """A worker's task. The waveform travels as bytes, where frames would."""
    audio, windows = AudioGeometry(**geometry), [Window(start, samples) for start, samples, _ in wanted]
    for at, excerpt in read_sound(Location(*location), windows, audio.sample_rate, audio.waveform_channels):
        if isinstance(excerpt, str):
            yield Reply([at, excerpt, 0.0, None])
        elif not (heard := _heard(excerpt.covered, wanted[at][2], audio)).any():
            yield Reply([at, "its audio track has next to nothing within the window", 0.0, None])
        else:
            missing = round(np.count_nonzero(~excerpt.covered) / audio.sample_rate, 3)
            yield Reply([at, None, missing, heard.tolist()], pixels=excerpt.waveform.view(np.uint8))


def _window(sample: Sample, audio: AudioGeometry) -> tuple[float, int, int]:
    """Its start, and its length in samples and in latents."""
    cut = sample.cut
    return cut.start, audio.samples(cut.frames, cut.fps), audio.latents(cut.frames, cut.fps)


def _heard(covered: np.ndarray, latents: int, audio: AudioGeometry) -> np.ndarray:
    """The latents that are covered for the most part. The last one may reach past the window, which does not count."""
    edges = np.round(np.arange(latents + 1) * audio.sample_rate / audio.latent_rate).astype(int).clip(max=len(covered))
    return np.diff(np.cumsum(np.append(0, covered))[edges]) > np.diff(edges) / 2
