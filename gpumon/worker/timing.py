"""How often to run a candidate, and what to make of its times."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpumon.protocol.metrics import is_noisy
from gpumon.worker.channel import Json
from gpumon.worker.stopwatches import Stopwatch

_WARM_UP_MS = 25.0
_MAX_WARM_UP_CALLS = 200
_MIN_REPEATS = 5
_AMPLE_REPEATS = 100
_MIN_MS = 25.0
_MAX_MS = 250.0
_MAX_REPEATS = 1000
_PRECISION = 0.01
_CLEARLY_SLOWER = 1.5
_MIN_CUT_MS = 50.0
_MAX_DOUBTED_REPEATS = 11
_SLOW_MS = 1000.0
_BATCH_MS = 5.0
_MAX_BATCH = 50
_MIN_ROUNDS = 5
_AMPLE_ROUNDS = 12
_MAX_ROUNDS = 30
_FINAL_PRECISION = 0.003
_FINAL_MS = 1000.0
_FINAL_TRIES = 3


@dataclass(frozen=True)
class Timing:
    samples_ms: list[float]
    method: str
    cut_short: bool = False

    @property
    def median_ms(self) -> float:
        return statistics.median(self.samples_ms)

    @property
    def spread_ms(self) -> float | None:
        """The interquartile range."""
        if len(self.samples_ms) < 2:
            return None
        lower, _, upper = statistics.quantiles(self.samples_ms, method="inclusive")
        return upper - lower

    def is_precise(self, share: float) -> bool:
        """Whether the median's standard error is at most this share of it."""
        return (self.spread_ms or 0) / math.sqrt(len(self.samples_ms)) <= share * self.median_ms

    def fields(self) -> Json:
        return {
            "time_ms": self.median_ms,
            "spread_ms": self.spread_ms,
            "repeats": len(self.samples_ms),
            "timed_by": self.method,
        }


def _now_ms() -> float:
    return time.perf_counter() * 1000


def _warm_up(stopwatch: Stopwatch, now_ms: Callable[[], float]) -> int:
    """Run for a moment, and return how many samples to take at a time."""
    began, calls, most = now_ms(), 0, min(_MAX_WARM_UP_CALLS, stopwatch.most / 4)
    while calls == 0 or (now_ms() - began < _WARM_UP_MS and calls < most):
        stopwatch.take(1)
        calls += 1
    batch = _BATCH_MS * calls / max(now_ms() - began, 1e-3)
    return max(1, int(min(_MAX_BATCH, batch, stopwatch.most / _MAX_ROUNDS)))


def measure(
    stopwatch: Stopwatch, best_ms: float | None, now_ms: Callable[[], float] = _now_ms
) -> Timing:
    """Repeat until the median is precise, time is up, or the candidate clearly cannot win.

    A hiccup of the machine only ever slows a sample, so a candidate is given up for its fastest
    sample, and only if several agree over some time.
    """
    batch = _warm_up(stopwatch, now_ms)
    samples: list[float] = []
    began = now_ms()
    while True:
        samples += stopwatch.take(batch)
        timing = Timing(samples, stopwatch.method)
        spent_ms, fastest, count = now_ms() - began, min(samples), len(samples)
        is_behind = best_ms is not None and fastest > _CLEARLY_SLOWER * best_ms
        is_doubted = timing.median_ms > _CLEARLY_SLOWER * fastest and not is_behind
        if count >= (3 if fastest > _SLOW_MS else _MIN_REPEATS):
            enough = spent_ms >= _MIN_MS or count >= _AMPLE_REPEATS
            is_done = spent_ms >= _MAX_MS or (enough and timing.is_precise(_PRECISION))
            if is_done and not (is_doubted and count < _MAX_DOUBTED_REPEATS):
                return timing
            if count >= min(_MAX_REPEATS, stopwatch.most):
                return timing
        is_steady = max(samples) <= _CLEARLY_SLOWER * fastest
        if is_behind and is_steady and count >= 3 and spent_ms >= _MIN_CUT_MS:
            return Timing(samples, stopwatch.method, cut_short=True)


def measure_in_turns(
    stopwatches: list[Stopwatch], now_ms: Callable[[], float] = _now_ms
) -> list[Timing]:
    """Time several functions round by round, so that any drift in the machine hits all alike.

    Each result has one sample a round, so its spread includes that drift. If one comes out too
    noisy to believe, all are timed again.
    """
    batches = [_warm_up(stopwatch, now_ms) for stopwatch in stopwatches]
    is_rationed = any(each.most < math.inf for each in stopwatches)
    for _ in range(1 if is_rationed else _FINAL_TRIES):
        timings = _take_turns(stopwatches, batches, now_ms)
        if not any(is_noisy(timing.median_ms, timing.spread_ms) for timing in timings):
            break
    return timings


def _take_turns(
    stopwatches: list[Stopwatch], batches: list[int], now_ms: Callable[[], float]
) -> list[Timing]:
    timings = [Timing([], stopwatch.method) for stopwatch in stopwatches]
    began = now_ms()
    most = min(_MAX_ROUNDS, *(stopwatch.most for stopwatch in stopwatches))
    for round_number in range(max(_MIN_ROUNDS, int(most))):
        if round_number >= _MIN_ROUNDS and now_ms() - began >= _FINAL_MS:
            break
        if round_number >= _AMPLE_ROUNDS and all(t.is_precise(_FINAL_PRECISION) for t in timings):
            break
        for turn in range(len(timings)):
            index = (round_number + turn) % len(timings)  # each gets to go first
            samples = stopwatches[index].take(batches[index])
            timings[index].samples_ms.append(statistics.median(samples))
    return timings
