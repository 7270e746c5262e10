"""A leak that was found, followed until it stops."""

import math
from bisect import bisect_left
from dataclasses import dataclass

from gpumon.leaks.envelope import BLOCKS, Envelope, Scale
from gpumon.leaks.onset import EVEN_RISES, Onset, find_onset, material_bytes, trend_since
from gpumon.leaks.trend import SURE, Trend

# Growth that is new, or resumes, must lately have kept this share of its rate.
GROWING = 0.5
# Growth has stopped once it stays under this share of its rate for this many of its pauses.
STALLED = 0.15
PAUSES = 3.0
MIN_PATIENCE_S = 15.0
# The wait is also long enough for the growth to exceed its scatter this many times.
SCATTERS = 8.0
MIN_RATE_MARGIN = 0.05
# Fewer than it took to find the leak, so that a verdict near the line does not flap.
HELD_RISES = 2.0
# It has levelled off once its rate decays with a time constant under this share of its age.
LEVELLED = 0.55


@dataclass(frozen=True)
class Leak:
    since_s: float  # when this growth began
    bytes_per_s: float  # the best estimate of the present rate
    low_bytes_per_s: float  # a range for the rate: 0 < low <= rate <= high
    high_bytes_per_s: float
    level_bytes: float  # the trend's value now, under any spikes or teeth
    peak_bytes: float  # how high recent spikes or teeth reach at that level

    def times(self, share: float) -> "Leak":
        """The part of it that one process has, whose own level is not known here."""
        rates = (self.bytes_per_s, self.low_bytes_per_s, self.high_bytes_per_s)
        likely, low, high = (share * rate for rate in rates)
        return Leak(self.since_s, likely, low, high, 0, 0)


