"""Seeded memory traces whose labels hold by construction."""

import math
import random
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

MIB = 1 << 20
# Seconds between samples, and their number.
SCALES = [(1, 600), (2, 1800), (10, 1620), (0.5, 1200), (1, 1800), (30, 900)]


@dataclass(frozen=True)
class Trace:
    family: str
    times_s: list
    values: list
    leak: bool  # at the end
    onset_s: float = 0.0
    bytes_per_s: float | None = None  # None where no one rate is right
    may_alarm: bool = False  # a healthy trace that looks like a leak for a while


class Draw:
    """One trace's chances. Curves take the share of the run that has passed, from 0 to 1."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.uniform = self.random.uniform
        self.interval_s, self.count = self.random.choice(SCALES)
        self.duration_s = self.interval_s * self.count
        self.base = self.spread(150, 12000) * MIB
        self.size = max(self.base * self.spread(0.2, 3), 80 * MIB)
        self.noise = self.base * self.uniform(0.0003, 0.007)

    def spread(self, low, high):
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def line(self, onset=0.0):
        return lambda x: self.size * max(x - onset, 0)

    def cache(self, onset=0.0, shares=(0.015, 0.07)):
        size, share = self.base * self.spread(0.15, 2), self.uniform(*shares)
        return lambda x: size * (1 - math.exp(-max(x - onset, 0) / share))

    def steps(self, places, sizes):
        places, levels = sorted(places), [0, *accumulate(sizes)]
        return lambda x: levels[bisect_right(places, x)]

    def isolated(self, count):
        places = [self.uniform(0.1, 0.9) for _ in range(count)]
        return self.steps(places, [self.base * self.spread(0.1, 2) for _ in places])

    def stairs(self, gap, height, counts=(10, 40)):
        gaps = [gap() for _ in range(round(self.spread(*counts)) + 1)]
        places = [place / sum(gaps) for place in accumulate(gaps[:-1])]
        heights = [height() for _ in places]
        return self.steps(places, [self.size * each / sum(heights) for each in heights])

    def saw(self, jitter=0.0):
        period, height = 1 / self.spread(10, 70), self.base * self.spread(0.2, 3)
        gaps = [period * self.uniform(1 - jitter, 1 + jitter) for _ in range(200)]
        starts = [0, *accumulate(gaps)]
        return lambda x: height * (x - starts[bisect_right(starts, x) - 1]) / period

    def bursts(self, low, high):
        extra = [0.0] * (self.count + 8)
        for _ in range(round(self.count * self.uniform(0.008, 0.04))):
            start, length = self.random.randrange(self.count), self.random.randint(1, 6)
            extra[start : start + length] = [self.base * self.spread(low, high)] * length
        return lambda x: extra[round(x * self.count)]

    def wander(self, memory, size):
        values = [0.0]
        for _ in range(self.count):
            values.append(values[-1] * memory + self.random.gauss(0, size))
        return lambda x: values[round(x * self.count)]

    def trace(self, *curves, quantum=4096, keep=None, **label):
        width = self.random.choice([1, 3, 5, 5, 8])
        white = [self.random.gauss(0, self.noise / width**0.5) for _ in range(self.count + width)]
        warm_up_s = self.uniform(1, 7)
        times_s, values = [], []
        for index in range(self.count):
            x, time_s = index / self.count, index * self.interval_s
            if keep is None or keep(x):
                value = self.base * (1 - 0.8 * math.exp(-time_s / warm_up_s))
                value += sum(curve(x) for curve in curves) + sum(white[index : index + width])
                times_s.append(time_s)
                values.append(max(value // quantum, 1) * quantum)
        return {"times_s": times_s, "values": values, **label}

    def healthy(self, *curves, **options):
        return self.trace(*curves, leak=False, **options)

    def leaking(self, *curves, onset=0.0, rated=True, **options):
        rate = self.size / self.duration_s if rated else None
        onset_s = onset * self.duration_s
        return self.trace(*curves, leak=True, onset_s=onset_s, bytes_per_s=rate, **options)


def _late_onset(d, *others, onsets=(0.3, 0.6)):
    onset = d.uniform(*onsets)
    return d.leaking(d.line(onset), *others, onset=onset)


def _ramp_until(d, *ends):
    end = d.uniform(*ends)
    return d.healthy(lambda x: d.size * min(x / end, 1), may_alarm=True)


def _phases(d):
    places = [d.uniform(0, 1) for _ in range(d.random.randint(4, 7))]
    levels = [d.uniform(0, d.size) for _ in range(len(places) + 1)]
    places.sort()
    return d.healthy(lambda x: levels[bisect_right(places, x)])


def _sine(d):
    turns, phase, height = d.spread(3, 20), d.uniform(0, math.tau), d.base * d.spread(0.02, 0.3)
    return lambda x: height * math.sin(math.tau * turns * x + phase)


def _dips(d):
    bursts = d.bursts(0.05, 0.6)
    return lambda x: -bursts(x)


def _resumes(d):
    stop, resume = d.uniform(0.2, 0.4), d.uniform(0.55, 0.7)
    return d.leaking(lambda x: d.size * (min(x, stop) + max(x - resume, 0)))


def _restarts(d):
    restart = d.uniform(0.3, 0.65)
    return d.leaking(lambda x: d.size * (x - restart * (x >= restart)))


def _gappy(d):
    gaps = [(d.uniform(0.05, 0.85), d.uniform(0.02, 0.12)) for _ in range(3)]
    return lambda x: d.uniform(0, 1) < 0.7 and not any(0 < x - at < size for at, size in gaps)


def _quantised(d):
    d.noise = 0
    return d.random.choice([2, 2, 20]) * MIB


def _short_lived(d):
    d.interval_s = d.random.choice([0.1, 0.25, 1])
    d.count = round(d.uniform(2, 15) / d.interval_s)
    return d.healthy(d.line())


def _creep(d):
    d.base, d.size, d.noise = d.spread(20, 500) * MIB, d.spread(0.2, 6) * MIB, 8192
    return d.healthy(d.line())


def _warm_up(d):
    size, end = d.base * d.spread(0.5, 3), d.uniform(0.03, 0.12)
    return lambda x: size * min(x / end, 1)


# The thirteen families of tests/data/leaks/synthetic, with wider ranges.
KNOWN = {
    "steady": lambda d: d.leaking(d.line()),
    "late_onset": _late_onset,
    "accelerating": lambda d: d.leaking(lambda x: d.size * x * x, rated=False),
    "stairs": lambda d: d.leaking(d.stairs(lambda: d.uniform(1, 3), lambda: d.uniform(1, 2.5))),
    "under_spikes": lambda d: d.leaking(d.line(), d.bursts(0.3, 10)),
    "under_sawtooth": lambda d: d.leaking(d.line(), d.saw()),
    "flat": lambda d: d.healthy(),
    "filling_cache": lambda d: d.healthy(d.cache()),
    "load_then_flat": lambda d: _ramp_until(d, 0.03, 0.2),
    "one_step": lambda d: d.healthy(d.isolated(1)),
    "phases": _phases,
    "spiky": lambda d: d.healthy(d.bursts(0.3, 10)),
    "sawtooth": lambda d: d.healthy(d.saw(), may_alarm=True),
}
HARDER = {
    "warm_up_then_leak": lambda d: d.leaking(d.line(), _warm_up(d)),
    "cache_then_leak": lambda d: d.leaking(d.line(), d.cache()),
    "step_and_leak": lambda d: d.leaking(d.line(), d.isolated(1)),
    "very_late_onset": lambda d: _late_onset(d, onsets=(0.65, 0.8)),
    "late_under_sawtooth": lambda d: _late_onset(d, d.saw(), onsets=(0.2, 0.4)),
    "leak_resumes": _resumes,
    "leak_restarts": _restarts,
    "random_stairs": lambda d: d.leaking(
        d.stairs(lambda: d.random.expovariate(1), lambda: 1, (15, 60))
    ),
    "heavy_bursts": lambda d: d.leaking(
        d.stairs(lambda: d.random.expovariate(1), lambda: d.random.paretovariate(1.5), (30, 150))
    ),
    "under_jittered_gc": lambda d: d.leaking(d.line(), d.saw(jitter=0.5)),
    "under_dips": lambda d: d.leaking(d.line(), _dips(d)),
    "under_waves": lambda d: d.leaking(d.line(), _sine(d)),
    "under_wander": lambda d: d.leaking(d.line(), d.wander(0.97, d.noise / 2)),
    "quantised_leak": lambda d: d.leaking(d.line(), quantum=_quantised(d)),
    "gappy_leak": lambda d: d.leaking(d.line(), keep=_gappy(d)),
    # A square root has no bound and keeps much of its rate. A logarithm all but stops.
    "square_root": lambda d: d.leaking(lambda x: d.size * math.sqrt(x), rated=False),
    "logarithm": lambda d: d.healthy(lambda x: d.size * math.log1p(200 * x) / 5),
    "leak_stops": lambda d: _ramp_until(d, 0.3, 0.8),
    "slow_cache": lambda d: d.healthy(d.cache(shares=(0.07, 0.2))),
    "late_cache": lambda d: d.healthy(d.cache(onset=d.uniform(0.2, 0.6))),
    "quantised_cache": lambda d: d.healthy(d.cache(), quantum=_quantised(d)),
    "gappy_cache": lambda d: d.healthy(d.cache(), keep=_gappy(d)),
    "few_steps": lambda d: d.healthy(d.isolated(d.random.randint(2, 3))),
    "waves": lambda d: d.healthy(_sine(d)),
    "wander": lambda d: d.healthy(d.wander(0.97, d.noise / 2)),
    "random_walk": lambda d: d.healthy(d.wander(1, d.noise / 3)),
    "jittered_gc": lambda d: d.healthy(d.saw(jitter=0.5), may_alarm=True),
    "dips": lambda d: d.healthy(_dips(d)),
    "declining": lambda d: d.healthy(lambda x: d.size * (1 - x)),
    "short_lived": _short_lived,
    "creep": _creep,
}


def generate(families, seeds):
    """A trace of each family for each seed."""
    return [
        Trace(family, **make(Draw(f"{family} {seed}")))
        for family, make in families.items()
        for seed in seeds
    ]
