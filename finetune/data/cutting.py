"""From a record and the facts of its files to its samples."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from finetune.config.data import GREY_LEVELS, DataSettings, ListedSize, SourceSettings
from finetune.core.geometry import Geometry, Size
from finetune.data.attachments import align, attached_files
from finetune.data.buckets import choose_bucket, window_offsets
from finetune.data.extras import RowShapes, check_extras
from finetune.data.media.facts import Cut, Media, Probe
from finetune.data.media.reading import frames_in, letterbox_cut
from finetune.data.probing import Findings, ProbeRequest
from finetune.data.sample import Attachment, Bucket, Sample, SourceOptions
from finetune.data.sources.record import Record, Unusable, unreadable
from finetune.errors import UserError

_MAX_SECONDS_PER_FRAME = 60
_END_SLACK = 0.25  # seconds; tools round an end, or take it from the sound
_IF_ALREADY_CUT = 'if the times tell where it was cut from, set the source\'s `columns: {start: "", end: ""}`'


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
        letterboxed: Collection[str] = (),
    ) -> None:
        self._source, self._data, self._geometry = source, data, geometry
        self._bucket_sets, self._letterboxed = bucket_sets, letterboxed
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
        if record.problem or record.location is None:
            raise Unusable(record.problem)
        media = findings[ProbeRequest(record.location)]
        if isinstance(media, str):
            raise Unusable(media)
        probe, captions = media.probe, self._captions(record)
        start, seconds = _span(record, probe)
        available = frames_in(seconds, self._fps)
        buckets = self._buckets_for(min(available, self._longest), media.shown.height, media.shown.width)
        self._check_length(record, probe, buckets[0], available)
        attached = self._attached(record, findings)
        samples = []
        for bucket, offset in self._windows(buckets, available):
            cut = self._cut_of(probe, start + offset / self._fps, bucket.size)
            sample = Sample(
                path=record.path,
                captions=captions,
                bucket=bucket,
                media=media,
                cut=cut,
                source=self._source.path,
                attachments=tuple(self._attachment(name, file, probe, cut) for name, file in attached.items()),
                extras=record.extras,
                options=self._options,
            )
            samples.append(sample)
        check_extras(record.extras, probe, shapes)
        return Item(tuple(samples), self._source.repeats, seconds, tuple(_notices(record, probe)))

    def _choose_buckets(self, frames: int, height: int, width: int) -> list[Bucket]:
        """One at each resolution. Those that come to the same size count once."""
        if not self._source.buckets and len(listed := self._source.lengths or self._data.lengths) > 1:
            frames = max((length for length in listed if length <= frames), default=frames)
        chosen = (choose_bucket(buckets, (frames, height, width), self._geometry) for buckets in self._bucket_sets)
        return list(dict.fromkeys(chosen))

    def _windows(self, buckets: Sequence[Bucket], available: int) -> list[tuple[Bucket, int]]:
        """Each sample's bucket, and where it starts among the `available` frames."""
        windows = self._source.windows or self._data.windows or "first"
        return [(bucket, offset) for bucket in buckets for offset in window_offsets(available, bucket.frames, windows)]

    def _cut_of(self, probe: Probe, start: float, size: Size) -> Cut:
        return Cut(round(start, 6), self._fps if probe.fps else 0.0, *size, self._background(probe))

    def _background(self, probe: Probe) -> int:
        return GREY_LEVELS[self._data.background] if probe.alpha else 0

    def _attached(self, record: Record, findings: Findings) -> dict[str, Media]:
        attached = {}
        for name, request in attached_files(record).items():
            if isinstance(media := findings[request], str):
                raise Unusable(unreadable(name, media))
            attached[name] = media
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
            frames = self._geometry.longest_length(min(frames_in(media.probe.duration, self._fps), cut.frames))
            return Attachment(name, "free", media, self._cut_of(media.probe, 0.0, (frames, cut.height, cut.width)))
        return align(name, media, clip, cut, self._background(media.probe))

    def _captions(self, record: Record) -> tuple[str, ...]:
        default = self._data.default_caption_of(self._source)
        if not record.captions and default is None:
            raise Unusable("it has no caption; write one, or set `data.default_caption`")
        captions = record.captions or (default or "",)
        prefix = self._source.caption_prefix.strip()
        return tuple(f"{prefix} {caption}".strip() for caption in captions) if prefix else captions

    def _check_length(self, record: Record, probe: Probe, bucket: Bucket, available: int) -> None:
        least = self._geometry.min_frames
        if probe.frames == 1 and least > 1:
            raise UserError(
                f"{record.path} is a still, but image-to-video learns what follows a first frame, so it needs clips. "
                "Take the stills out of `data.sources`, or train a text-to-video model."
            )
        if bucket.frames < least:
            remedy = f"; {_IF_ALREADY_CUT}" if _overruns(record, probe) else ""
            raise Unusable(
                f"it fills {available} frames at {self._fps:g} fps; this model and task need {least}{remedy}"
            )


def _notices(record: Record, probe: Probe) -> Iterator[str]:
    if not record.captions:
        yield "no caption was found, so `data.default_caption` is used"
    if _overruns(record, probe):
        yield f"`end` is past the end of the clip, and only what follows `start` is used; {_IF_ALREADY_CUT}"


def _overruns(record: Record, probe: Probe) -> bool:
    return probe.frames > 1 and (record.end or 0.0) > probe.duration + _END_SLACK


def _span(record: Record, probe: Probe) -> tuple[float, float]:
    """Where the usable footage starts, and how long it lasts."""
    if probe.frames == 1:
        return 0.0, 0.0
    if probe.duration > _MAX_SECONDS_PER_FRAME * probe.frames:
        raise Unusable(f"its timestamps put {probe.frames} frames in {probe.duration:,.0f} s; encode it again")
    start, end = record.start or 0.0, probe.duration if record.end is None else record.end
    if start >= probe.duration:
        raise Unusable(
            f"its start, {start:g} s, is past the end of the clip, {probe.duration:g} s; times are seconds, and "
            f"{_IF_ALREADY_CUT}"
        )
    if end <= start:
        raise Unusable(f"its end, {end:g} s, is not after its start, {start:g} s")
    return start, min(end, probe.duration) - start
