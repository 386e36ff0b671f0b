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
from finetune.data.media.facts import Cut, Location, Probe
from finetune.data.media.sound import Window, read_sound
from finetune.data.media.tasks import Reply
from finetune.data.progress import progress
from finetune.data.sample import Sample
from finetune.data.workers import run_jobs, worker_count

SOUND_VERSION = 1  # raise it when a change to decoding changes a waveform, or what is heard of it
VERDICTS = "sound-verdicts"  # the index of each window's verdict
_SECONDS_PER_FILE, _TIMES_REAL_TIME = 0.02, 200  # roughly what one core takes to open a file, and to decode its track


class Verdict(NamedTuple):
    """Whether a sample has sound to train on."""

    reason: str | None = None  # why it has none
    notes: Sequence[str] = ()  # what else to know, if it has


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
    by_file: dict[tuple[Location, Probe], list[Sample]] = {}
    for sample in samples:
        by_file.setdefault((sample.media.location, sample.media.probe), []).append(sample)
    files = list(by_file.values())
    jobs = [(*file, [sample.cut for sample in group], vars(audio)) for file, group in by_file.items()]
    seconds = sum(_SECONDS_PER_FILE + probe.duration / _TIMES_REAL_TIME for _, probe in by_file)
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
            at, reason, notes, heard = reply.value
            done.add((job, at))
            sound = None if reply.pixels is None else Sound(reply.pixels.view(np.float32), np.array(heard))
            yield group[at], Verdict(reason, notes), sound


def find_verdicts(
    samples: Iterable[Sample], audio: AudioGeometry, cache_dir: Path, workers: int | None
) -> dict[str, Verdict]:
    """By `sound_key`, of the samples that may have sound. Only those that the cache has not heard are decoded."""
    by_key = {sound_key(sample, audio): sample for sample in samples if may_have_sound(sample)}
    index = FileIndex(cache_dir, VERDICTS)
    if unknown := [sample for key, sample in by_key.items() if index.get(key) is None]:
        with index, progress("Reading sound", len(unknown), Communicator()) as bar:
            for sample, verdict, _ in decode_sounds(unknown, audio, workers):
                index.put(sound_key(sample, audio), verdict)
                bar.update()
    return {key: Verdict(*index.get(key)) for key in by_key}


def sound_job(location: list[Any], probe: list[Any], wanted: list[Any], geometry: dict[str, Any]) -> Iterator[Reply]:
    """A worker's task. The waveform travels as bytes, where frames would."""
    audio, cuts = AudioGeometry(**geometry), [Cut(*cut) for cut in wanted]
    windows = [Window(cut.start, audio.samples(cut.frames, cut.fps)) for cut in cuts]
    excerpts = read_sound(Location(*location), Probe(*probe), windows, audio.sample_rate, audio.waveform_channels)
    for at, excerpt in excerpts:
        if isinstance(excerpt, str):
            yield Reply([at, excerpt, (), None])
        elif not (heard := _heard(excerpt.covered, cuts[at], audio)).any():
            yield Reply([at, "its audio track has next to nothing within the window", (), None])
        else:
            yield Reply([at, None, excerpt.notes, heard.tolist()], pixels=excerpt.waveform.view(np.uint8))


def _heard(covered: np.ndarray, cut: Cut, audio: AudioGeometry) -> np.ndarray:
    """The latents that are covered for the most part. The last one may reach past the window, which does not count."""
    latents = np.arange(audio.latents(cut.frames, cut.fps) + 1)
    edges = np.round(latents * audio.sample_rate / audio.latent_rate).astype(int).clip(max=len(covered))
    return np.diff(np.cumsum(np.append(0, covered))[edges]) > np.diff(edges) / 2