class Growth:
    """Active, stalled (withdrawn, but it may resume) or over."""

    def __init__(self, envelope: Envelope, onset: Onset) -> None:
        self.over = False
        self.stalled_s: float | None = None
        self._envelope = envelope
        self._onset = onset
        self._whole = self._present = onset.trend
        self._fits: dict[int, tuple[int, Trend | None]] = {}  # by scale, with its block count
        self._levelling = False
        self._above_bytes = 0.0
        self._stalled_bytes = 0.0
        self._patience_s = 0.0
        self._longest_stall_s = 0.0
        self._refit_at = 0
        self._refit()

    def judge(self, now_s: float) -> Leak | None:
        """The leak as it stands now, or None while it is not growing."""
        finest = self._envelope.scales[0]
        if self._was_freed():
            self.over = True
            return None
        if self.stalled_s is not None and not self._resumes(now_s, self.stalled_s):
            return None
        if not self.keeps(STALLED, now_s):
            self.stalled_s, self._stalled_bytes = now_s, max(finest.highs[-2:])
            return None
        if finest.count >= self._refit_at:
            self._refit()
        if self._levelling:
            self.stalled_s, self._stalled_bytes = now_s, math.inf
            return None
        return self._estimate(now_s)

    def _resumes(self, now_s: float, stalled_s: float) -> bool:
        if now_s - stalled_s > (stalled_s - self._onset.since_s) / 2:
            self.over = True
            return False
        low = self._envelope.scales[0].lows[-1]
        if low < self._stalled_bytes + material_bytes(low) or not self.keeps(GROWING, now_s):
            return False
        self._longest_stall_s = max(self._longest_stall_s, now_s - stalled_s + self._wait_s(now_s))
        self.stalled_s = None
        return True

    def _estimate(self, now_s: float) -> Leak:
        finest = self._envelope.scales[0]
        trend, top = self._present, max(finest.highs[-2:])
        rate = trend.bytes_per_s
        # Between fits the line may stray from what is in use, after a step or a fall.
        floor = self._envelope.lowest_since(now_s - self._patience_s / PAUSES)
        level = min(max(trend.at(now_s), floor), top)
        bend = min(abs(trend.slowing_per_s) * trend.span_s / 2, 1)
        margin = 1 + max(MIN_RATE_MARGIN, SURE * trend.rate_error, bend)
        peak = max(level + self._above_bytes, top)
        return Leak(self._onset.since_s, rate, rate / margin, rate * margin, level, peak)

    def keeps(self, share: float, now_s: float) -> bool:
        """Whether it has lately grown at ``share`` of its rate, or it is too soon to say."""
        patience_s = self._wait_s(now_s)
        scale = self._envelope.scales[self._envelope.covering(now_s - 4 / 3 * patience_s)]
        times_s = scale.low_times_s
        back = max(len(times_s) - bisect_left(times_s, now_s - patience_s), 3)
        width = back // 3 + 1  # a pause long, so it holds the floor between any spikes or teeth
        if back + width > len(times_s) or times_s[-back - 1] < self._onset.since_s:
            return True
        rate = min(self._whole.bytes_per_s, self._present.bytes_per_s)
        expected = share * rate * min(times_s[-1] - times_s[-back - 1], 2 * patience_s)
        then = slice(-back - width, -back)
        return (
            min(scale.lows[-width:]) - min(scale.lows[then]) > expected
            or max(scale.highs[-width:]) - max(scale.highs[then]) > expected
        )

    def _wait_s(self, now_s: float) -> float:
        """How long this growth must stand still before that says something."""
        age_s = now_s - self._onset.since_s
        by_pauses_s = min(self._patience_s, age_s if self._whole.stepped else age_s / 2)
        by_age_s = min(max(age_s / 20, MIN_PATIENCE_S), 20 * MIN_PATIENCE_S)
        return max(by_pauses_s, by_age_s, 1.5 * self._longest_stall_s)

    def _was_freed(self) -> bool:
        """Whether half of the growth has been given back, for longer than a dip lasts."""
        whole = self._whole
        lately = max(self._envelope.scales[0].highs[-4:])
        return lately < whole.end_bytes - whole.growth_bytes / 2 - 3 * whole.scatter_bytes

    def _refit(self) -> None:
        """Take the present rate from the longest window that no shorter one contradicts."""
        scales = self._envelope.scales
        chosen = top = self._envelope.covering(self._onset.trend.start_s)
        self._refit_at = scales[0].count + min(2 << top, BLOCKS)
        self._whole = present = finest = self._fit(top) or self._whole
        pause_s = 0.0
        for index in reversed(range(top)):
            trend = self._fit(index)
            # Inside one tooth or burst, a short window sees a rate that does not last.
            if trend is None or trend.rises < EVEN_RISES or trend.span_s < 4 * finest.pause_s:
                break
            # A pause of a block or two only shows how long the blocks are.
            if finest.pause_s > 3 * scales[index + 1].block_s:
                pause_s = max(pause_s, finest.pause_s)
            finest = trend
            error = SURE * trend.rate_error + MIN_RATE_MARGIN
            if abs(present.bytes_per_s / trend.bytes_per_s - 1) > error:
                present, chosen = trend, index
        self._present = present
        self._patience_s = max(
            PAUSES * max(pause_s, finest.pause_s),
            SCATTERS * finest.scatter_bytes / finest.bytes_per_s,
        )
        self._above_bytes = _above_bytes(scales[chosen], present)
        self._follow_surge(chosen)
        # A leak that changed down to a lower rate bends too, but its last stretch is straight.
        within_s = LEVELLED * (self._whole.end_s - self._onset.since_s)
        self._levelling = self._whole.slows_within(within_s)
        if self._levelling and top >= 2 and (last := self._fit(top - 2)):
            self._levelling = last.rises < EVEN_RISES or last.slowing_per_s * within_s > 1

    def _follow_surge(self, scales: int) -> None:
        """Take up a much faster rate that is too new for the long windows to show."""
        finest = self._envelope.scales[0]
        low, expected = finest.lows[-1], self._present.at(finest.low_times_s[-1])
        if low < expected + self._above_bytes + material_bytes(low):
            return
        for index in reversed(range(scales)):
            found = find_onset(self._envelope, index)
            if isinstance(found, Onset) and found.trend.bytes_per_s > 2 * self._present.bytes_per_s:
                self._present = found.trend
                self._above_bytes = _above_bytes(self._envelope.scales[index], found.trend)
                return

    def _fit(self, index: int) -> Trend | None:
        scale, onset = self._envelope.scales[index], self._onset
        count, trend = self._fits.get(index, (0, None))
        if scale.count > count:
            trend = trend_since(scale, onset.trend.start_s, onset.of_highs, HELD_RISES)
            self._fits[index] = scale.count, trend
        return trend


def _above_bytes(scale: Scale, trend: Trend) -> float:
    """How far the highs of the trend's later half reach above it."""
    first = bisect_left(scale.high_times_s, trend.start_s + trend.span_s / 2)
    recent = zip(scale.high_times_s[first:], scale.highs[first:], strict=True)
    return max([0.0, *(high - trend.at(time_s) for time_s, high in recent)])
