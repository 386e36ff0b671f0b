"""The grid of sample videos: a column for each step, and a row for each prompt of each run."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from finetune.artifacts.best import score_label
from finetune.artifacts.report.history import History
from finetune.artifacts.report.journal import SampleVideo, ValidationLine
from finetune.artifacts.report.links import Links

MAX_COLUMNS = 40
MAX_ROWS = 100
MAX_VIDEOS = 600  # browsers refuse more than about a thousand players on a page
_STILLS = (".png", ".jpg", ".jpeg", ".webp")

Prompt = tuple[str, int]  # its text, and how many prompts up to it have that text


@dataclass(frozen=True)
class Cell:
    url: str | None = None
    still: bool = False
    audio: bool = False
    problem: str | None = None
    scores: dict[str, float | None] = field(default_factory=dict)  # of a rollout, by label


@dataclass(frozen=True)
class Row:
    run: int  # its place among the runs
    inputs: dict[str, Cell]  # what the row's latest video was given, by name
    truth: Cell | None  # the real clip, where the row is of a held-out one
    cells: list[Cell]


@dataclass(frozen=True)
class Gallery:
    steps: list[int]
    groups: list[tuple[str, list[Row]]]  # by prompt
    sampled_steps: int  # in the runs, of which the page may show only some
    prompts: int

    @property
    def beside(self) -> str:
        """The heading of the column before the steps. Empty if there is none."""
        rows = [row for _, rows in self.groups for row in rows]
        kinds = {"given": any(row.inputs for row in rows), "real": any(row.truth for row in rows)}
        return " and ".join(kind for kind, present in kinds.items() if present)


def gallery(runs: Sequence[tuple[History, Links]]) -> Gallery:
    sampled = [{line.step: _by_prompt(line) for line in run.validations if line.videos} for run, _ in runs]
    prompts = list(dict.fromkeys(prompt for run in sampled for videos in run.values() for prompt in videos))
    shown = prompts[: max(1, MAX_ROWS // len(runs))]
    all_steps = sorted({step for run in sampled for step in run})
    keep = {run.best.step for run, _ in runs if run.best} | {max(run) for run in sampled if run}
    steps = _spread(all_steps, min(MAX_COLUMNS, MAX_VIDEOS // max(1, len(shown) * len(runs))), keep)
    groups = []
    for prompt in shown:
        rows = []
        for place, (_, links) in enumerate(runs):
            if videos := {step: videos[prompt] for step, videos in sampled[place].items() if prompt in videos}:
                rows.append(_row(place, links, videos, steps))
        groups.append((prompt[0], rows))
    return Gallery(steps, groups, len(all_steps), len(prompts))


def _by_prompt(line: ValidationLine) -> dict[Prompt, SampleVideo]:
    """Rows follow the prompt, as the list may change on a resume. One prompt may appear twice, with unlike seeds."""
    seen: Counter[str] = Counter()
    videos = {}
    for sample in line.videos:
        seen[sample.label] += 1
        videos[sample.label, seen[sample.label]] = sample
    return videos


def _spread(steps: list[int], count: int, keep: Collection[int]) -> list[int]:
    """About `count` of `steps`, evenly spaced, with the first, the last and those to `keep`."""
    if len(steps) <= count:
        return steps
    gaps = max(1, count - len(keep) - 1)
    even = {steps[round(index * (len(steps) - 1) / gaps)] for index in range(gaps + 1)}
    return [step for step in steps if step in even or step in keep]


def _row(place: int, links: Links, videos: dict[int, SampleVideo], steps: list[int]) -> Row:
    latest = next((video for video in reversed(videos.values()) if video.file), videos[max(videos)])
    inputs = {name: _file(links, file) for name, file in latest.inputs.items()}
    truth = _file(links, latest.truth, audio=latest.truth_audio) if latest.truth else None
    return Row(place, inputs, truth, [_cell(links, videos.get(step)) for step in steps])


def _cell(links: Links, sample: SampleVideo | None) -> Cell:
    if sample is None:
        return Cell()
    if sample.file is None:
        return Cell(problem=f"Failed: {sample.error or 'no reason was recorded'}")
    scores = {score_label(name): one for name, one in sample.scores.items()}
    return replace(_file(links, sample.file, audio=sample.audio), scores=scores)


def _file(links: Links, name: str, *, audio: bool = False) -> Cell:
    if url := links.recorded(name):
        return Cell(url, still=PurePosixPath(name).suffix.lower() in _STILLS, audio=audio)
    return Cell(problem=f"{name} is not in the run's folder")
