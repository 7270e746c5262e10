"""Reading what some processes do, at a pace that costs little however many they are."""

import dataclasses
import math
from collections.abc import Callable, Collection

from gpumon.findings.lookups import Lookups
from gpumon.sensors.signs import BUSY_SHARE, Activity
from gpumon.state.processes import ProcessState

_PROCESSES_PER_S = 50


class ActivityMeters:
    def __init__(self, lookups: Lookups, every_s: float) -> None:
        self._lookups, self._every_s = lookups, every_s
        self._meters: dict[str, Callable[[], Activity]] = {}
        self._due_s = -math.inf

    def read(self, now_s: float, processes: Collection[ProcessState]) -> dict[str, Activity] | None:
        """By source, or None if no reading is due."""
        if now_s < self._due_s:
            return None
        self._due_s = now_s + max(self._every_s, len(processes) / _PROCESSES_PER_S)
        before, self._meters, activities = self._meters, {}, {}
        for process in processes:
            meter = before.get(process.source) or self._lookups.meter_of(process.pid or 0)
            self._meters[process.source], activity = meter, meter()
            if (process.cpu_percent or 0) >= 100 * BUSY_SHARE:
                activity = dataclasses.replace(activity, is_busy=True, has_computed=True)
            activities[process.source] = activity
        return activities
