"""Whose memory grows on one GPU, and in which band: by the trial, or by the clock."""

import math
import statistics
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from gpumon.findings.lives import RECENT_TRIALS, Lives, slope
from gpumon.findings.words.leaks import Band
from gpumon.protocol.events import Trial
from gpumon.state.winners import group_key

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
    """Each figure is in bytes, by the trial or by the second."""

    total: float
    by_source: dict[str, float]
    by_band: dict[Band, float]

    def notable_bands(self) -> tuple[Band, ...]:
        """The one that grows most comes first."""
        least, ranked = _NOTABLE * self.total, sorted(self.by_band.items(), key=lambda e: -e[1])
        return tuple(band for band, size in ranked if size > 0 and size >= least)


@dataclass(frozen=True)
class LeftByTrial:
    """What one trial left behind."""

    trial: Trial
    by_band: dict[Band, int]
    is_repeat: bool
    """Its worker had run that kernel on that shape before, so has any inputs that it keeps."""

    @property
    def bytes(self) -> int:
        return sum(self.by_band.values())


class ByTrial:
    """A sweep's workers are measured at rest, so a few trials can prove a leak.

    It also holds across restarts, which leave no one life long enough for the clock.
    """

    def __init__(self) -> None:
        self.steps: deque[LeftByTrial] = deque(maxlen=RECENT_TRIALS)
        self._lives = Lives()
        self._held_bytes: Counter[str] = Counter()
        self._seen: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, trial: Trial) -> None:
        left = trial.outcome.footprint
        if left and left.gpu_left_bytes is not None:
            by_band: dict[Band, int] = {
                "tensors": left.gpu_left_bytes,
                "cache": left.gpu_cache_left_bytes or 0,
                "outside": left.gpu_outside_left_bytes or 0,
            }
            key = group_key(trial.candidate.kernel, trial.candidate.shape)
            step = LeftByTrial(trial, by_band, is_repeat=key in self._seen[trial.source])
            self._seen[trial.source].add(key)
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
        by_source: defaultdict[str, float] = defaultdict(float)
        for step in steps:
            by_source[step.trial.source] += step.bytes / len(steps)
        return GpuGrowth(
            statistics.fmean(sizes),
            {source: size for source, size in by_source.items() if size > 0},
            {band: statistics.fmean(s.by_band[band] for s in steps) for band in steps[0].by_band},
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
        by_source = {source: rate for source, rate in rates.items() if rate >= least}
        chosen = [slopes[source] for source in by_source or slopes]
        known = [(held, a, r) for held, a, r in chosen if a is not None and r is not None]
        tensors = sum(allocated for _, allocated, _ in known)
        cache = sum(reserved for *_, reserved in known) - tensors
        outside = sum((held or 0) - reserved for held, _, reserved in known)
        by_band: dict[Band, float] = {"tensors": tensors, "cache": cache, "outside": outside}
        return GpuGrowth(bytes_per_s, by_source, by_band)


def _slopes(points: list[_Point], since_s: float) -> list[float | None]:
    first = sum(point[0] < since_s for point in points)
    recent = points[max(0, min(first, len(points) - _MIN_POINTS)) :]
    return [slope([(point[0], point[column]) for point in recent]) for column in (1, 2, 3)]
