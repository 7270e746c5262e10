"""Telling what piles up from what only comes and goes.

A series is the bytes that one stack had allocated and not freed, at each sample. Its floor at a
sample is the least that it ever came to afterwards, in which no passing allocation shows. A leak's
floor rises all through the window. That of a buffer which is replaced, or of a queue with a bound,
rises only at first, until all that it holds was allocated under the tracer.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

MIN_SAMPLES = 3
_JUDGED_AT = (0.4, 0.65, 0.9)
_EVENNESS = 3


class Floors:
    """Of one series, or the sum of several: at each point that is judged, and at the end."""

    def __init__(self, times_s: Sequence[float]) -> None:
        gaps_s = [later - earlier for earlier, later in zip(times_s, times_s[1:])]
        longest_s = sorted(gaps_s)[len(gaps_s) * 9 // 10]  # or a pause would be most of the window
        ages_s = [0, *itertools.accumulate(min(gap_s, longest_s) for gap_s in gaps_s)]
        self._points = [bisect.bisect(ages_s, share * ages_s[-1]) - 1 for share in _JUDGED_AT]
        if len(set(self._points)) < len(_JUDGED_AT):
            self._points = list(range(len(ages_s)))[-len(_JUDGED_AT) :]
        judged_s = times_s[self._points[-1]] - times_s[self._points[0]]
        self._scale = (times_s[-1] - times_s[0]) / max(judged_s, 1e-6)
        self._sums = [0, 0, 0]

    def add(self, series: Sequence[int]) -> int:
        """Returns by how much its own floor rose."""
        floors = [min(series[point:]) for point in self._points]
        self._sums = [total + floors[n] for n, total in enumerate(self._sums)]
        return floors[-1] - floors[0]

    def growth(self) -> int:
        """Over the whole window. A single step is none."""
        first, middle, last = self._sums
        steady = min(last - first, _EVENNESS * min(middle - first, last - middle))
        return round(steady * self._scale)
