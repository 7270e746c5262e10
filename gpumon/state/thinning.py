"""Keeping only as many points as a screen can show. No spike and no outlier is lost."""

import bisect
import math
from array import array

import numpy as np
from numpy.typing import NDArray

from gpumon.state.dots import Dots
from gpumon.state.series import Numbers, Series, bucket_for

Floats = NDArray[np.float64]
_DOT_ROWS = 56
_FEW_POINTS = 32


def numbers(values: NDArray[np.generic]) -> Numbers:
    return array("d", values.astype(np.float64, copy=False).tobytes())


def extremes(times_s: Floats, values: Floats, bucket_s: float) -> NDArray[np.intp]:
    """The indices of each bucket's least and greatest point, of long gaps, and of both ends."""
    if len(times_s) < 3:
        return np.arange(len(times_s))
    buckets = times_s // bucket_s
    is_first = np.append(True, buckets[1:] != buckets[:-1])
    starts, bucket_of = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    kept = np.isnan(values) & (np.diff(times_s, append=np.inf) >= bucket_s)
    kept[[0, -1]] = True
    kept[:-1] |= kept[1:] & np.isnan(values[1:])  # a line runs up to its gap
    for pick in (np.fmin, np.fmax):
        hits = np.flatnonzero(values == pick.reduceat(values, starts)[bucket_of])
        kept[hits[np.diff(bucket_of[hits], prepend=-1) > 0]] = True
    return np.flatnonzero(kept)


def thinned(series: Series, bucket_s: float, until_s: float = math.inf) -> Series:
    times_s, values = np.array(series.times_s), np.array(series.values)
    count = int(np.searchsorted(times_s, until_s, side="right"))
    old = extremes(times_s[:count], values[:count], bucket_s)
    kept = np.append(old, np.arange(count, len(times_s)))
    return Series(numbers(times_s[kept]), numbers(values[kept]))


def is_dense(series: Series, bucket_s: float, until_s: float) -> bool:
    """Whether it has more than the two points a bucket that thinning would leave."""
    count = bisect.bisect_right(series.times_s, until_s)
    return count > 2 and count > 4 + 2 * (series.times_s[count - 1] - series.times_s[0]) / bucket_s


def rounded(series: Series, bucket_s: float, bits: int, until_s: float) -> Series:
    """With so many bits of each value. Its peak and its end stay exact."""
    if len(series.values) < _FEW_POINTS:
        return series
    times_s, values = np.array(series.times_s), np.array(series.values)
    fractions, exponents = np.frexp(values)
    rough = np.ldexp(np.trunc(np.ldexp(fractions, bits)), exponents - bits)
    is_exact = (values == np.fmax.reduce(values)) | (times_s > until_s)
    is_exact[-1] = True
    grain_s = bucket_for(bucket_s, 4)
    old = slice(0, min(len(times_s) - 1, int(np.searchsorted(times_s, until_s))))
    times_s[old] = np.maximum(times_s[old] // grain_s * grain_s, times_s[0])
    return Series(numbers(times_s), numbers(np.where(is_exact, values, rough)))


def thinned_dots(dots: Dots, cell_s: float, until_s: float = math.inf) -> Dots:
    """One dot for each cell of a grid that has any. Failures have a row of their own."""
    columns = [np.array(column) for column in dots.columns]
    count = int(np.searchsorted(columns[0], until_s, side="right"))
    times_s, heights = columns[0][:count], columns[1][:count]
    spread = np.fmax.reduce(heights, initial=-np.inf) - np.fmin.reduce(heights, initial=np.inf)
    rows = np.nan_to_num(heights // bucket_for(max(spread, 0.5), 2 * _DOT_ROWS), nan=-9999)
    rows = np.where(columns[2][:count] < 0, -9998, rows)
    old = np.sort(np.unique(times_s // cell_s * 20_000 + rows, return_index=True)[1])
    kept = np.append(old, np.arange(count, len(columns[0])))
    return Dots(*(numbers(column[kept]) for column in columns))
