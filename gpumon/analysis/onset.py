"""Whether growth has become a leak: large, even, lasting, and unlike what was given back before."""

from dataclasses import dataclass

from gpumon.analysis.envelope import BLOCKS, Envelope, Scale
from gpumon.analysis.trend import OVERDUE, Trend, fit, retained
from gpumon.units import MIB

# Compilers and imports ramp for less than this.
MIN_SPAN_S = 16.0
MIN_GROWTH_BYTES = 16 * MIB
MIN_GROWTH_SHARE = 0.02
MIN_RISES = 4.0
EVEN_RISES = 8.0
# A cache that slows by e within this many of the shortest blocks must be ruled out.
CACHE_BLOCKS = 75
# Standard errors by which that must be ruled out, or any slowing be shown.
SURE = 2.0

_WINDOWS = (BLOCKS, 25, 20, 16)
_FINEST_WINDOWS = (BLOCKS, 22, 15, 10)


@dataclass(frozen=True, slots=True)
class Onset:
    since_s: float
    trend: Trend
    of_highs: bool  # dips hide the floor, so the growth is followed along the top


def material_bytes(level_bytes: float) -> float:
    """The least growth that matters to a process of this size."""
    return MIN_GROWTH_BYTES + MIN_GROWTH_SHARE * abs(level_bytes)


def trend_of(scale: Scale, blocks: int, of_highs: bool, min_rises: float) -> Trend | None:
    """The trend of a scale's last blocks."""
    times_s = (scale.high_times_s if of_highs else scale.low_times_s)[-blocks:]
    values = (scale.highs if of_highs else scale.lows)[-blocks:]
    quarter = max(len(values) // 4, 1)
    growth = min(values[-quarter:]) - min(values[:quarter])
    if growth <= 0:
        return None
    if of_highs:
        return fit(list(times_s), list(values), min_rises)
    return fit(*retained(times_s, values, growth), min_rises)


def find_onset(envelope: Envelope, index: int) -> Onset | None:
    """The leak that the scale at ``index`` shows in any of its windows."""
    scale = envelope.scales[index]
    lows, highs = scale.lows, scale.highs
    material = material_bytes(lows[-1])
    windows = _WINDOWS if index else _FINEST_WINDOWS
    if len(lows) < windows[-1] or highs[-1] - min(lows) < material:
        return None
    for blocks in dict.fromkeys(min(blocks, len(lows)) for blocks in windows):
        if scale.low_times_s[-1] - scale.low_times_s[-blocks] < MIN_SPAN_S:
            break
        if _climbs(lows[-blocks:], material):
            of_highs = False
        elif _dips(lows[-blocks:], highs[-blocks:]) and _climbs(highs[-blocks:], material):
            of_highs = True
        else:
            continue
        trend = trend_of(scale, blocks, of_highs, EVEN_RISES if of_highs else MIN_RISES)
        block_s = (scale.low_times_s[-1] - scale.low_times_s[-blocks]) / (blocks - 1) / 2**index
        if trend is None or not _lasts(trend, CACHE_BLOCKS * block_s):
            continue
        past = envelope.backwards(index, of_highs)
        since_s = _start_of_growth_s(past, trend)
        age_s = trend.end_s - since_s
        # A short window on a long curve always looks straight.
        if trend.span_s < age_s / 2 or is_slowing(trend, 1.5 * age_s):
            continue
        if not _repeats(envelope, since_s, trend):
            return Onset(since_s, trend, of_highs)
    return None


def is_slowing(trend: Trend, within_s: float) -> bool:
    """Whether the rate is sure to be falling by e in less than ``within_s``."""
    return (trend.slowing_per_s - SURE * trend.slowing_error_per_s) * within_s > 1


def _climbs(values, material: float) -> bool:
    """A cheap first look: each quarter of the window stays above the one before it."""
    quarter = len(values) // 4
    first, last = min(values[:quarter]), min(values[-quarter:])
    if last - first < material / 2:
        return False
    second, third = min(values[quarter : -2 * quarter]), min(values[-2 * quarter : -quarter])
    return min(second - first, third - second, last - third) > 0.08 * (last - first)


def _dips(lows, highs) -> bool:
    """Whether the lows rise with the highs wherever no dip pulls them down."""
    half = len(lows) // 2
    return max(lows[half:]) - max(lows[:half]) > (highs[-1] - highs[half - 1]) / 2 > 0


def _lasts(trend: Trend, cache_s: float) -> bool:
    """Whether the growth is large and even enough, and sure not to be a cache that fills."""
    evenness = min(trend.rises / EVEN_RISES, 1)
    if trend.growth_bytes * evenness < material_bytes(trend.end_bytes) or trend.span_s < MIN_SPAN_S:
        return False
    if trend.stepped:
        doubt = 0.0
    elif trend.rises >= min(
        EVEN_RISES,
        MIN_RISES if trend.pause_s > trend.span_s / 8 and trend.rate_error < 0.03 else 99,
    ):
        doubt = SURE * trend.slowing_error_per_s
    else:
        return False
    return (trend.slowing_per_s + doubt) * max(cache_s, trend.span_s / 1.5) < 1


def _start_of_growth_s(past: list[tuple[float, float]], trend: Trend) -> float:
    """The time before which the series grew at less than half the trend's rate."""
    since_s, lowest = trend.end_s, float("inf")
    for time_s, value in past:
        tilted = value - trend.bytes_per_s / 2 * (time_s - trend.end_s)
        if tilted < lowest:
            since_s, lowest = time_s, tilted
        elif since_s - time_s > trend.span_s / 3 and time_s < trend.start_s:
            break
    return since_s


def _repeats(envelope: Envelope, since_s: float, trend: Trend) -> bool:
    """Whether as much was given back twice before, and the next fall is not overdue.

    One earlier fall does not count: that is also what a restart looks like.
    """
    # Lows of blocks this long do not show spikes that are brief beside the growth.
    past = envelope.backwards(envelope.covering(since_s))
    falls_s = fall_times_s(past, 0.7 * trend.bytes_per_s * (trend.end_s - since_s))
    return len(falls_s) >= 2 and trend.end_s - falls_s[0] < OVERDUE * max(
        map(float.__sub__, falls_s, falls_s[1:4])
    )


def fall_times_s(past: list[tuple[float, float]], size: float) -> list[float]:
    """When each fall of at least ``size`` ended, latest first like ``past``."""
    falls_s = []
    in_trough = True
    extreme_s, extreme = past[0]
    for time_s, value in past:
        if (value < extreme) == in_trough:
            extreme_s, extreme = time_s, value
        elif abs(value - extreme) >= size:
            if in_trough:
                falls_s.append(extreme_s)
            in_trough, extreme_s, extreme = not in_trough, time_s, value
    return falls_s
