"""The lows and highs of a series at every time scale, in bounded memory."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

Point = tuple[float, float]  # seconds and bytes

BLOCKS = 32
# The shortest block takes a second or more, so the longest scale spans about a year or more.
MAX_SCALES = 21


class Scale:
    """The last ``BLOCKS`` blocks of one length. Extremes keep the time at which they were seen."""

    __slots__ = ("count", "high_times_s", "highs", "low_times_s", "lows")

    def __init__(self) -> None:
        self.count = 0
        self.low_times_s = array("d")
        self.lows = array("d")
        self.high_times_s = array("d")
        self.highs = array("d")

    @property
    def forgot(self) -> bool:
        """Whether the start of the series has left this scale."""
        return self.count > BLOCKS

    @property
    def block_s(self) -> float:
        """The mean length of a block."""
        return (self.low_times_s[-1] - self.low_times_s[0]) / max(len(self.lows) - 1, 1)

    def edge(self, of_highs: bool) -> tuple[Sequence[float], Sequence[float]]:
        """The times and values of the highs, or of the lows."""
        return (self.high_times_s, self.highs) if of_highs else (self.low_times_s, self.lows)


class Envelope:
    """Scales whose blocks each cover two blocks of the scale before."""

    __slots__ = ("scales",)

    def __init__(self) -> None:
        self.scales: list[Scale] = []

    def add(self, low_time_s: float, low: float, high_time_s: float, high: float) -> int:
        """Add a block to the finest scale. Returns how many scales completed a pair of blocks."""
        scales = self.scales
        for index in range(MAX_SCALES):
            if index == len(scales):
                scales.append(Scale())
            scale = scales[index]
            lows, highs = scale.lows, scale.highs
            scale.low_times_s.append(low_time_s)
            lows.append(low)
            scale.high_times_s.append(high_time_s)
            highs.append(high)
            scale.count += 1
            if scale.count > BLOCKS:
                del scale.low_times_s[0], lows[0], scale.high_times_s[0], highs[0]
            if scale.count & 1:
                return index
            if lows[-2] <= low:
                low_time_s, low = scale.low_times_s[-2], lows[-2]
            if highs[-2] > high:
                high_time_s, high = scale.high_times_s[-2], highs[-2]
        return MAX_SCALES

    def covering(self, time_s: float) -> int:
        """The index of the finest scale that reaches back to ``time_s``."""
        for index, scale in enumerate(self.scales):
            if scale.low_times_s[0] <= time_s or not scale.forgot:
                return index
        return len(self.scales) - 1

    def lowest_since(self, time_s: float) -> float:
        """The lowest value since ``time_s``, or since a little before it."""
        scale = self.scales[self.covering(time_s)]
        return min(scale.lows[max(bisect_left(scale.low_times_s, time_s) - 1, 0) :])

    def backwards(self, finest: int, of_highs: bool = False) -> list[Point]:
        """The lows or highs from now to the start of the series, coarser with age."""
        points: list[Point] = []
        for scale in self.scales[finest:]:
            times_s, values = scale.edge(of_highs)
            older = bisect_left(times_s, points[-1][0] if points else math.inf)
            points += zip(times_s[:older][::-1], values[:older][::-1], strict=True)
            if not scale.forgot:
                break
        return points


class Fall(NamedTuple):
    start_s: float
    end_s: float


def falls(past: list[Point], size: float) -> list[Fall]:
    """Every fall of at least ``size`` from a peak to a trough, latest first like ``past``."""
    found = []
    trough_s = None  # set while the peak before that trough is being sought
    extreme_s, extreme = past[0]
    for time_s, value in past:
        if value < extreme if trough_s is None else value > extreme:
            extreme_s, extreme = time_s, value
        elif abs(value - extreme) >= size:
            if trough_s is not None:
                found.append(Fall(extreme_s, trough_s))
            trough_s = extreme_s if trough_s is None else None
            extreme_s, extreme = time_s, value
    return found if trough_s is None else [*found, Fall(extreme_s, trough_s)]
