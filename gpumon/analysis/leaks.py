"""An online verdict on whether a memory series leaks, from its past samples only.

Samples are folded into lows and highs at every time scale (``envelope``). While there is no leak,
each scale is searched for one as it gains blocks (``onset``). A leak that was found is held to
looser terms than it was found by, so the verdict does not flap.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

from gpumon.analysis.envelope import Envelope
from gpumon.analysis.onset import (
    EVEN_RISES,
    SURE,
    Onset,
    find_onset,
    is_slowing,
    material_bytes,
    trend_of,
)
from gpumon.analysis.shapes import Shape, describe
from gpumon.analysis.trend import Trend

__all__ = ["Leak", "LeakDetector", "Shape"]

MIN_BLOCK_S = 0.95
MIN_PATIENCE_S = 15.0
# Growth has stopped once it stays under this share of its rate for this many of its pauses.
STALLED = 0.15
PAUSES = 3.0
MIN_RATE_MARGIN = 0.05


@dataclass(frozen=True)
class Leak:
    since_s: float  # when this growth began
    bytes_per_s: float  # the best estimate of the present rate
    low_bytes_per_s: float
    high_bytes_per_s: float
    level_bytes: float  # the trend's value now, under any spikes or teeth
    peak_bytes: float  # how high recent spikes or teeth reach at that level


class LeakDetector:
    """Judges one series. ``leak`` stays the same object until the series is judged again."""

    def __init__(self) -> None:
        self.leak: Leak | None = None
        self._envelope = Envelope()
        self._growth: _Growth | None = None
        self._shape: Shape | None = None
        self._withdrawn_s = -math.inf
        self._now_s = -math.inf
        self._block_ends_s: float | None = None
        self._low_s = self._low = self._high_s = self._high = 0.0

    @property
    def shape(self) -> Shape:
        if self.leak is not None:
            return "leak"
        if self._shape is None:
            self._shape = describe(self._envelope)
        return self._shape

    def add(self, time_s: float, value_bytes: float) -> None:
        """Take a sample. One that is older than the last, or is not finite, is ignored."""
        if not (self._now_s <= time_s < math.inf and -1e30 < value_bytes < 1e30):
            return
        self._now_s = time_s
        if self._block_ends_s is None:
            self._block_ends_s = time_s + MIN_BLOCK_S
            self._low_s = self._high_s = time_s
            self._low = self._high = value_bytes
            return
        if value_bytes < self._low:
            self._low_s, self._low = time_s, value_bytes
        elif value_bytes >= self._high:
            self._high_s, self._high = time_s, value_bytes
        if time_s >= self._block_ends_s:
            self._block_ends_s = None
            if ready := self._envelope.add(self._low_s, self._low, self._high_s, self._high):
                self._judge(ready)

    def _judge(self, ready: int) -> None:
        self._shape = None
        if self._growth is None:
            for index in reversed(range(ready)):
                if onset := find_onset(self._envelope, index):
                    growth = _Growth(self._envelope, onset)
                    # Long scales lag, and still show growth that has just stopped.
                    if growth.continues(self._now_s, 0.5):
                        self._growth = growth
                        break
            else:
                return
        self.leak = self._growth.judge(self._now_s)
        if self.leak is None:
            self._growth = None


class _Growth:
    """A leak that was found, followed until it stops."""

    def __init__(self, envelope: Envelope, onset: Onset) -> None:
        self._envelope = envelope
        self._since_s = onset.since_s
        self._of_highs = onset.of_highs
        self._whole = self._present = onset.trend
        self._trends: dict[int, tuple[int, Trend | None]] = {}
        self._patience_s = _patience_s(onset.trend)
        self._above_bytes = 0.0
        self._refit_at = 0

    def judge(self, now_s: float) -> Leak | None:
        finest = self._envelope.scales[0]
        if not self.continues(now_s, STALLED):
            return None
        if finest.count >= self._refit_at:
            self._refit(now_s)
        trend = self._present
        level = min(trend.at(now_s), max(finest.highs[-2:]))
        margin = 1 + max(
            MIN_RATE_MARGIN,
            SURE * trend.rate_error,
            min(abs(trend.slowing_per_s) * trend.span_s / 2, 1),
        )
        rate = trend.bytes_per_s
        return Leak(
            self._since_s,
            rate,
            rate / margin,
            rate * margin,
            level,
            max(level + self._above_bytes, *finest.highs[-2:]),
        )

    def continues(self, now_s: float, share: float) -> bool:
        """Whether the series still grows at ``share`` of its rate or more."""
        finest = self._envelope.scales[0]
        whole = self._whole
        if (
            max(finest.highs[-4:])
            < whole.end_bytes - whole.growth_bytes / 2 - 3 * whole.scatter_bytes
        ):
            return False
        patience_s = max(self._patience_s, (now_s - self._since_s) / 32)
        scale = self._envelope.scales[self._envelope.covering(now_s - 4 / 3 * patience_s)]
        times_s = scale.low_times_s
        back = max(len(times_s) - bisect_left(times_s, now_s - patience_s), 3)
        width = back // 3
        if back + width > len(times_s) or times_s[-back - 1] < self._since_s:
            return True
        rate = min(whole.bytes_per_s, self._present.bytes_per_s)
        expected = share * rate * min(times_s[-1] - times_s[-back - 1], 2 * patience_s)
        then = slice(-back - width, -back)
        return (
            min(scale.lows[-width:]) - min(scale.lows[then]) > expected
            or max(scale.highs[-width:]) - max(scale.highs[then]) > expected
        )

    def _refit(self, now_s: float) -> None:
        scales = self._envelope.scales
        top = self._envelope.covering(self._since_s)
        self._refit_at = scales[0].count + min(4 << top, 32)
        whole = self._trend(top) or self._whole
        self._whole = present = whole
        chosen = top
        self._patience_s = _patience_s(whole)
        for index in reversed(range(top)):
            trend = self._trend(index)
            if trend is None or trend.rises < EVEN_RISES or trend.span_s < 2 * whole.pause_s:
                break
            error = SURE * trend.rate_error + MIN_RATE_MARGIN
            if abs(present.bytes_per_s / trend.bytes_per_s - 1) > error:
                present, chosen = trend, index
        self._present = present
        scale = scales[chosen]
        self._above_bytes = max(
            0.0,
            *(
                high - present.at(time_s)
                for time_s, high in zip(scale.high_times_s[-12:], scale.highs[-12:], strict=True)
                if time_s >= present.start_s
            ),
            0.0,
        )

    def _trend(self, index: int) -> Trend | None:
        scale = self._envelope.scales[index]
        count, trend = self._trends.get(index, (0, None))
        if scale.count > count:
            blocks = len(scale.lows) - bisect_left(scale.low_times_s, self._since_s)
            trend = trend_of(scale, max(blocks, 1), self._of_highs, 3)
            self._trends[index] = scale.count, trend
        return trend


def _patience_s(trend: Trend) -> float:
    """How long this growth must stand still before that says something."""
    return max(MIN_PATIENCE_S, PAUSES * trend.pause_s, 6 * trend.scatter_bytes / trend.bytes_per_s)
