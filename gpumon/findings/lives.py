"""Memory by the trial: a worker's own growth, and what many short lives show together.

A worker that is recycled after a minute never lives long enough to be judged by the clock. But
warm-up fades over a life, and a leak does not, and that shows when lives are compared.
"""

import statistics
from collections import deque
from dataclasses import dataclass

from gpumon.units import KIB, MIB

_MAX_POINTS = 128
_MIN_TRIALS = 3
_MIN_LIVES = 3
_KEPT_LIVES = 32
_KEEPS_UP = 0.6
_MIN_BYTES_PER_TRIAL = 16 * KIB
_MIN_TOTAL_BYTES = 16 * MIB

_Point = tuple[int, float, float]
"""A worker's trials so far, the time, and its memory."""


def _slope(points: list[_Point]) -> float:
    """The median over pairs that are half the stretch apart, which a spike does not move."""
    half = max(1, len(points) // 2)
    pairs = zip(points, points[half:], strict=False)
    return statistics.median((b[2] - a[2]) / (b[0] - a[0]) for a, b in pairs)


class Life:
    def __init__(self) -> None:
        self.trials = 0
        self._points: list[_Point] = []
        self._stride = 1

    def add(self, time_s: float, size_bytes: float) -> None:
        self.trials += 1
        if self.trials % self._stride == 0:
            self._points.append((self.trials, time_s, size_bytes))
        if len(self._points) >= _MAX_POINTS:
            self._stride *= 2
            self._points = [point for point in self._points if point[0] % self._stride == 0]

    def bytes_per_trial(self, since_s: float) -> float | None:
        points = [point for point in self._points if point[1] >= since_s]
        return max(0, _slope(points)) or None if len(points) >= _MIN_TRIALS else None

    def ending(self, least: int) -> "_Ended | None":
        points = self._points
        if len(points) < least:
            return None
        middle = len(points) // 2
        late = points[middle:]
        return _Ended(
            self.trials, _slope(points[: middle + 1]), _slope(late), late[-1][2] - late[0][2]
        )


@dataclass(frozen=True)
class _Ended:
    trials: int
    early_bytes_per_trial: float
    late_bytes_per_trial: float
    late_bytes: float


@dataclass(frozen=True)
class Pooled:
    bytes_per_trial: float
    low_bytes_per_trial: float
    high_bytes_per_trial: float
    lives: int


class Lives:
    def __init__(self, min_trials: int = _MIN_TRIALS) -> None:
        self._min_trials = min_trials
        self.alive: dict[str, Life] = {}
        self._ended: deque[_Ended] = deque(maxlen=_KEPT_LIVES)
        self._pooled: Pooled | None = None

    def add(self, source: str, time_s: float, size_bytes: float) -> None:
        self.alive.setdefault(source, Life()).add(time_s, size_bytes)

    def end(self, source: str) -> None:
        life = self.alive.pop(source, None)
        if life and (ended := life.ending(self._min_trials)):
            self._ended.append(ended)
            self._pooled = self._pool()

    def pooled(self) -> Pooled | None:
        """None also once a worker has lived far longer than these, and so speaks for itself."""
        longest = max((each.trials for each in self._ended), default=0)
        outlived = any(life.trials > 4 * longest for life in self.alive.values())
        return None if outlived else self._pooled

    def _pool(self) -> Pooled | None:
        lives = list(self._ended)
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
        return Pooled(late, low, high, len(lives)) if holds else None
