"""Cutting data down to what the pixels can show, before it is drawn."""

import numpy as np
from numpy.typing import NDArray

from gpumon.analysis.series import Series

Floats = NDArray[np.float64]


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
        # A line needs two points, so a lone sample, such as a brief compiler's, becomes a dash.
        gaps = np.pad(np.isnan(values), 1, constant_values=True)
        lone = np.flatnonzero(gaps[:-2] & ~gaps[1:-1] & gaps[2:])
        earlier_s = times[lone] - 3 * (end_s - start_s) / pixels
        return np.insert(times, lone, earlier_s), np.insert(values, lone, values[lone])
    edges = np.searchsorted(times, np.linspace(start_s, end_s, pixels + 1))
    starts = np.unique(np.append(0, edges[edges < len(times)]))
    lows, highs = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    return np.repeat(times[starts], 2), np.column_stack((lows, highs)).ravel()


def distinct_dots(x_px: Floats, y_px: Floats, cell_px: float) -> NDArray[np.intp]:
    """The indices of one dot for each cell that has any."""
    cells = (x_px // cell_px).astype(np.int64) * 100_000 + (y_px // cell_px).astype(np.int64)
    return np.unique(cells, return_index=True)[1]
