"""Cutting data down to what the pixels can show, before it is drawn."""

import bisect
import math

import numpy as np

from gpumon.state.series import Series, span_of
from gpumon.state.thinning import Floats as Floats

_JUST_UNDER = 1 - 1e-12
"""So that a point on the last edge is in the last column."""


def visible_curve(
    series: Series, start_s: float, end_s: float, pixels: int
) -> tuple[Floats, Floats]:
    """The samples in view, or each pixel's least and greatest if there are more. Spikes survive."""
    # Views, for the length of this call only: an array that lends its buffer cannot grow.
    times, values = np.frombuffer(series.times_s), np.frombuffer(series.values)
    first, last = np.searchsorted(times, (start_s, end_s))
    span = slice(max(0, first - 1), last + 1)
    times, values = times[span], values[span]
    if len(times) <= 2 * pixels:
        if len(times) > 1 and not math.isnan(values.sum()):
            return times.copy(), values.copy()
        # A line needs two points, so a lone sample, such as a brief compiler's, becomes a dash.
        gaps = np.pad(np.isnan(values), 1, constant_values=True)
        lone = np.flatnonzero(gaps[:-2] & ~gaps[1:-1] & gaps[2:])
        earlier_s = times[lone] - 3 * (end_s - start_s) / pixels
        return np.insert(times, lone, earlier_s), np.insert(values, lone, values[lone])
    edges = np.searchsorted(times, np.linspace(start_s, end_s, pixels + 1))
    starts = np.unique(np.append(0, edges[edges < len(times)]))
    lows, highs = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    return np.repeat(times[starts], 2), np.column_stack((lows, highs)).ravel()


def count_between(series: Series, start_s: float, end_s: float) -> int:
    return bisect.bisect(series.times_s, end_s) - bisect.bisect(series.times_s, start_s)


def column_spans(series: Series, edges_s: Floats) -> tuple[Floats, Floats]:
    """The least and greatest that a line reaches between each two edges. NaN where it is absent."""
    start_s, end_s, count = float(edges_s[0]), float(edges_s[-1]), len(edges_s) - 1
    inside = span_of(series.times_s, start_s, end_s)
    around = slice(max(0, inside.start - 1), inside.stop + 1)
    times, values = np.frombuffer(series.times_s), np.frombuffer(series.values)
    if not len(times):
        return np.full(count, np.nan), np.full(count, np.nan)
    crossings = np.interp(edges_s, times[around], values[around], left=np.nan, right=np.nan)
    lows, highs = np.fmin(crossings[:-1], crossings[1:]), np.fmax(crossings[:-1], crossings[1:])
    columns = ((times[inside] - start_s) * (count * _JUST_UNDER / (end_s - start_s))).astype(
        np.intp
    )
    np.fmin.at(lows, columns, values[inside])
    np.fmax.at(highs, columns, values[inside])
    return lows, highs
