import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpumon.gui.model.trial_store import in_order
from gpumon.gui.plots.reduce import column_spans, visible_curve
from gpumon.state.series import Series


@given(st.integers(0, 4999), st.integers(10, 3000))
def test_a_single_spike_survives_at_any_width(spike, pixels):
    series = Series()
    for second in range(5000):
        series.add(second, 9 if second == spike else None if second % 700 == 1 else 1)
    times_s, values = visible_curve(series, 0, 5000, pixels)
    assert len(values) <= 2 * pixels + 2
    assert abs(times_s[np.nanargmax(values)] - spike) <= 5000 / pixels
    assert (np.nanmin(values), np.nanmax(values)) == (1, 9)
    series.add(5000, 1)  # what was returned must not pin the buffer


def test_a_lone_sample_is_drawn_as_a_dash():
    series = Series()
    for second, value in enumerate([1, 2, None, 7, None]):
        series.add(second, value)
    times_s, values = visible_curve(series, 0, 10, 300)
    assert times_s[values == 7].tolist() == [2.9, 3]
    assert len(values) == 6


@given(st.integers(0, 4999), st.integers(10, 3000))
def test_a_single_spike_fills_its_column_and_a_gap_stays_empty(spike, pixels):
    series = Series()
    for second in range(7000):
        series.add(second, 9 if second == spike else None if 5000 <= second < 6900 else 1)
    lows, highs = column_spans(series, np.linspace(0, 7000, pixels + 1))
    assert np.nanmax(highs) == 9 and abs(np.nanargmax(highs) - spike * pixels // 7000) <= 1
    assert np.nanmin(lows) == 1 and np.isnan(highs[6000 * pixels // 7000])


@given(st.lists(st.none() | st.floats(width=32, allow_nan=False)), st.booleans())
def test_rows_sort_stably_with_unknowns_last(keys, descending):
    known = [n for n, key in enumerate(keys) if key is not None]
    expected = sorted(known, key=keys.__getitem__, reverse=descending)
    expected += [n for n, key in enumerate(keys) if key is None]
    assert in_order(np.arange(len(keys)), np.array(keys, float), descending).tolist() == expected
