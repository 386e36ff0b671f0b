"""What `finetune plan` prints."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import starmap
from math import ceil
from pathlib import Path
from textwrap import wrap
from typing import TYPE_CHECKING, Any

from finetune.cli.plan_idle import idle_text, plan_idle
from finetune.cli.plan_levels import level_spreads, level_table
from finetune.cli.plan_memory import Estimate, estimate_memory, memory_notes, memory_table, stage_notes, stage_table
from finetune.cli.plan_sound import sound_lists
from finetune.cli.plan_start import PlannedStart
from finetune.config.recipe import Recipe
from finetune.data import Sample, survey
from finetune.data.cache import estimate_size
from finetune.data.media.facts import Probe
from finetune.data.notices import caption_notices, frame_checks
from finetune.data.preview import Previews, write_previews
from finetune.data.sample import Attachment
from finetune.data.scan import remember_failures
from finetune.data.sound_notices import SoundChecks
from finetune.engine.epochs import planned_steps
from finetune.errors import UserError, counted
from finetune.families.cost import cost_of
from finetune.families.downloads import Download, pending_download
from finetune.footage.sheet.of_samples import write_sheet
from finetune.footage.sheet.page import Sheet
from finetune.footage.windows import WindowChecks

if TYPE_CHECKING:
    from finetune.families.base import Family

_NAMED = 5  # held-out files


class Plan:
    def __init__(self, start: PlannedStart, preview: Path | None = None) -> None:
        recipe, family = start.recipe, start.family
        self._start, self._recipe, self._family = start, recipe, family
        self._sheet = Sheet(preview) if preview else None
        self.survey = survey(
            recipe,
            family.geometry,
            letterboxed=family.letterboxed,
            cost=cost_of(family, recipe),
            check=False,
            held_so_far=start.holdout,
        )
        self._previews = Previews({}, {})
        if preview and self._sheet:
            self._previews = write_previews(self.survey.distinct, preview, recipe.data.workers, self._sheet.add)
            remember_failures(recipe.cache_dir, self._previews.failures)
            self.survey = self.survey.without(self._previews.failures)
        self.survey.table.keep_samples()
        self._counts = self.survey.samples.buckets
        self._batches = {bucket: ceil(count / bucket.batch_size) for bucket, count in sorted(self._counts.items())}
        self._checks = frame_checks(recipe.data, family.geometry)
        self._windows = WindowChecks(
            self.survey.distinct, recipe.cache_dir, recipe.data.workers, thorough=bool(preview)
        )
        self._sounds = SoundChecks(self.survey, family.audio) if family.audio and family.trains_audio else None
        self._sound = self._sounds and self._sounds.summary(reasons=False)
        if self._sheet:
            write_sheet(self._sheet, self.survey, self._sheet_notes)
        self._cache_size = estimate_size(self.survey, family)
        self._levels = level_spreads(recipe, family, self.survey.samples)
        self._idle = plan_idle(start, self.survey)
        self._download, self._download_problem = _look_at_download(recipe, family)
        self._memory: Estimate | None = None

    def add_memory(self, processes: int | None, *, ddp: bool, stages: bool = False) -> None:
        self._memory = estimate_memory(self._recipe, self._family, self.survey, processes, ddp=ddp, stages=stages)

    def as_json(self) -> dict[str, Any]:
        repeats = Counter(map(id, self.survey.samples))
        trained = [sample for sample in self.survey.distinct if id(sample) in repeats]
        return {
            "samples": [self._described(sample) | {"repeats": repeats[id(sample)]} for sample in trained],
            "holdout": [self._described(sample) for sample in self.survey.holdout],
            "skipped": [skipped._asdict() for skipped in self.survey.skipped],
            "warnings": self._warnings(),
            "noise_levels": self._levels,
            "helpers": self._recipe.model.helpers.model_dump(),
            "idle": self._idle and self._idle._asdict(),
            "download": self._download and asdict(self._download) | {"folder": str(self._download.folder)},
            "memory": self._memory,
            "licence": self._family.licence and asdict(self._family.licence),
        }

    def as_text(self) -> str:
        sections = (self._buckets, self._sources, self._facts, self._levels_text, self._memory_text)
        parts = [section() for section in sections] if self.survey.samples else []
        if licence := self._family.licence:
            parts.append(_listed("Licence", [*wrap(licence.note, 100), licence.link]))
        if self._sounds:
            parts += starmap(_listed, sound_lists(self.survey.distinct, self._sounds).items())
        parts.append(_listed(f"Skipped ({len(self.survey.skipped):,})", map(": ".join, self.survey.skipped)))
        parts.append(_listed("Warnings", self._warnings()))
        return "\n\n".join(filter(None, parts))

    def _described(self, sample: Sample) -> dict[str, Any]:
        return {
            "path": sample.path,
            "caption": sample.captions[0],
            "captions": sample.captions,
            **_as_shown(sample.media.probe),
            "start": sample.cut.start,
            "crop": sample.media.crop and str(sample.media.crop),
            "bucket": sample.bucket.size,
            "preview": self._preview(sample.pixel_key),
            "notes": self._notes(sample),
            **self._described_sound(sample),
            "masked": sample.mask is not None,
            "mask_preview": sample.mask and self._preview(sample.attachment_key(sample.mask)),
            "inputs": {one.name: self._described_input(sample, one) for one in sample.inputs},
        }

    def _notes(self, sample: Sample) -> list[str]:
        notes = [what for what, holds in self._checks.items() if holds(sample)] + self._windows.notes(sample)
        return notes + (self._sounds.notes(sample) if self._sounds else [])

    def _sheet_notes(self, sample: Sample) -> list[str]:
        lost = max(map(self._family.tokens_cut, sample.captions))
        return self._notes(sample) + ([f"the tokenizer cuts the caption by {counted(lost, 'token')}"] if lost else [])

    def _described_sound(self, sample: Sample) -> dict[str, Any]:
        if self._sounds is None:
            return {}
        reason = self._sounds.verdict(sample).reason
        return {"sound": reason is None, "no_sound_because": reason}

    def _described_input(self, sample: Sample, attachment: Attachment) -> dict[str, Any]:
        return {
            "kind": attachment.kind,
            "file": attachment.media.location.file,
            **_as_shown(attachment.media.probe),
            "size": attachment.cut.size,
            "preview": self._preview(sample.attachment_key(attachment)),
        }

    def _preview(self, key: str) -> str | None:
        return str(self._previews.files[key]) if key in self._previews.files else None

    def _buckets(self) -> str:
        geometry = self._family.geometry
        rows = [
            (*b.size, geometry.tokens(geometry.latent_size(b.size)), b.batch_size, self._counts[b], batches)
            for b, batches in self._batches.items()
        ]
        return _table(("frames", "height", "width", "tokens", "batch size", "samples", "micro-batches"), rows)

    def _sources(self) -> str:
        samples = Counter(sample.source for sample in self.survey.samples)
        files = Counter(item.samples[0].source for item in self.survey.items)
        rows = [(name, files[name], samples[name], f"{samples[name] / samples.total():.0%}") for name in files]
        return _table(("source", "files", "samples", "share"), rows)

    def _facts(self) -> str:
        used, offered = self.survey.seconds_used, self.survey.seconds_offered
        masked = sum(sample.mask is not None for sample in self.survey.samples)
        needed, _, free = self._cache_size
        denoisers, objective = self._family.denoisers, self._recipe.objective
        more = "; `windows: all` takes more" if used < offered / 2 else ""
        shares = (f"{d.label or d.name} {d.share / sum(other.share for other in denoisers):.0%}" for d in denoisers)
        checked, total = len(self._windows.checked), len(self.survey.distinct)
        facts = {
            "Footage": offered and f"{_time(used)} of {_time(offered)} used ({used / offered:.0%}){more}",
            "Epoch": self._epoch(),
            "Idle": self._idle and idle_text(self._idle, self._recipe),
            "Updates": len(denoisers) > 1 and ", ".join(shares),
            "Helpers": str(self._recipe.model.helpers),
            "Guidance": objective.guided and f"{objective.guidance:g}, built in and kept by a second forward pass",
            "Held out": self.survey.holdout and self._held_out(),
            "Sound": self._sound.text if self._sound else self._family.audio and "not trained (`data.audio: false`)",
            "Masks": masked and f"on {masked:,} of {len(self.survey.samples):,} samples",
            "Inputs": ", ".join(map(self._input_text, self._recipe.data.inputs)),
            "Download": self._download and _download_text(self._download),
            "Cache": f"about {_size(needed)} in {self._recipe.cache_dir}; {_size(free)} free",
            "Cuts": checked < total
            and f"looked for, with bars, in {checked:,} of {total:,} samples; --preview does all",
            "Previews": self._sheet and self._sheet.path.absolute(),
        }
        return "\n".join(f"{name:<10}{fact}" for name, fact in facts.items() if fact)

    def _input_text(self, name: str) -> str:
        if self._recipe.data.inputs[name] == "aligned":
            return f"{name} (aligned)"
        lengths = {one.cut.frames for sample in self.survey.distinct for one in sample.inputs if one.name == name}
        if len(lengths) == 1:
            return f"{name} (free, {counted(max(lengths), 'frame')})"
        return f"{name} (free, {min(lengths)} to {max(lengths)} frames, by bucket)"

    def _held_out(self) -> str:
        paths = sorted({sample.path for sample in self.survey.holdout})
        more = f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else ""
        return f"{counted(len(self.survey.holdout), 'sample')}: {', '.join(paths[:_NAMED])}{more}"

    def _levels_text(self) -> str:
        if custom := self._recipe.objective.noise_levels:
            return f"Noise levels are drawn by {custom}."
        title = "Noise levels, from 0 (clean) to 1 (noise). High ones teach layout and motion; low ones detail."
        return f"{title}\n{_table(*level_table(self._levels))}"

    def _memory_text(self) -> str:
        if self._memory is None:
            return ""
        if "unavailable" in self._memory:
            return f"No memory estimate: {self._memory['unavailable']}"
        title, *notes = memory_notes(self._memory, self._recipe)
        text = "\n".join([title, _table(*memory_table(self._memory)), *notes])
        if "stages" not in self._memory:
            return text
        title, *notes = stage_notes(self._memory, self._recipe)
        return "\n".join([text, "", title, _table(*stage_table(self._memory)), *notes])

    def _epoch(self) -> str:
        train, batches = self._recipe.train, sum(self._batches.values())
        per_step, note = int(train.batches_per_step), self._start.batch_note
        steps = f"{batches / per_step:,.1f}".removesuffix(".0")
        total = planned_steps(self._recipe, batches)
        caveat = f"\n{'':<10}({note})" if note else ""
        return (
            f"{counted(len(self.survey.samples), 'sample')} in {steps} steps of {counted(per_step, 'micro-batch')}; "
            f"{total:,} steps are {total * per_step / batches:,.1f} epochs{caveat}"
        )

    def _warnings(self) -> list[str]:
        warnings = self._start.warnings + self.survey.warnings + self._windows.warnings()
        warnings += caption_notices(self.survey.distinct, self._family.tokens_cut)
        warnings += self._sound.warnings if self._sound else []
        needed, taken, free = self._cache_size
        if needed > taken + free:
            warnings.append(f"The cache needs about {_size(needed)}, but {_size(free)} is free; set `data.cache_dir`")
        if self._download_problem:
            warnings.append(f"Training would not start. {self._download_problem}")
        try:
            self.survey.check()
        except UserError as error:
            warnings.append(f"Training would not start. {str(error).splitlines()[0].rstrip(':')}")
        return warnings


def _look_at_download(recipe: Recipe, family: "Family") -> tuple[Download | None, str | None]:
    """What is still to be downloaded, and what would stop that: a full disk, a gated model or no connection."""
    download = None
    try:
        if download := pending_download(recipe, family):
            download.check()
    except UserError as error:
        return download, str(error)
    return download, None


def _as_shown(probe: Probe) -> dict[str, Any]:
    return {
        "width": probe.width,
        "height": probe.height,
        "frames": probe.frames,
        "fps": probe.fps and round(probe.fps, 3),
    }


def _download_text(download: Download) -> str:
    if not download.needed:
        return "nothing left"
    return f"{_size(download.needed)} to {download.folder}; {_size(download.free)} free"


def _table(header: Sequence[str], rows: Sequence[Sequence[int | str]]) -> str:
    lines = [header, *([f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    first = str.ljust if isinstance(rows[0][0], str) else str.rjust
    return "\n".join("  ".join([first(line[0], widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)


def _listed(title: str, lines: Iterable[str]) -> str:
    body = "".join(f"\n  {line}" for line in lines)
    return title + body if body else ""


def _time(seconds: float) -> str:
    for unit, name in ((3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:,.1f} {name}"
    return f"{seconds:,.1f} s"


def _size(count: int) -> str:
    power = min(4, max(1, (len(str(count)) - 1) // 3))
    return f"{count / 1000**power:,.1f} {' kMGT'[power]}B"
