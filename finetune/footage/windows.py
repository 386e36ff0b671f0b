"""Cuts and black bars inside the windows that a recipe would train on."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path

from finetune.data.media.facts import Crop, Media
from finetune.data.media.reading import moments
from finetune.data.notices import about_files
from finetune.data.sample import Sample
from finetune.footage.bars import Bars
from finetune.footage.shots import Shot, find_shots, pixels_until

# Without previews a plan must stay quick. These pixels are about a hundred windows of 1080p.
_MAX_SAMPLES, _MAX_PIXELS = 200, 2e10
_BEYOND = 2.0  # seconds past a window; a fade is known only by the frame that ends it
_THIN = 0.01  # of a side
_CUT = "a cut or a fade inside a window, which the model would learn; `finetune prepare` splits videos into shots"
_BARS = "black bars inside a window, which the model would learn; `finetune prepare` crops them"


class WindowChecks:
    """Looks into every sample if `thorough`, and otherwise into an even spread of them, as many as is quick."""

    def __init__(self, samples: Sequence[Sample], cache_dir: Path, workers: int | None, *, thorough: bool) -> None:
        samples = [sample for sample in samples if not sample.is_prompt]
        self.checked = list(samples) if thorough else _affordable(samples)
        ends: dict[Media, float] = {}
        for sample in self.checked:
            ends[_whole(sample)] = max(ends.get(_whole(sample), 0.0), _needed(sample))
        files = {media: end if end < media.probe.duration else None for media, end in ends.items()}
        shots = find_shots(files, cache_dir, workers)
        self._notes = {sample.pixel_key: _notes(sample, shots[_whole(sample)]) for sample in self.checked}

    def notes(self, sample: Sample) -> list[str]:
        return self._notes.get(sample.pixel_key, [])

    def warnings(self) -> list[str]:
        paths = {note: [sample.path for sample in self.checked if note in self.notes(sample)] for note in (_CUT, _BARS)}
        return [line for note, found in paths.items() for line in about_files(found, note)]


def _whole(sample: Sample) -> Media:
    return sample.media._replace(crop=None)


def _needed(sample: Sample) -> float:
    """Up to when its file must be looked at."""
    return moments(sample.cut, sample.media.probe)[-1] + _BEYOND


def _affordable(samples: Sequence[Sample]) -> list[Sample]:
    chosen, left = [], _MAX_PIXELS
    paid: dict[Media, float] = {}
    for sample in samples[:: max(1, ceil(len(samples) / _MAX_SAMPLES))]:
        media = _whole(sample)
        more = max(0.0, pixels_until(media.probe, _needed(sample)) - paid.get(media, 0.0))
        if more <= left:
            chosen.append(sample)
            left, paid[media] = left - more, paid.get(media, 0.0) + more
    return chosen


def _notes(sample: Sample, shots: list[Shot] | str) -> list[str]:
    if isinstance(shots, str):  # damage is for decoding to report, if the window reaches it
        return []
    times = moments(sample.cut, sample.media.probe)
    first, last = times[0], min(times[-1], sample.media.probe.last)
    inside = [shot for shot in shots if shot.start <= last and (first < shot.end or not shot.end)]
    found = {_CUT: _crosses(inside, first, last), _BARS: any(_keeps_a_bar(sample, shot.bars) for shot in inside)}
    return [note for note, holds in found.items() if holds]


def _crosses(inside: Sequence[Shot], first: float, last: float) -> bool:
    return last > first and not any(shot.start <= first and last < shot.end for shot in inside)


def _keeps_a_bar(sample: Sample, bars: Bars) -> bool:
    """After the row's crop, and the crop about the centre that fits it to its bucket."""
    probe, cut = sample.media.probe, sample.cut
    x, y, width, height = sample.media.crop or Crop(0, 0, probe.width, probe.height)
    scale = min(height / cut.height, width / cut.width)
    down, across = cut.height * scale, cut.width * scale
    top, left = y + (height - down) / 2, x + (width - across) / 2
    rows = max(bars.top - top, bars.bottom - (probe.height - top - down))
    columns = max(bars.left - left, bars.right - (probe.width - left - across))
    return rows > max(1, _THIN * down) or columns > max(1, _THIN * across)
