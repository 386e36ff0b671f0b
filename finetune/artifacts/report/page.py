"""Fills the page's template from a run's folder."""

import base64
import hashlib
from functools import cache
from importlib import resources
from pathlib import Path

import jinja2

from finetune.artifacts.report.charts import MAX_OWN_CHARTS, health_charts, learning_charts
from finetune.artifacts.report.gallery import gallery, snapshot_url
from finetune.artifacts.report.history import History
from finetune.artifacts.report.plot import number
from finetune.artifacts.run_folder import RunFolder
from finetune.core.files import write_text
from finetune.errors import UserError

_SIGNATURE = b'<meta name="generator" content="reeltune">'


def write_report(run_dir: Path | str) -> Path:
    """Write `report.html` into a run's folder, from that folder alone, and return its path.

    The page needs no network. It links to videos and snapshots by relative paths, so it moves with the folder.
    """
    folder = RunFolder(Path(run_dir).expanduser())
    path = folder.report_file
    if not folder.status_file.is_file():
        if not folder.metrics.path.is_file():
            lacking = f"{folder.status_file.name} or {folder.metrics.path.name}"
            raise UserError(f"{folder.path} has no {lacking}, so it is not a run. Name an `output_dir`.")
        if path.exists() and _SIGNATURE not in path.read_bytes():
            raise UserError(f"{path} was not written by this command, and would be lost. Move it away first.")
    # A file's name may hold bytes that are not text.
    write_text(path, _render(History(folder.path)).encode(errors="backslashreplace").decode())
    return path


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(number=number, count="{:,}".format, duration=_duration, points=_points)
    return environment.from_string(_asset("page.html.jinja"))


def _render(history: History) -> str:
    script = _asset("page.js")
    return _template().render(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        name=history.folder.path.resolve().name,
        run=history,
        best_snapshot=snapshot_url(history.folder, history.best.step) if history.best else None,
        gallery=gallery(history),
        learning=learning_charts(history),
        health=health_charts(history),
        uncharted=len(history.value_names) - MAX_OWN_CHARTS,
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _points(points: list[tuple]) -> str:
    return " ".join(f"{point[0]:g},{point[1]:g}" for point in points)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{number(seconds, 2)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"
