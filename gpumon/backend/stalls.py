"""Noticing that the backend has stood still, so that no timeout or budget is charged for it."""

import time

from gpumon.backend.recorder import Recorder
from gpumon.protocol import metrics
from gpumon.protocol.events import Sample, Stalled
from gpumon.sensors import clocks
from gpumon.units import format_duration

_LEAST_LATE_S = 0.3


class Stalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._clocks, self._cpu_s = clocks.Clocks.read(), time.thread_time()
        self.has_slept = False
        """Whether the last check found that the machine had."""
        self.due_s = self._clocks.running_s
        """When the next check must come, on the monotonic clock."""

    def check(self) -> float:
        """For how long the backend has stood still since the last check. It records that.

        A stall shows as a check that is late though the backend was not busy. Nothing tells when
        it began, so all the idle time since the last check counts.
        """
        before, self._clocks = self._clocks, clocks.Clocks.read()
        cpu_before_s, self._cpu_s = self._cpu_s, time.thread_time()
        idle_s = self._clocks.running_s - before.running_s - (self._cpu_s - cpu_before_s)
        expected_s = max(0.0, self.due_s - before.running_s)
        stalled_s = round(idle_s, 4) if idle_s - expected_s > _LEAST_LATE_S else 0.0
        lapse, recorder = clocks.lapse(before, self._clocks, expected_s), self._recorder
        if stalled_s:
            recorder.record(Stalled(recorder.now(), stalled_s))
        if stalled_s and lapse.frozen_s:  # one that is long enough to be news
            recorder.record(Sample(recorder.now(), {metrics.RSS: {}}))
            message = f"The backend was held still for {format_duration(stalled_s)}."
            message += " That counts towards no timeout or budget."
            recorder.notice("frozen", message, "held still")
        if lapse.suspended_s:
            message = f"The machine slept for {format_duration(lapse.suspended_s)}."
            recorder.notice("suspend", f"{message} The run's clock stood still.", "machine slept")
        if lapse.clock_set_s:
            way = "forward" if lapse.clock_set_s > 0 else "back"
            how = f"{way} by {format_duration(abs(lapse.clock_set_s))}"
            recorder.notice("clock", f"The system clock was set {how}. The run's is not affected.")
        self.has_slept = bool(lapse.suspended_s)
        return stalled_s
