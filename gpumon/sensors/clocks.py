"""Noticing that time has passed oddly: a suspend, a frozen process, or a clock that was set."""

import time
from dataclasses import dataclass

_NOTICEABLE_S = 2.0


@dataclass(frozen=True)
class Clocks:
    running_s: float
    boot_s: float
    wall_s: float

    @classmethod
    def read(cls) -> "Clocks":
        return cls(time.monotonic(), time.clock_gettime(time.CLOCK_BOOTTIME), time.time())


@dataclass(frozen=True)
class Lapse:
    """Each is 0 unless it is large enough to notice."""

    frozen_s: float
    """For how long this process did not run, while the run's clock went on."""
    suspended_s: float
    """For how long the machine slept. The run's clock stood still."""
    clock_set_s: float


def lapse(before: Clocks, now: Clocks, expected_s: float) -> Lapse:
    running_s, boot_s = now.running_s - before.running_s, now.boot_s - before.boot_s
    spans = (running_s - expected_s, boot_s - running_s, now.wall_s - before.wall_s - boot_s)
    frozen_s, suspended_s, set_s = (span if abs(span) > _NOTICEABLE_S else 0 for span in spans)
    return Lapse(max(0, frozen_s), suspended_s, set_s)
