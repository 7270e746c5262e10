"""Whether growth has become a leak: large, even, lasting, and unlike what was given back before."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from gpumon.leaks.envelope import BLOCKS, Envelope, Point, Scale, falls
from gpumon.leaks.trend import OVERDUE, SURE, Trend, fit, retained
from gpumon.units import MIB

# Compilers and imports ramp for less than this.
MIN_SPAN_S = 16.0
MIN_GROWTH_BYTES = 16 * MIB
MIN_GROWTH_SHARE = 0.01
# Three rises are separate steps, and four of unequal size count for less than four.
# Until there are enough to be even, they must be larger.
MIN_RISES = 3.25
EVEN_RISES = 8.0
# Healthy programs also grow in a few steps: Inductor gains 20 MiB in seven while it autotunes.
EVEN_STEPS = 10.0
# Young growth must be shown not to be a cache with this time constant, in the shortest blocks.
CACHE_BLOCKS = 75
# The share of the growth's age that a window must span. A piece of any curve looks straight.
MIN_COVER = 0.6

# Lengths in blocks. They overlap with those of the next scale, whose blocks are twice as long.
_WINDOWS = (BLOCKS, 26, 21, 16, 12)
_FINEST_WINDOWS = (BLOCKS, 22, 15, 10)
MIN_BLOCKS = 10


@dataclass(frozen=True, slots=True)
class Onset:
    since_s: float
    trend: Trend
    of_highs: bool  # dips hide the floor, so the growth is followed along the top


@dataclass(frozen=True, slots=True)
class Wait:
    """The scale shows growth that it cannot call a leak, and need not be asked for a while."""

    until_s: float


def material_bytes(level_bytes: float) -> float:
    """The least growth that matters to a process of this size."""
    return MIN_GROWTH_BYTES + MIN_GROWTH_SHARE * abs(level_bytes)


def trend_since(scale: Scale, start_s: float, of_highs: bool, min_rises: float) -> Trend | None:
    """The trend of what a scale has kept since ``start_s``."""
    times_s, values = scale.edge(of_highs)
    first = bisect_left(times_s, start_s)
    times_s, values = times_s[first:], values[first:]
    quarter = len(values) // 4
    if not quarter or (growth := min(values[-quarter:]) - min(values[:quarter])) <= 0:
        return None
    if of_highs:
        return fit(list(times_s), list(values), min_rises)
    return fit(*retained(times_s, values, growth), min_rises)


def find_onset(envelope: Envelope, index: int) -> Onset | Wait | None:
    """The leak that the scale at ``index`` shows in any of its windows."""
    scale = envelope.scales[index]
    lows, highs = scale.lows, scale.highs
    material = material_bytes(lows[-1])
    windows = _WINDOWS if index else _FINEST_WINDOWS
    if len(lows) < MIN_BLOCKS or highs[-1] - min(lows) < material:
        return None
    # The first block's low is the process before it loaded, which would count as one more rise.
    # The two finest scales keep it, since a fast leak has no block to spare.
    usable = scale.count - (index > 1)
    for blocks in dict.fromkeys(min(blocks, usable) for blocks in windows):
        if _climbs(lows[-blocks:], material):
            onset = _examine(envelope, index, blocks, of_highs=False)
        elif _climbs(highs[-blocks:], material) and _dips(lows[-blocks:], highs[-blocks:]):
            onset = _examine(envelope, index, blocks, of_highs=True)
        else:
            continue
        if onset:
            return onset
    return None


def _climbs(values: Sequence[float], material: float) -> bool:
    """A cheap first look: each quarter of the window stays above the one before it."""
    quarter = len(values) // 4
    first, last = min(values[:quarter]), min(values[-quarter:])
    if last - first < material / 2:
        return False
    second, third = min(values[quarter : -2 * quarter]), min(values[-2 * quarter : -quarter])
    return min(second - first, third - second, last - third) > (last - first) / 12


def _dips(lows: Sequence[float], highs: Sequence[float]) -> bool:
    """Whether the lows rise with the highs wherever no dip pulls them down."""
    half = len(lows) // 2
    return max(lows[half:]) - max(lows[:half]) > (highs[-1] - highs[half - 1]) / 2 > 0


def _examine(envelope: Envelope, index: int, blocks: int, of_highs: bool) -> Onset | Wait | None:
    scale = envelope.scales[index]
    times_s, _ = scale.edge(of_highs)
    trend = trend_since(scale, times_s[-blocks], of_highs, EVEN_RISES if of_highs else MIN_RISES)
    if trend is None:
        return None
    evenness = min(trend.rises / (EVEN_STEPS if trend.stepped else EVEN_RISES), 1)
    if trend.growth_bytes * evenness < material_bytes(trend.end_bytes):
        return None
    cache_s = CACHE_BLOCKS * scale.block_s / 2**index
    if not _keeps_pace(trend, cache_s, trend.span_s):
        return None
    since_s = _start_of_growth_s(envelope.backwards(index, of_highs), trend)
    age_s = trend.end_s - since_s
    scale_s = BLOCKS * scale.block_s
    if scale_s < MIN_COVER * age_s:
        return Wait(trend.end_s + min(age_s / 4, 2 * scale_s))
    if trend.span_s < MIN_COVER * age_s:
        return None
    if age_s < 0.85 * trend.span_s and not trend.stepped:
        # A level stretch at the start would pass for acceleration, and hide any slowing.
        trend = trend_since(scale, since_s, of_highs, MIN_RISES)
    if trend is None or trend.span_s < MIN_SPAN_S or not _keeps_pace(trend, cache_s, age_s):
        return None
    onset = Onset(since_s, trend, of_highs)
    overdue_s = _next_fall_overdue_s(envelope, onset)
    return Wait(min(overdue_s, trend.end_s + 2 * scale_s)) if trend.end_s < overdue_s else onset


def _keeps_pace(trend: Trend, cache_s: float, age_s: float) -> bool:
    """Whether the growth is no cache that fills, as far as its age lets one tell.

    The rate of a logarithm decays with a time constant of its age, and that of a square root with
    twice its age. The line is drawn between the two.
    """
    if trend.slows_within(1.5 * age_s):
        return False
    if trend.stepped:
        # Uneven steps leave so much doubt that waiting for proof would take dozens of them.
        return trend.slowing_per_s * max(cache_s, age_s / 1.5) < 1
    return (trend.slowing_per_s + SURE * trend.slowing_error_per_s) * max(cache_s, age_s) < 1


def _start_of_growth_s(past: list[Point], trend: Trend) -> float:
    """The time before which the series grew at less than half the trend's rate."""
    since_s, lowest = trend.end_s, math.inf
    for time_s, value in past:
        tilted = value - trend.bytes_per_s / 2 * (time_s - trend.end_s)
        if tilted < lowest:
            since_s, lowest = time_s, tilted
        elif since_s - time_s > trend.span_s and time_s < trend.start_s:
            # A shorter lull may be noise, and would make the tail of a curve look like new growth.
            break
    return min(since_s, trend.end_s)


def _next_fall_overdue_s(envelope: Envelope, onset: Onset) -> float:
    """Until when the growth may be one more tooth, if as much was given back before.

    One sudden fall sets no rhythm: that is also what a restart looks like.
    """
    trend = onset.trend
    # The lows of blocks this long do not show spikes that are brief beside the growth.
    past = envelope.backwards(envelope.covering(onset.since_s), onset.of_highs)
    size = trend.bytes_per_s * (trend.end_s - onset.since_s) / 2
    before_s = max(onset.since_s, trend.start_s) + trend.span_s / 8
    earlier = [fall for fall in falls(past, size) if fall.end_s <= before_s][:4]
    if not earlier:
        return -math.inf
    periods_s = [late.end_s - early.end_s for late, early in pairwise(earlier)]
    period_s = max([2 * (earlier[0].end_s - earlier[0].start_s), *periods_s])
    return earlier[0].end_s + OVERDUE * period_s
