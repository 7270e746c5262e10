"""A leak that was found, followed until it stops."""

from bisect import bisect_left
from dataclasses import dataclass

from gpumon.analysis.envelope import BLOCKS, Envelope
from gpumon.analysis.onset import EVEN_RISES, Onset, trend_since
from gpumon.analysis.trend import SURE, Trend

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


class Growth:
    def __init__(self, envelope: Envelope, onset: Onset) -> None:
        self._envelope = envelope
        self._onset = onset
        self._whole = self._present = onset.trend
        self._fits: dict[int, tuple[int, Trend | None]] = {}  # by scale, with its block count
        self._above_bytes = 0.0
        self._patience_s = 0.0
        self._refit_at = 0
        self._refit()

    def judge(self, now_s: float) -> Leak | None:
        """The leak as it stands now, or None once it is over."""
        finest = self._envelope.scales[0]
        if self.was_freed() or not self.keeps(STALLED, now_s):
            return None
        if finest.count >= self._refit_at:
            self._refit()
        if self._whole.slows_within(LEVELLED * (now_s - self._onset.since_s)):
            return None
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
        """Whether the series has lately grown at ``share`` of its rate, or it is too soon to say."""
        age_s = now_s - self._onset.since_s
        patience_s = max(min(self._patience_s, age_s / 2), age_s / 20, MIN_PATIENCE_S)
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

    def was_freed(self) -> bool:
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
        times_s, highs = scales[chosen].edge(of_highs=True)
        first = bisect_left(times_s, present.start_s + present.span_s / 2)
        recent = zip(times_s[first:], highs[first:], strict=True)
        self._above_bytes = max([0.0, *(high - present.at(time_s) for time_s, high in recent)])

    def _fit(self, index: int) -> Trend | None:
        scale, onset = self._envelope.scales[index], self._onset
        count, trend = self._fits.get(index, (0, None))
        if scale.count > count:
            trend = trend_since(scale, onset.trend.start_s, onset.of_highs, HELD_RISES)
            self._fits[index] = scale.count, trend
        return trend
