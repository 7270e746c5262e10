"""How a short run of points grows: how fast, how evenly, and whether it is slowing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import gt, mul, sub

MIN_POINTS = 5
# A fall of this share of a window's growth ends a spike or a tooth. Smaller ones are noise.
SUDDEN_FALL = 0.15
# A rise this many times any other is a step on top of the trend, and not part of it.
LONE_STEP = 3.0
# An excursion may last this many times the longest one before it.
OVERDUE = 2.0
# Standard errors that make a thing sure: 95% on one side.
SURE = 1.65
# In steps, this share of the changes are under STILL of a typical rise, between separate rises.
STILL = 0.15
STILL_SHARE = 0.3
MIN_STEPS = 4


@dataclass(frozen=True, slots=True)
class Trend:
    start_s: float
    end_s: float
    end_bytes: float
    bytes_per_s: float
    rate_error: float  # one standard error, as a share of the rate
    slowing_per_s: float  # the share of its rate that the growth loses each second
    slowing_error_per_s: float
    rises: float  # the number of equal rises that would be as even as this growth
    stepped: bool  # it stands still between rises, so its scatter is not noise
    scatter_bytes: float
    pause_s: float  # the longest wait between rises

    @property
    def span_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def growth_bytes(self) -> float:
        return self.bytes_per_s * self.span_s

    def slows_within(self, time_s: float) -> bool:
        """Whether the rate is sure to be decaying with a time constant under ``time_s``."""
        return (self.slowing_per_s - SURE * self.slowing_error_per_s) * time_s > 1

    def at(self, time_s: float) -> float:
        return self.end_bytes + self.bytes_per_s * (time_s - self.end_s)


def retained(
    times_s: Sequence[float], values: Sequence[float], growth: float
) -> tuple[list[float], list[float]]:
    """The points that are left once spikes and teeth, which were given back, are taken out."""
    fall = SUDDEN_FALL * growth
    if max(map(sub, values, values[1:])) <= fall:
        return list(times_s), list(values)
    rate = growth / (times_s[-1] - times_s[0])
    kept_s: list[float] = []
    kept: list[float] = []
    longest_s, settled = 0.0, 0
    for time_s, value in zip(times_s, values, strict=True):
        if kept and kept[-1] - value > fall:
            while kept and kept[-1] + rate * (time_s - kept_s[-1]) > value + fall / 2:
                del kept_s[-1], kept[-1]
            if kept:
                longest_s = max(longest_s, time_s - kept_s[-1])
            settled = len(kept) + 1
        kept_s.append(time_s)
        kept.append(value)
    # What followed the last fall may be another tooth, until its own fall is overdue.
    if kept_s[-1] - kept_s[settled - 1] < OVERDUE * longest_s:
        del kept_s[settled:], kept[settled:]
    return kept_s, kept


def fit(times_s: list[float], values: list[float], min_rises: float) -> Trend | None:
    """The trend of the points, or None unless they grow in at least ``min_rises`` rises."""
    count = len(values)
    if count < MIN_POINTS:
        return None
    changes = list(map(sub, values[1:], values))
    ranked = sorted(changes)
    if ranked[-1] > LONE_STEP * ranked[-2] > 0:
        values = _without_step(times_s, values, changes.index(ranked[-1]))
        changes = list(map(sub, values[1:], values))
    growth, span_s = values[-1] - values[0], times_s[-1] - times_s[0]
    if growth <= 0 or span_s <= 0:
        return None
    rises = growth * growth / sum(map(mul, changes, changes))
    if rises < min_rises:
        return None

    # Least squares on a line and on a parabola that is orthogonal to it.
    mean_s, mean = sum(times_s) / count, sum(values) / count
    line = [time_s - mean_s for time_s in times_s]
    squares = list(map(mul, line, line))
    line_norm = sum(squares)
    skew, spread = sum(map(mul, squares, line)) / line_norm, line_norm / count
    bow = [x * (x - skew) - spread for x in line]
    bow_norm = sum(map(mul, bow, bow))
    centred = [value - mean for value in values]
    rate = sum(map(mul, line, centred)) / line_norm
    if rate <= 0 or bow_norm <= 0:
        return None
    curve = sum(map(mul, bow, centred)) / bow_norm
    left = [y - rate * x - curve * b for y, x, b in zip(centred, line, bow, strict=True)]
    left_norm = sum(map(mul, left, left))
    scatter = math.sqrt(left_norm / (count - 3))
    # Neighbours that err alike carry less evidence. The fit itself hides about 3 / count of it.
    alike = sum(map(mul, left, left[1:])) / left_norm + 3 / count if left_norm else 0
    alike = min(max(alike, 0), 0.8)
    noise = scatter * math.sqrt((1 + alike) / (1 - alike))

    stepped = _is_stepped(changes, growth / rises)
    rate_error = noise / math.sqrt(line_norm) / rate
    if stepped:
        # Steps that come at random say less about the rate than their scatter suggests.
        rate_error = max(rate_error, math.sqrt(max(1 / rises - 1 / len(changes), 0)) / 2)
    return Trend(
        start_s=times_s[0],
        end_s=times_s[-1],
        end_bytes=mean + rate * line[-1] + curve * bow[-1],
        bytes_per_s=rate,
        rate_error=rate_error,
        slowing_per_s=-2 * curve / rate,
        slowing_error_per_s=2 * noise / math.sqrt(bow_norm) / rate,
        rises=rises,
        stepped=stepped,
        scatter_bytes=scatter,
        pause_s=_longest_pause_s(times_s, values, growth / count / 2),
    )


def _without_step(times_s: list[float], values: list[float], at: int) -> list[float]:
    """The values with those up to ``at`` lifted, so that the rise after it is like the others."""
    rise, took_s = values[at + 1] - values[at], times_s[at + 1] - times_s[at]
    # A gap in the readings is no step, so the rise keeps the share that its time explains.
    others_rate = (values[-1] - values[0] - rise) / (times_s[-1] - times_s[0] - took_s)
    lift = max(rise - others_rate * took_s, 0)
    return [value + lift for value in values[: at + 1]] + values[at + 1 :]


def _is_stepped(changes: list[float], rise: float) -> bool:
    """Whether separate rises have level stretches between them, and nothing falls back."""
    if min(changes) < -2 * STILL * rise:
        return False
    rising = [change > STILL * rise for change in changes]
    separate = sum(map(gt, rising, [False, *rising]))
    return separate >= MIN_STEPS and rising.count(False) >= STILL_SHARE * len(changes)


def _longest_pause_s(times_s: list[float], values: list[float], progress: float) -> float:
    longest_s, mark_s, mark = 0.0, times_s[0], values[0]
    for time_s, value in zip(times_s, values, strict=True):
        if value >= mark + progress:
            if time_s - mark_s > longest_s:
                longest_s = time_s - mark_s
            mark_s, mark = time_s, value
    return longest_s
