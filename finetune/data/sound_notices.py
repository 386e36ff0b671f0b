"""Which samples give sound and why the others do not, for `plan` and for the start of a run."""

from contextlib import suppress
from typing import NamedTuple

from finetune.core.audio import AudioGeometry
from finetune.data.cache import Cache
from finetune.data.file_index import FileIndex, key_of
from finetune.data.notices import about_files
from finetune.data.sample import Sample
from finetune.data.sounds import Verdict, find_verdicts, may_have_sound, sound_key
from finetune.data.surveying import Survey
from finetune.errors import UserError, counted

_NONE_AT_ALL = (
    "No sample that trains has sound, so the model's sound is not trained. Use clips with a soundtrack, or set "
    "`data.audio: false` to say that the picture alone is meant."
)


class SoundSummary(NamedTuple):
    text: str  # how many samples have sound
    warnings: list[str]


class SoundChecks:
    """Goes through every sample, and decodes the tracks that the cache has not heard yet."""

    def __init__(self, survey: Survey, audio: AudioGeometry) -> None:
        self._survey, self._audio = survey, audio
        self._verdicts = find_verdicts(survey.distinct, audio, survey.cache_dir, survey.settings.workers)

    def verdict(self, sample: Sample) -> Verdict:
        if may_have_sound(sample):
            return self._verdicts[sound_key(sample, self._audio)]
        if sample.is_prompt:
            return Verdict("it is a prompt alone")
        return Verdict("it is a still" if sample.media.probe.frames == 1 else "it is trained as a single frame")

    def notes(self, sample: Sample) -> list[str]:
        """What one would not expect of it. Nobody expects sound of a still."""
        reason, notes = self.verdict(sample)
        return [f"no sound is trained, since {reason}"] if reason and may_have_sound(sample) else list(notes)

    def summary(self, *, reasons: bool = True) -> SoundSummary:
        """Without `reasons`, its warnings leave out the clips that have no sound, for a caller that lists them."""
        samples, audio = self._survey.samples, self._audio
        heard = sum(self.verdict(sample).reason is None for sample in samples)
        paths: dict[str, list[str]] = {}
        for sample in self._survey.distinct:
            for note in self.notes(sample) if reasons else self.verdict(sample).notes:
                paths.setdefault(note, []).append(sample.path)
        warnings = [line for note, found in paths.items() for line in about_files(found, note)]
        layout = "mono" if audio.waveform_channels == 1 else "stereo"
        text = f"in {heard:,} of {counted(len(samples), 'sample')}, as {audio.sample_rate / 1000:g} kHz {layout}"
        if stills := sum(count for bucket, count in samples.buckets.items() if bucket.frames == 1):
            text += f"; none in {counted(stills, 'still')}"
        return SoundSummary(text, warnings if heard or not samples else [_NONE_AT_ALL, *warnings])


def sound_summary(cache: Cache) -> SoundSummary | None:
    """None where sound is not trained. The cache remembers it, so that later starts go through no samples."""
    if cache.audio is None:
        return None
    index, key = FileIndex(cache.folder, "sound-summaries"), key_of(cache.name, cache.survey.fingerprint)
    if (summary := index.get(key)) is None:
        summary = SoundChecks(cache.survey, cache.audio).summary()
        with suppress(UserError), index:  # a full cache serves even if it cannot be written
            index.put(key, summary)
    return SoundSummary(*summary)
