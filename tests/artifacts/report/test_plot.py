import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.artifacts.report.plot import BOTTOM, LEFT, MAX_POINTS, RIGHT, TOP, Series, chart, number

finite = st.floats(allow_nan=False, allow_infinity=False, width=32)


def draw(values, noisy):
    return chart("", "", [Series("", np.arange(1.0, len(values) + 1), np.array(values, float), noisy)])


@given(st.lists(finite, min_size=1, max_size=60), st.booleans())
def test_any_values_land_inside_the_frame_between_distinct_ticks(values, noisy):
    drawn = draw(values, noisy)
    for x, y, *_ in drawn.curves[0].points + drawn.curves[0].band:
        assert LEFT <= x <= RIGHT and TOP <= y <= BOTTOM
    for axis in (drawn.x, drawn.y):
        labels = [label for _, label in axis.ticks()]
        assert 2 <= len(set(labels)) == len(labels) <= 10


@pytest.mark.parametrize("noisy", [True, False])
def test_one_spike_in_a_long_run_stays_visible(noisy):
    values = np.ones(100_000)
    values[54_321] = 900
    drawn = draw(values, noisy)
    (curve,) = drawn.curves
    assert len(curve.points) <= MAX_POINTS and len(curve.band) <= 2 * MAX_POINTS
    x, y = min(curve.band, key=lambda point: point[1])
    assert y == drawn.y.place(900)
    assert x == pytest.approx(drawn.x.place(54_322), abs=1.1)


def test_numbers_are_short():
    values = [0, 0.031234, -2.5, 1e-4, 999.9, 12_500, 43_745_280, 1.462e9, 3e20]
    assert list(map(number, values)) == ["0", "0.0312", "-2.5", "1e-4", "1k", "12.5k", "43.7M", "1.46B", "3e20"]
