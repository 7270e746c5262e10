"""An online verdict on whether a memory series leaks, from its past samples only.

Samples are folded into lows and highs at every time scale (``envelope``). While there is no leak,
each scale is searched for one as it gains blocks (``onset``), so long scales are searched seldom
and the cost of a sample does not grow with the run. A leak is then held to looser terms than it
was found by (``growth``), so the verdict does not flap.
"""

import math

from gpumon.leaks.envelope import Envelope
from gpumon.leaks.growth import GROWING, Growth, Leak
from gpumon.leaks.onset import Onset, Wait, find_onset
from gpumon.leaks.shapes import Shape, describe

__all__ = ["Leak", "LeakDetector", "Shape"]

# The shortest block holds two samples or more and spans this, just under a second for jitter.
MIN_BLOCK_S = 0.85


class LeakDetector:
    """Judges one series. ``leak`` stays the same object until the series is judged again."""

    def __init__(self) -> None:
        self.leak: Leak | None = None
        self._envelope = Envelope()
        self._growth: Growth | None = None
        self._shape: Shape | None = None
        self._resting_until_s: dict[int, float] = {}  # by scale
        self._now_s = -math.inf
        self._block_ends_s: float | None = None
        self._low_s = self._low = self._high_s = self._high = 0.0

    @property
    def shape(self) -> Shape:
        if self.leak is not None:
            return "leak"
        if self._shape is None:
            self._shape = describe(self._envelope)
            if self._growth and self._shape == "warming up":
                self._shape = "levelling off"
        return self._shape

    def lowest_since(self, time_s: float) -> float | None:
        """None until it has a few samples."""
        return self._envelope.lowest_since(time_s) if self._envelope.scales else None

    def add(self, time_s: float, value_bytes: float) -> None:
        """Take a sample. One that is older than the last, or is not a real size, is ignored."""
        if not (self._now_s <= time_s and -1e18 < time_s < 1e18 and -1e30 < value_bytes < 1e30):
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
            self._block_ends_s = self._shape = None
            if paired := self._envelope.add(self._low_s, self._low, self._high_s, self._high):
                # The two finest scales would cost the most, so they wait for a pair of blocks.
                self._judge(paired + (paired > 1))

    def _judge(self, fresh_scales: int) -> None:
        now_s, scales = self._now_s, self._envelope.scales
        if self._growth:
            self.leak = self._growth.judge(now_s)
            if self.leak:
                return
            if self._growth.over:
                # What ended may have been one tooth of a longer leak.
                self._growth, fresh_scales = None, len(scales)
        for index in reversed(range(min(fresh_scales, len(scales)))):
            if now_s < self._resting_until_s.get(index, now_s):
                continue
            found = find_onset(self._envelope, index)
            if isinstance(found, Wait):
                self._resting_until_s[index] = found.until_s
            elif found and self._adopt(found):
                return

    def _adopt(self, onset: Onset) -> bool:
        """Report a leak that was found, unless it only echoes growth that has stopped."""
        stalled_s = self._growth.stalled_s if self._growth else None
        if stalled_s is not None and onset.trend.end_s - stalled_s < onset.trend.span_s / 6:
            return False
        growth = Growth(self._envelope, onset)
        if growth.keeps(GROWING, self._now_s) and (leak := growth.judge(self._now_s)):
            self._growth, self.leak = growth, leak
        return self.leak is not None
