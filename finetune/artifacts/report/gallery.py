"""The grid of sample videos: a row for each prompt, a column for each step."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from finetune.artifacts.report.history import History, SampleVideo, ValidationLine
from finetune.artifacts.run_folder import RunFolder

MAX_COLUMNS = 40
MAX_ROWS = 100
MAX_VIDEOS = 600  # browsers refuse more than about a thousand players on a page


@dataclass(frozen=True)
class Column:
    step: int
    best: bool
    snapshot: str | None  # a relative URL


@dataclass(frozen=True)
class Cell:
    video: str | None = None  # a relative URL
    problem: str | None = None


@dataclass(frozen=True)
class Gallery:
    columns: list[Column]
    rows: list[tuple[str, list[Cell]]]
    sampled_steps: int  # in the run, of which the page may show only some
    prompts: int


def gallery(history: History) -> Gallery:
    sampled = {line.step: _by_row(line) for line in history.validations if line.samples}
    rows = list(dict.fromkeys(row for samples in sampled.values() for row in samples))
    shown = rows[:MAX_ROWS]
    best = history.best.step if history.best else None
    steps = _spread(list(sampled), min(MAX_COLUMNS, MAX_VIDEOS // max(1, len(shown))), keep=best)
    return Gallery(
        columns=[Column(step, step == best, snapshot_url(history.folder, step)) for step in steps],
        rows=[(row[0], [_cell(history.folder.path, sampled[step].get(row)) for step in steps]) for row in shown],
        sampled_steps=len(sampled),
        prompts=len(rows),
    )


def snapshot_url(folder: RunFolder, step: int) -> str | None:
    """The LoRA file of a step, or its folder where it has several."""
    snapshot = folder.snapshot(step)
    if not snapshot.is_dir():
        return None
    files = list(snapshot.glob("*.safetensors"))
    name = quote(files[0].name) if len(files) == 1 else ""
    return f"{snapshot.relative_to(folder.path).as_posix()}/{name}"


def _by_row(line: ValidationLine) -> dict[tuple[str, int], SampleVideo]:
    """Rows follow the prompt, as the list may change on a resume. One prompt may appear twice, with unlike seeds."""
    seen: Counter[str] = Counter()
    rows = {}
    for sample in line.samples:
        seen[sample.prompt] += 1
        rows[sample.prompt, seen[sample.prompt]] = sample
    return rows


def _spread(steps: list[int], count: int, keep: int | None) -> list[int]:
    """At most `count` of `steps`, evenly spaced, with the first, the last and `keep`."""
    if len(steps) <= count:
        return steps
    even = {steps[round(index * (len(steps) - 1) / (count - 2))] for index in range(count - 1)}
    return [step for step in steps if step in even or step == keep]


def _cell(folder: Path, sample: SampleVideo | None) -> Cell:
    if sample is None:
        return Cell()
    if sample.file is None:
        return Cell(problem=f"Failed: {sample.error or 'no reason was recorded'}")
    path = PurePosixPath(sample.file.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not (folder / path).is_file():
        return Cell(problem=f"{sample.file} is not in the run's folder")
    return Cell(video=quote(str(path), errors="surrogateescape"))
