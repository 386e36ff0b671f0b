"""From a record and the facts of its files to its samples."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from finetune.config.data import GREY_LEVELS, MAX_SIDE, DataSettings, ListedSize, SourceSettings
from finetune.core.geometry import Geometry, Size
from finetune.data.attachments import align, attached_files
from finetune.data.buckets import BatchSizes, choose_bucket, window_offsets
from finetune.data.extras import RowShapes, check_extras
from finetune.data.file_index import key_of
from finetune.data.media.facts import Cut, Location, Media, Probe, Timeline
from finetune.data.media.reading import frames_in, letterbox_cut
from finetune.data.media.timeline import stalls
from finetune.data.probing import Finding, Findings, ProbeRequest
from finetune.data.sample import PROMPT, Attachment, Bucket, Sample, SourceOptions
from finetune.data.selection import IF_ALREADY_CUT, Span, cropped, span_of
from finetune.data.sources.record import Record, Unusable, unreadable
from finetune.errors import UserError

_STALL = 3  # frames in a row that show one picture


@dataclass(frozen=True, slots=True)
class Item:
    """A usable record. It is trained on, held out or skipped as a whole."""

    samples: tuple[Sample, ...]
    repeats: int
    seconds: float  # of footage on offer
    notices: tuple[str, ...] = ()

    @property
    def seconds_used(self) -> float:
        """A window counts once, at however many resolutions it trains."""
        windows = {cut.start: cut.frames / cut.fps for cut in (sample.cut for sample in self.samples) if cut.fps}
        return min(self.seconds, sum(windows.values()))


class Cutter:
    """Makes the samples of one source. `letterboxed` names the free inputs that the model takes whole, on white."""

    def __init__(
        self,
        source: SourceSettings,
        data: DataSettings,
        geometry: Geometry,
        bucket_sets: Sequence[Sequence[Bucket]],
        batch_sizes: BatchSizes,
        letterboxed: Collection[str] = (),
    ) -> None:
        self._source, self._data, self._geometry = source, data, geometry
        self._bucket_sets, self._batch_sizes, self._letterboxed = bucket_sets, batch_sizes, letterboxed
        self._options = SourceOptions(source.role, source.weight, source.caption_dropout)
        self._fps = float(data.fps or geometry.fps)
        self._lengths = {bucket.frames for buckets in bucket_sets for bucket in buckets}
        self._longest = max(self._lengths)
        self._buckets_for = lru_cache(maxsize=None)(self._choose_buckets)

    @property
    def notices(self) -> list[str]:
        """About the keys that it follows."""
        resolution = None if self._source.areas or self._source.buckets else self._data.resolution
        if not isinstance(size := self._source.resolution or resolution, ListedSize):
            return []
        listed = f"[{size.replace('x', ', ')}]"
        return [
            f"`resolution: {listed}` is the one size {size}, and can be written so. To train every file at both "
            f"resolutions, write `resolutions: {listed}`."
        ]

    def cut(self, record: Record, findings: Findings, shapes: RowShapes) -> Item:
        """Raises Unusable with the reason, if the record is to be skipped."""
        if record.problem:
            raise Unusable(record.problem)
        if record.location is None:
            return self._prompt(record)
        found = findings[ProbeRequest(record.location)]
        if isinstance(found, str):
            raise Unusable(found)
        probe, captions = found.media.probe, self._captions(record)
        media, span = cropped(found.media, record.crop), span_of(record, probe, found.timeline)
        available = frames_in(span.seconds, self._fps)
        buckets = self._buckets_for(min(available, self._longest), media.shown.height, media.shown.width)
        self._check_length(record, probe, buckets[0], span)
        attached = self._attached(record, findings)
        samples = []
        for bucket, offset in self._windows(buckets, available):
            cut = self._cut_of(probe, span.start + offset / self._fps, bucket.size)
            sample = Sample(
                path=record.path,
                captions=captions,
                bucket=bucket,
                media=media,
                cut=cut,
                source=self._source.path,
                attachments=tuple(self._attachment(name, file.media, probe, cut) for name, file in attached.items()),
                extras=record.extras,
                options=self._options,
            )
            samples.append(sample)
        check_extras(record.extras, probe, shapes)
        notices = [*found.notices, *self._sample_notices(record, found, span, samples)]
        notices += [f"its {name}: {notice}" for name, file in attached.items() for notice in file.notices]
        return Item(tuple(samples), self._source.repeats, span.seconds, tuple(notices))

    def _prompt(self, record: Record) -> Item:
        """It takes the first of listed buckets, or else the longest automatic one in 16:9 or the shape asked for."""
        if self._data.inputs or self._data.extras:
            key = "`data.inputs`" if self._data.inputs else "`data.extras`"
            raise UserError(f"{self._source.path} holds prompts alone, but {key} needs clips. Name a source of clips.")
        captions, samples = self._captions(record), []
        areas = self._source.areas or self._data.areas
        listed = self._source.buckets or (self._data.buckets and not self._source.areas)
        for index, buckets in enumerate(self._bucket_sets):
            chosen = (
                buckets[0] if listed else choose_bucket(buckets, (self._longest, *_shape(areas[index])), self._geometry)
            )
            frames, height, width = chosen.size
            probe = Probe(width, height, frames, (frames - 1) / self._fps, frames / self._fps)
            sample = Sample(
                path=record.path,
                captions=captions,
                bucket=self._batch_sizes.settle(self._source, chosen),
                media=Media(Location(""), "", PROMPT + key_of(captions), probe),
                cut=Cut(0.0, 0.0, *chosen.size),
                source=self._source.path,
                options=self._options,
            )
            samples.append(sample)
        return Item(tuple(samples), self._source.repeats, 0.0)

    def _choose_buckets(self, frames: int, height: int, width: int) -> list[Bucket]:
        """One at each resolution. Those that come to the same size count once."""
        if not self._source.buckets and len(listed := self._source.lengths or self._data.lengths) > 1:
            frames = max((length for length in listed if length <= frames), default=frames)
        chosen = (choose_bucket(buckets, (frames, height, width), self._geometry) for buckets in self._bucket_sets)
        return [self._batch_sizes.settle(self._source, bucket) for bucket in dict.fromkeys(chosen)]

    def _windows(self, buckets: Sequence[Bucket], available: int) -> list[tuple[Bucket, int]]:
        """Each sample's bucket, and where it starts among the `available` frames."""
        windows = self._source.windows or self._data.windows or "first"
        return [(bucket, offset) for bucket in buckets for offset in window_offsets(available, bucket.frames, windows)]

    def _cut_of(self, probe: Probe, start: float, size: Size) -> Cut:
        return Cut(round(start, 6), self._fps if probe.fps else 0.0, *size, self._background(probe))

    def _background(self, probe: Probe) -> int:
        return GREY_LEVELS[self._data.background] if probe.alpha else 0

    def _attached(self, record: Record, findings: Findings) -> dict[str, Finding]:
        attached = {}
        for name, request in attached_files(record).items():
            if isinstance(found := findings[request], str):
                raise Unusable(unreadable(name, found))
            attached[name] = found
        for name in self._data.inputs:
            if name not in attached:
                raise Unusable(
                    f"it has no `{name}`, which `data.inputs` declares; give it in a column of that name, or as a "
                    f"file named after it, such as a.{name}.mp4 or a.{name}.png for a.mp4"
                )
        return attached

    def _attachment(self, name: str, media: Media, clip: Probe, cut: Cut) -> Attachment:
        """A file as it goes with the sample that is `cut` from `clip`."""
        if self._data.inputs.get(name) == "free":
            if name in self._letterboxed:
                first = letterbox_cut(media.probe, cut.height, cut.width)
                return Attachment(name, "free", media, first._replace(height=cut.height, width=cut.width), True)
            own = frames_in(media.probe.duration, self._fps), media.probe.height, media.probe.width
            size = self._geometry.free_size(own, cut.size)
            return Attachment(name, "free", media, self._cut_of(media.probe, 0.0, size))
        return align(name, media, clip, cut, self._background(media.probe))

    def _captions(self, record: Record) -> tuple[str, ...]:
        default = self._data.default_caption_of(self._source)
        if not record.captions and default is None:
            raise Unusable("it has no caption; write one, or set `data.default_caption`")
        captions = record.captions or (default or "",)
        prefix = self._source.caption_prefix.strip()
        return tuple(f"{prefix} {caption}".strip() for caption in captions) if prefix else captions

    def _check_length(self, record: Record, probe: Probe, bucket: Bucket, span: Span) -> None:
        least = self._geometry.min_frames
        if probe.frames == 1 and least > 1:
            raise UserError(
                f"{record.path} is a still, but image-to-video learns what follows a first frame, so it needs clips. "
                "Take the stills out of `data.sources`, or train a text-to-video model."
            )
        if bucket.frames < least:
            available, remedy = frames_in(span.seconds, self._fps), f"; {IF_ALREADY_CUT}" if span.overruns else ""
            raise Unusable(
                f"it fills {available} frames at {self._fps:g} fps; this model and task need {least}{remedy}"
            )

    def _sample_notices(self, record: Record, found: Finding, span: Span, samples: Sequence[Sample]) -> Iterator[str]:
        probe, frames = found.media.probe, samples[0].bucket.frames
        if not record.captions:
            key = "`data.default_caption`" if self._source.default_caption is None else "its source's `default_caption`"
            yield f"no caption was found, so {key} is used"
        if span.notice:
            yield span.notice
        if probe.fps is None:
            return
        if frames < self._longest and not span.overruns and (notice := self._why_shorter(frames, probe.fps, span)):
            yield notice
        if found.timeline and any(_shows_a_stall(sample.cut, probe, found.timeline) for sample in samples):
            yield "the picture stands still at a gap in its timestamps; choose a `start` and an `end` that avoid it"

    def _why_shorter(self, frames: int, own_fps: float, span: Span) -> str | None:
        """For a clip that trains at `frames`, and not at the longest length that was asked for."""
        if frames > 1 and frames in self._lengths:
            return None  # a list of lengths asks for just this
        available, own = frames_in(span.seconds, self._fps), frames_in(span.seconds, own_fps)
        if lost := [length for length in self._lengths if available < length <= own]:
            return (
                f"long enough for {max(lost)} frames at its own rate, but not once it is resampled to {self._fps:g} "
                "fps, so trained at fewer; `data.fps` sets the rate"
            )
        if frames not in self._lengths:
            least = min(length for length in self._lengths if length > frames)
            return f"too short for {least} frames at {self._fps:g} fps, so trained at the longest length that it fills"
        return None


def _shape(resolution: int | str) -> tuple[int, int]:
    """The height and the width of a picture that fills any bucket of this resolution's shape."""
    width, by, height = str(resolution).partition("x")
    return (int(height) * MAX_SIDE, int(width) * MAX_SIDE) if by else (9 * MAX_SIDE, 16 * MAX_SIDE)


def _shows_a_stall(cut: Cut, probe: Probe, timeline: Timeline) -> bool:
    least, cut_end = _STALL / cut.fps, cut.start + cut.frames / cut.fps
    return any(min(end, cut_end) - max(start, cut.start) > least for start, end in stalls(probe, timeline, least))
