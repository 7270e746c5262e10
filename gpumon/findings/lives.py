"""Memory by the trial: a worker's own growth, and what many short lives show together.

A worker that is recycled after a minute never lives long enough to be judged by the clock. But
warm-up fades over a life, and a leak does not, and that shows when lives are compared.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from gpumon.state.header import Header
from gpumon.units import KIB, MIB

RECENT_TRIALS = 64
_MAX_POINTS = 128
_MIN_TRIALS = 3
_MIN_LIVES = 3
_KEPT_LIVES = 32
_KEEPS_UP = 0.6
_MIN_BYTES_PER_TRIAL = 16 * KIB
_MIN_TOTAL_BYTES = 16 * MIB

Rates = tuple[float, ...]
"""Likely, low and high."""


def trials_per_s(times_s: Sequence[float], run: Header) -> float | None:
    """It falls while no trial ends, but for the finals, which add no trials."""
    if len(times_s) < 3:
        return None
    span_s = (times_s[-1] if run.is_swept else run.time_s) - times_s[0]
    return (len(times_s) - 1) / span_s if span_s > 0 else None


def slope(points: Sequence[tuple[float, float | None]]) -> float | None:
    """The median over pairs that are half the stretch apart, which a spike does not move."""
    slopes = [
        (later - size) / (end - start)
        for (start, size), (end, later) in zip(points, points[len(points) // 2 :], strict=False)
        if end > start and size is not None and later is not None
    ]
    return statistics.median(slopes) if slopes else None


class Life:
    def __init__(self) -> None:
        self.trials = 0
        self.points: list[tuple[int, float, float]] = []
        """Its trials so far, the time, and its memory."""
        self._stride = 1

    def add(self, time_s: float, size_bytes: float) -> None:
        self.trials += 1
        if self.trials % self._stride == 0:
            self.points.append((self.trials, time_s, size_bytes))
        if len(self.points) >= _MAX_POINTS:
            self._stride *= 2
            self.points = [point for point in self.points if point[0] % self._stride == 0]

    def bytes_per_trial(self, since_s: float) -> float | None:
        sizes = [(trials, size) for trials, time_s, size in self.points if time_s >= since_s]
        return max(0, slope(sizes) or 0) or None if len(sizes) >= _MIN_TRIALS else None


@dataclass(frozen=True)
class _Ended:
    trials: int
    early_bytes_per_trial: float
    late_bytes_per_trial: float
    late_bytes: float


class Lives:
    def __init__(self, min_trials: int = _MIN_TRIALS) -> None:
        self._min_trials = min_trials
        self.alive: dict[str, Life] = {}
        self.ended: deque[_Ended] = deque(maxlen=_KEPT_LIVES)
        self._pooled: Rates | None = None

    def add(self, source: str, time_s: float, size_bytes: float) -> None:
        self.alive.setdefault(source, Life()).add(time_s, size_bytes)

    def end(self, source: str) -> None:
        life = self.alive.pop(source, None)
        if life and len(life.points) >= self._min_trials:
            sizes = [(trials, size) for trials, _, size in life.points]
            early, late = sizes[: len(sizes) // 2 + 1], sizes[len(sizes) // 2 :]
            late_bytes = late[-1][1] - late[0][1]
            self.ended.append(_Ended(life.trials, slope(early) or 0, slope(late) or 0, late_bytes))
            self._pooled = self._pool()

    def pooled(self) -> Rates | None:
        """Bytes a trial. None also once a worker has lived far longer, and so speaks for itself."""
        longest = max((each.trials for each in self.ended), default=0)
        outlived = any(life.trials > 4 * longest for life in self.alive.values())
        return None if outlived else self._pooled

    def _pool(self) -> Rates | None:
        lives = list(self.ended)
        if len(lives) < _MIN_LIVES:
            return None
        low, late, high = statistics.quantiles(
            [each.late_bytes_per_trial for each in lives], n=4, method="inclusive"
        )
        early = statistics.median(each.early_bytes_per_trial for each in lives)
        lately = statistics.median(each.late_bytes_per_trial for each in lives[-_MIN_LIVES:])
        ease = 0.5 if self._pooled else 1  # so that the verdict does not flap
        holds = (
            low > 0
            and min(late, lately) >= ease * max(_MIN_BYTES_PER_TRIAL, _KEEPS_UP * early)
            and sum(each.late_bytes for each in lives) >= ease * _MIN_TOTAL_BYTES
        )
        return (late, low, high) if holds else None
