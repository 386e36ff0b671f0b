"""Fills the templates: the report of one run, and the comparison of several."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from finetune.artifacts.report.charts import (
    MAX_CURVES,
    MAX_OWN_CHARTS,
    comparison_charts,
    expert_losses,
    health_charts,
    learning_charts,
)
from finetune.artifacts.report.differences import differences, unlike_measures
from finetune.artifacts.report.gallery import gallery
from finetune.artifacts.report.history import History
from finetune.artifacts.report.links import Links
from finetune.artifacts.report.plot import number
from finetune.artifacts.run_folder import RunFolder
from finetune.artifacts.run_names import named_runs
from finetune.core.files import write_text
from finetune.errors import UserError

REFRESH_SECONDS = 30  # how often a live run writes its report, and an open page loads it again
HARD_FILES = 15
_SIGNATURE = b'<meta name="generator" content="reeltune">'


def write_report(run_dir: Path | str, output: Path | None = None) -> Path:
    """Write a run's page, from its folder alone, to `output` or its `report.html`, and return the path.

    The page needs no network. It links to videos and snapshots by relative paths, so it moves with the folder.
    """
    folder = _run_folder(run_dir)
    if output or not folder.status_file.is_file():
        _check_ours(output or folder.report_file)
    return write_history(History(folder.path), output)


def write_history(history: History, output: Path | None = None) -> Path:
    """The same, for a run that is read already."""
    path = output or history.folder.report_file
    links = Links(history.folder, path)
    return _write(
        path,
        "report.html.jinja",
        name=history.folder.path.resolve().name,
        # Only the run's own report is written again, so only that is worth loading again.
        refresh=REFRESH_SECONDS if output is None and history.status.get("state") == "running" else None,
        run=history,
        links=links,
        experts=expert_losses(history),
        gallery=gallery([(history, links)]),
        learning=learning_charts(history),
        health=health_charts(history),
        uncharted=sum(max(0, len(names) - MAX_OWN_CHARTS) for names in (history.value_names, history.logged)),
        hard_files=history.files.hardest(HARD_FILES),
        hard_soundtracks=history.soundtracks.hardest(HARD_FILES),
    )


def write_comparison(run_dirs: Sequence[Path], output: Path | None = None) -> Path:
    """Write one page about several runs, to `output` or `comparison.html` in the first, and return the path."""
    folders = {name: _run_folder(path) for name, path in named_runs(run_dirs).items()}
    if len(folders) > MAX_CURVES:
        raise UserError(f"A chart can tell {MAX_CURVES} runs apart, and these are {len(folders)}. Name fewer.")
    path = output or next(iter(folders.values())).path / "comparison.html"
    _check_ours(path)
    runs = {name: History(folder.path) for name, folder in folders.items()}
    histories = list(runs.values())
    links = [Links(folder, path) for folder in folders.values()]
    return _write(
        path,
        "comparison.html.jinja",
        name=", ".join(runs),
        refresh=None,
        names=list(runs),
        runs=histories,
        links=links,
        differences=differences(histories),
        unlike=unlike_measures(histories),
        gallery=gallery(list(zip(histories, links, strict=True))),
        charts=comparison_charts(runs),
    )


def _run_folder(run_dir: Path | str) -> RunFolder:
    folder = RunFolder(Path(run_dir).expanduser())
    if not folder.status_file.is_file() and not folder.metrics.path.is_file():
        lacking = f"{folder.status_file.name} or {folder.metrics.path.name}"
        raise UserError(f"{folder.path} has no {lacking}, so it is not a run. Name an `output_dir`.")
    return folder


def _check_ours(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file, such as {path / 'runs.html'}.")
    if path.exists():
        with path.open("rb") as file:
            if _SIGNATURE not in file.read(4096):
                raise UserError(f"{path} was not written by this command, and would be lost. Move it away first.")


def _write(path: Path, template: str, **values: Any) -> Path:
    write_text(path, _environment().get_template(template).render(values))
    return path


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, count="{:,}".format, duration=_duration, points=_points)
    script = _asset("page.js")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(style=_asset("page.css"), script=script, script_hash=script_hash)
    return environment


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _points(points: list[tuple]) -> str:
    return " ".join(f"{point[0]:g},{point[1]:g}" for point in points)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{number(seconds, 2)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"
