"""What a job's training steps add up to, without the first ones, which compile."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from gpumon.protocol.events import Step

TIMES = {"run_ms": "Run", "python_ms": "Python", "fetch_ms": "Fetch", "device_ms": "Device"}
_COMPILING_TIMES = 3
_LOOK_AHEAD = 10


def compile_steps(steps: Sequence[Step]) -> int:
    """Step 0, and any after it that take three times as long as the quickest that soon follows."""
    for index, step in enumerate(steps):
        later = (each.run_ms for each in steps[index + 1 : index + 1 + _LOOK_AHEAD])
        quickest_ms = min(filter(None, later), default=None)
        is_slow = quickest_ms and (step.run_ms or 0) > _COMPILING_TIMES * quickest_ms
        if not is_slow and (index or step.step):
            return index
    return len(steps)


@dataclass(frozen=True)
class Averages:
    steps: int
    compile_steps: int
    devices: int | None
    means: dict[str, float | None]


def averages(steps: Sequence[Step]) -> Averages:
    skipped = compile_steps(steps)
    means: dict[str, float | None] = {}
    for name in (*TIMES, "gflops"):
        known = [value for step in steps[skipped:] if (value := getattr(step, name)) is not None]
        means[name] = statistics.fmean(known) if known else None
    devices = next((step.devices for step in reversed(steps) if step.devices), None)
    return Averages(len(steps), skipped, devices, means)
