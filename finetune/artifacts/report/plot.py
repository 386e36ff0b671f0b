"""Line charts, laid out as SVG coordinates. A chart's size does not grow with its data."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

LEFT, RIGHT, TOP, BOTTOM = 56, 464, 10, 196  # the plotting area, in a view of 484 x 220
MAX_POINTS = 400
TREND_POINTS = 50
COLOURS = 6  # in the style sheet

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Series:
    name: str
    x: Values  # ascending
    y: Values  # finite
    noisy: bool = False  # drawn as a trend, over a faint band that keeps every spike
    place: int | None = None  # decides its colour; by default, its place in the chart


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float  # where `low` lies in the view
    end: float
    log: bool = False
    whole: bool = False  # only whole numbers get ticks

    def place(self, values: Values | float) -> Values:
        warp = np.log10 if self.log else np.asarray
        share = (warp(values) - warp(self.low)) / (warp(self.high) - warp(self.low))
        return np.round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Round values inside the axis, as places and labels."""
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            leads = (1, 3) if len(powers) <= 5 else (1,)
            values = [lead * 10.0**power for power in powers[:: math.ceil(len(powers) / 7)] for lead in leads]
        else:
            rough = max((self.high - self.low) / 6, 1 if self.whole else 0)
            unit = 10.0 ** math.floor(math.log10(rough))
            gap = next(unit * lead for lead in (1, 2, 5, 10) if unit * lead >= rough)
            values = [gap * index for index in range(math.floor(self.low / gap), math.ceil(self.high / gap) + 1)]
        return [(float(self.place(value)), number(value, 4)) for value in values if self.low <= value <= self.high]


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[tuple[float, float, str, str]]  # x and y in the view, then both as text
    band: list[tuple[float, float]]  # a closed outline
    colour: int
    dashed: bool


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    x: Axis
    y: Axis
    curves: list[Curve] = field(default_factory=list)
    mark: float | None = None  # where the best checkpoint lies in the view


def chart(
    title: str, note: str, series: list[Series], *, over: str = "step", mark: int | None = None, linear: bool = False
) -> Chart | None:
    """None where there is nothing to draw. `over` names the x axis: steps, or something from 0 to 1.

    Values that span a wide range get a log scale, unless `linear` is set.
    """
    series = [one for one in series if len(one.x)]
    if not series:
        return None
    steps = over == "step"
    x = Axis(0, max(1, *(one.x.max() for one in series)), LEFT, RIGHT, whole=steps)
    y = _value_axis(min(one.y.min() for one in series), max(one.y.max() for one in series), linear)
    curves = [_curve(one, x, y, over, index if one.place is None else one.place) for index, one in enumerate(series)]
    return Chart(title, note, x, y, curves, None if mark is None else float(x.place(mark)))


def number(value: float, digits: int = 3) -> str:
    """A number in few characters: 0.0312, 1e-4, 12.5k."""
    value = float(f"{value:.{digits}g}")
    if value and not 1e-3 <= abs(value) < 1e12:
        mantissa, power = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(power)}"
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def _value_axis(low: float, high: float, linear: bool) -> Axis:
    if not linear and low > 0 and high > 30 * low:
        return Axis(low / 1.2, high * 1.2, BOTTOM, TOP, log=True)
    margin = max(0.06 * (high - low), 0.005 * abs(high)) or 1.0
    return Axis(max(0.0, low - margin) if low >= 0 else low - margin, high + margin, BOTTOM, TOP)


def _curve(series: Series, x: Axis, y: Axis, over: str, place: int) -> Curve:
    smoothed = series.noisy and len(series.x) >= 20
    count = min(TREND_POINTS, len(series.x) // 4) if smoothed else MAX_POINTS
    starts = _starts(len(series.x), count)
    sizes = np.diff(starts, append=len(series.x))
    xs, ys = (np.add.reduceat(values, starts) / sizes for values in (series.x, series.y))
    wheres = [f"{over} {a:,.0f}" if x.whole else f"{over} {a:.2f}" for a in xs.tolist()]
    values = [number(b, 4) for b in ys.tolist()]
    points = list(zip(x.place(xs).tolist(), y.place(ys).tolist(), wheres, values, strict=True))
    band = _band(series, x, y) if len(points) < len(series.x) else []
    return Curve(series.name, points, band, place % COLOURS, dashed=place >= COLOURS)


def _band(series: Series, x: Axis, y: Axis) -> list[tuple[float, float]]:
    starts = _starts(len(series.x), MAX_POINTS)
    places = x.place(series.x[starts]).tolist()
    highs, lows = (y.place(pick.reduceat(series.y, starts)).tolist() for pick in (np.maximum, np.minimum))
    return [*zip(places, highs, strict=True), *zip(places[::-1], lows[::-1], strict=True)]


def _starts(length: int, count: int) -> NDArray[np.int64]:
    """Where each of at most `count` even runs begins."""
    count = min(count, length)
    return np.arange(count) * length // count
