"""Whose memory grows on one GPU, and in which band: by the trial, or by the clock."""

import math
import statistics
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from gpumon.findings.lives import Lives
from gpumon.protocol.events import Trial
from gpumon.state.winners import group_key

_RECENT_TRIALS = 64
_MIN_TRIALS = 6
_MIN_RISES = 4
_MIN_SHARE = 0.1
_GLARING_SHARE = 0.4
_KEEPS_UP = 0.6
_MAX_POINTS = 128
_MIN_POINTS = 4
_NOTABLE = 0.25

_Point = tuple[float, float, float | None, float | None]
"""The time, what a process holds, and its allocator's allocated and reserved bytes."""


@dataclass
class GpuGrowth:
    """Each figure is in bytes, by the trial or by the second. A band is None if it is unknown."""

    total: float
    by_source: dict[str, float] = field(default_factory=dict)
    tensors: float | None = None
    cache: float | None = None
    outside: float | None = None

    def times(self, factor: float) -> "GpuGrowth":
        bands = (each and each * factor for each in (self.tensors, self.cache, self.outside))
        by_source = {source: size * factor for source, size in self.by_source.items()}
        return GpuGrowth(self.total * factor, by_source, *bands)

    def is_notable(self, part: float | None) -> bool:
        return part is not None and part > 0 and part >= _NOTABLE * self.total


@dataclass(frozen=True)
class LeftByTrial:
    """What one trial left behind."""

    trial: Trial
    tensors: int
    cache: int
    outside: int
    is_repeat: bool
    """Its worker had run that kernel on that shape before, so has any inputs that it keeps."""

    @property
    def bytes(self) -> int:
        return self.tensors + self.cache + self.outside


class ByTrial:
    """A sweep's workers are measured at rest, so a few trials can prove a leak.

    It also holds across restarts, which leave no one life long enough for the clock.
    """

    def __init__(self) -> None:
        self.steps: deque[LeftByTrial] = deque(maxlen=_RECENT_TRIALS)
        self._lives = Lives()
        self._held_bytes: Counter[str] = Counter()
        self._seen: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, trial: Trial) -> None:
        left = trial.outcome.footprint
        if left and left.gpu_left_bytes is not None:
            others = (left.gpu_cache_left_bytes or 0, left.gpu_outside_left_bytes or 0)
            key, seen = (
                group_key(trial.candidate.kernel, trial.candidate.shape),
                self._seen[trial.source],
            )
            step = LeftByTrial(trial, left.gpu_left_bytes, *others, is_repeat=key in seen)
            seen.add(key)
            self._held_bytes[trial.source] += step.bytes
            self._lives.add(trial.source, trial.time_s, self._held_bytes[trial.source])
            if not left.first:  # which pays for what is loaded once
                self.steps.append(step)

    def end(self, source: str) -> None:
        self._lives.end(source)
        self._held_bytes.pop(source, None)
        self._seen.pop(source, None)

    def growth(self, total_bytes: int | None) -> GpuGrowth | None:
        """Set if it has taken a good part of the GPU and goes on, or many short lives agree."""
        steps, sizes = self.steps, [step.bytes for step in self.steps]
        half = len(sizes) // 2
        early, late = sum(sizes[:half]), sum(sizes[len(sizes) - half :])
        rises, share = sum(size > 0 for size in sizes), sum(sizes) / (total_bytes or math.inf)
        is_ample = len(sizes) >= _MIN_TRIALS and rises >= _MIN_RISES and share >= _MIN_SHARE
        # Candidates that are cut short leak less, so where every one leaks, the pace may vary.
        goes_on = late >= _KEEPS_UP * early > 0 or (
            rises == len(sizes) and late >= _NOTABLE * early > 0
        )
        is_plain = (is_ample or share >= _GLARING_SHARE) and goes_on
        if not (is_plain or (sum(sizes) > 0 and self._lives.pooled())):
            return None
        repeats = [step.bytes for step in steps if step.is_repeat]
        if repeats and statistics.fmean(repeats) < _NOTABLE * statistics.fmean(sizes):
            return None  # it grows only with each new shape
        by_source: dict[str, float] = {}
        for step in steps:
            by_source[step.trial.source] = by_source.get(step.trial.source, 0) + step.bytes / len(
                steps
            )
        return GpuGrowth(
            statistics.fmean(sizes),
            {source: size for source, size in by_source.items() if size > 0},
            statistics.fmean(step.tensors for step in steps),
            statistics.fmean(step.cache for step in steps),
            statistics.fmean(step.outside for step in steps),
        )


class ByClock:
    """Each live process's past on the GPU, thinned as it grows."""

    def __init__(self) -> None:
        self._points: dict[str, list[_Point]] = {}

    def add(self, source: str, point: _Point) -> None:
        points = self._points.setdefault(source, [])
        if not points or point[0] - points[-1][0] >= (point[0] - points[0][0]) / _MAX_POINTS:
            points.append(point)
        if len(points) > _MAX_POINTS:
            del points[1::2]

    def end(self, source: str) -> None:
        self._points.pop(source, None)

    def growth(self, bytes_per_s: float, since_s: float) -> GpuGrowth:
        """Splits a leak that is already proven."""
        slopes = {source: _slopes(points, since_s) for source, points in self._points.items()}
        rates = {source: max(each[0] or 0, each[1] or 0) for source, each in slopes.items()}
        least = _NOTABLE * bytes_per_s / max(1, len(rates))
        growth = GpuGrowth(
            bytes_per_s, {source: rate for source, rate in rates.items() if rate >= least}
        )
        chosen = [slopes[source] for source in growth.by_source or slopes]
        known = [(held, a, r) for held, a, r in chosen if a is not None and r is not None]
        if known:
            growth.tensors = sum(allocated for _, allocated, _ in known)
            growth.cache = sum(reserved for *_, reserved in known) - growth.tensors
            growth.outside = sum((held or 0) - reserved for held, _, reserved in known)
        return growth


def _slopes(points: list[_Point], since_s: float) -> list[float | None]:
    """Of each figure: the median over pairs half the stretch apart, which no spike moves."""
    first = sum(point[0] < since_s for point in points)
    recent = points[max(0, min(first, len(points) - _MIN_POINTS)) :]
    pairs = [
        (a, b) for a, b in zip(recent, recent[len(recent) // 2 :], strict=False) if b[0] > a[0]
    ]
    slopes: list[float | None] = []
    for column in (1, 2, 3):
        figures = ((a[column], b[column], b[0] - a[0]) for a, b in pairs)
        each = [(y - x) / span_s for x, y, span_s in figures if x is not None and y is not None]
        slopes.append(statistics.median(each) if each else None)
    return slopes
