"""A word for what a series looks like while it does not leak."""

from operator import sub
from statistics import median
from typing import Literal

from gpumon.leaks.envelope import Envelope, Scale, falls
from gpumon.leaks.onset import MIN_BLOCKS, MIN_SPAN_S, material_bytes

Shape = Literal[
    "too early",
    "steady",
    "warming up",
    "levelling off",
    "step",
    "spikes",
    "sawtooth",
    "falling",
    "leak",
]


# Swings under this share of the level are noise, and not spikes or teeth.
MIN_SWING_SHARE = 0.05


def describe(envelope: Envelope) -> Shape:
    """The shape of the last two thirds of the series' life, which leaves out its start-up."""
    if not envelope.scales or envelope.scales[0].count < MIN_BLOCKS:
        return "too early"
    first_s = min(envelope.scales[-1].low_times_s[0], envelope.scales[-1].high_times_s[0])
    now_s = envelope.scales[0].low_times_s[-1]
    if now_s - first_s < MIN_SPAN_S:
        return "too early"
    start_s = first_s + (now_s - first_s) / 3
    top = envelope.covering(start_s)
    scale = envelope.scales[top]
    blocks = max(sum(time_s >= start_s for time_s in scale.low_times_s), MIN_BLOCKS // 2)
    lows = list(scale.lows[-blocks:])
    material = material_bytes(lows[-1])
    swing = max(scale.highs[-blocks:]) - min(lows)
    if swing < material:
        return "steady"
    if swing > material + MIN_SWING_SHARE * abs(lows[-1]):
        for finer in envelope.scales[: top + 1]:
            if shape := _repeating(finer, start_s, swing / 4):
                return shape
    return _drift(lows, material)


def _repeating(scale: Scale, start_s: float, size: float) -> Shape | None:
    """What it is that keeps coming back, if this scale shows it twice."""
    if max(scale.highs) - min(scale.lows) < size:
        return None
    points = [
        point
        for of_highs in (False, True)
        for point in zip(*scale.edge(of_highs), strict=True)
        if point[0] >= start_s
    ]
    if not points or len(falls(sorted(points, reverse=True), size)) < 2:
        return None
    # Teeth are always on the move. Between spikes, or dips, the series rests.
    moves = [abs(change) for change in map(sub, scale.lows[1:], scale.lows)]
    if median(moves) > size / 8:
        return "sawtooth"
    return "spikes" if max(map(sub, scale.highs, scale.lows)) >= size else None


def _drift(lows: list[float], material: float) -> Shape:
    first, middle, last = (median(lows[at:][:3]) for at in (0, len(lows) // 2 - 1, -3))
    if abs(last - first) < material:
        return "steady"
    moves = sorted(abs(change) for change in map(sub, lows[1:], lows))
    if moves[-1] > max(10 * median(moves), abs(last - first) / 3):
        return "step"
    if last < first:
        return "falling"
    return "levelling off" if last - middle < 0.7 * (middle - first) else "warming up"
