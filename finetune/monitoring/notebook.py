"""The losses and the latest videos, drawn under the notebook cell that trains."""

import base64
import sys
import time
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

from finetune.artifacts.report.charts import learning_charts
from finetune.artifacts.report.history import History
from finetune.artifacts.report.journal import SampleVideo
from finetune.artifacts.report.plot import BOTTOM, LEFT, RIGHT, Chart
from finetune.parallel.launch import under_launcher

_CHARTS = ("Held-out loss", "Held-out loss, audio", "Training loss", "Training loss, audio")
_COLOURS = ("#2f7ed8", "#e07b00", "#2e9e5b", "#a557c9")  # enough for two roles of two experts
_MUTE_OTHERS = "this.muted || this.closest('div').querySelectorAll('video').forEach((one) => one.muted = one != this)"
_PAUSE_SECONDS = 2.0
_VIDEO_BYTES = 16 * 2**20  # of all the videos shown; they are stored in the notebook


def in_notebook() -> bool:
    """Processes that `notebook_launcher` forked have the kernel's modules, but may not talk to it."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") and not under_launcher()


class NotebookView:
    """Two outputs that are updated in place, so that a playing video is not restarted by a new point of a curve."""

    def __init__(self, read: Callable[[], History]) -> None:
        """`read` gives the run as it now is."""
        from IPython.display import display

        self._read = read
        self._charts, self._videos = (display({"text/html": ""}, raw=True, display_id=True) for _ in range(2))
        self._due = 0.0
        self._shown: int | None = None

    def update(self, *, now: bool = False) -> None:
        started = time.monotonic()
        if started < self._due and not now:
            return
        history = self._read()
        _show(self._charts, [_svg(chart) for chart in learning_charts(history) if chart.title in _CHARTS])
        latest = next((line for line in reversed(history.validations) if line.videos), None)
        if latest and latest.step != self._shown:
            self._shown, room = latest.step, _VIDEO_BYTES // len(latest.videos)
            _show(self._videos, [_figure(history.folder.path, sample, latest.step, room) for sample in latest.videos])
        # Drawing must stay a small share of the time.
        self._due = time.monotonic() + max(_PAUSE_SECONDS, 50 * (time.monotonic() - started))


def _figure(folder: Path, sample: SampleVideo, step: int, room: int) -> str:
    path = folder / (sample.file or "")
    if path.is_file() and path.stat().st_size <= room:
        source = f"data:video/mp4;base64,{base64.b64encode(path.read_bytes()).decode()}"
        alone = f' onvolumechange="{escape(_MUTE_OTHERS)}"' if sample.audio else ""
        body = f'<video src="{source}" width="256" controls autoplay loop muted playsinline{alone}></video>'
    else:
        body = f"<p>{escape(sample.error or f'Not shown here: {path}')}</p>"
    caption = f"Step {step:,}: {escape(sample.label)}"
    return f'<figure style="margin:0;width:256px">{body}<figcaption>{caption}</figcaption></figure>'


def _show(output: Any, parts: list[str]) -> None:
    output.update({"text/html": f'<div style="display:flex;flex-wrap:wrap;gap:12px">{"".join(parts)}</div>'}, raw=True)


def _svg(chart: Chart) -> str:
    parts = [f'<text x="{LEFT}" y="-4" font-weight="bold">{escape(chart.title)}</text>']
    for y, label in chart.y.ticks():
        parts.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="currentColor" opacity="0.15"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{label}</text>')
    parts += [f'<text x="{x}" y="{BOTTOM + 16}" text-anchor="middle">{label}</text>' for x, label in chart.x.ticks()]
    for curve, colour in zip(chart.curves, _COLOURS, strict=False):
        # The first point twice, so that a curve of one point shows as a dot.
        band, line = (" ".join(f"{p[0]},{p[1]}" for p in points[:1] + points) for points in (curve.band, curve.points))
        parts.append(f'<polygon points="{band}" fill="{colour}" stroke="{colour}" opacity="0.2"/>')
        parts.append(
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round"/>'
        )
    return f'<svg viewBox="0 -20 484 240" width="420" font-size="12" fill="currentColor">{"".join(parts)}</svg>'
