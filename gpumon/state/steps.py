"""A job's training steps: their curves, and their means without the first ones, which compile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpumon.protocol.events import Step
from gpumon.state.placement import Placed
from gpumon.state.series import Series, bucket_for

TIMES = {"run_ms": "Run", "python_ms": "Python", "fetch_ms": "Fetch", "device_ms": "Device"}
_AVERAGED = (*TIMES, "gflops")
_PLOTTED = ("time_s", *_AVERAGED, "used_bytes", "loss")
_COMPILING_TIMES = 3
_LOOK_AHEAD = 10
_BUCKETS = 1024


def compile_steps(steps: Sequence[Step], follow_others: bool = False) -> int:
    """Step 0, and any after it that take three times as long as the quickest that soon follows."""
    for index, step in enumerate(steps):
        later = (each.run_ms for each in steps[index + 1 : index + 1 + _LOOK_AHEAD])
        quickest_ms = min(filter(None, later), default=None)
        is_slow = quickest_ms and (step.run_ms or 0) > _COMPILING_TIMES * quickest_ms
        if not is_slow and (index or follow_others or step.step):
            return index
    return len(steps)


@dataclass
class _Sum:
    """It carries its rounding error, so that a week's mean is as exact as a minute's."""

    count: int = 0
    total: float = 0.0
    error: float = 0.0

    def add(self, value: float) -> None:
        total = math.fsum(terms := (self.total, self.error, value))
        self.count, self.total, self.error = self.count + 1, total, math.fsum((*terms, -total))


@dataclass(eq=False)
class Steps:
    count: int = 0
    compiling: int = 0
    devices: int | None = None
    undecided: list[Step] = field(default_factory=list)
    """The first few that have not compiled, until enough follow them to be sure of that."""
    sums: dict[str, _Sum] = field(default_factory=dict)
    curves: dict[str, Series] = field(default_factory=dict)
    """By field of ``Step``. They are over step numbers, which here go on across a restart."""

    def __post_init__(self) -> None:
        if self.count and not all(name in self.curves for name in ("time_s", *TIMES)):
            raise ValueError("its steps have no curves")

    def __len__(self) -> int:
        return self.count

    def means(self) -> dict[str, float | None]:
        sums = self.sums or _summed(self.undecided)
        known = {name: each.total / each.count for name, each in sums.items() if each.count}
        return {name: known.get(name) for name in _AVERAGED}

    def apply(self, step: Step) -> None:
        self.count, self.devices = self.count + 1, step.devices or self.devices
        if self.sums:
            _summed([step], self.sums)
        else:
            self.undecided.append(step)
            compiled = compile_steps(self.undecided, follow_others=self.compiling > 0)
            self.compiling, self.undecided = self.compiling + compiled, self.undecided[compiled:]
            if len(self.undecided) > _LOOK_AHEAD:
                self.sums, self.undecided = _summed(self.undecided), []
        self.curves = self.curves or {name: Series() for name in _PLOTTED}
        numbers = self.curves["time_s"].times_s
        number = max(step.step, numbers[-1] + 1 if numbers else 0)
        for name, series in self.curves.items():
            series.add(number, getattr(step, name, None))
        if not self.count % (2 * _BUCKETS):
            self.trim()

    def trim(self) -> None:
        from gpumon.state import thinning  # a short run never waits for NumPy

        numbers = self.curves["time_s"].times_s
        bucket = bucket_for(numbers[-1] - numbers[0], _BUCKETS)
        for name, series in self.curves.items():
            if len(series.values) > 2 * _BUCKETS:
                self.curves[name] = thinning.thinned(series, bucket)

    @classmethod
    def merge(cls, parts: Placed["Steps"]) -> "Steps":
        """Ranks take the same steps, so the first that logs any speaks for all."""
        for place, own in parts:
            if own:
                curves = {name: each.cut(-math.inf, math.inf) for name, each in own.curves.items()}
                for index, time_s in enumerate(times_s := curves["time_s"].values):
                    times_s[index] = place.clock.of(time_s)
                sums = {name: replace(each) for name, each in own.sums.items()}
                return replace(own, undecided=list(own.undecided), sums=sums, curves=curves)
        return cls()


def _summed(steps: Sequence[Step], sums: dict[str, _Sum] | None = None) -> dict[str, _Sum]:
    sums = sums or {name: _Sum() for name in _AVERAGED}
    for step in steps:
        for name, each in sums.items():
            if (value := getattr(step, name, None)) is not None:
                each.add(value)
    return sums
