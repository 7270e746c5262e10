"""When each of a job's processes, and the job as a whole, last showed a sign of life."""

import statistics
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace

from gpumon.findings.lookups import Lookups
from gpumon.findings.stalls.meters import ActivityMeters
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, ProcessEnded, ProcessStarted, Sample, Stalled, Step, Trial
from gpumon.sensors.roles import COMPILE_POOL
from gpumon.sensors.signs import Activity
from gpumon.state.current import CurrentState
from gpumon.state.processes import ProcessState
from gpumon.units import MIB

IDLE_GPU_PERCENT = 2
_READ_EVERY_S = 1.9
_FROZEN_S = 5.0  # on a crowded host, the backend alone is often held up for less
_RESTED_S = 5.0  # nor does a process that spins there get the CPU between every two readings
_RECENT = 20
_HABIT = 3
_BULK_BYTES = MIB
_UNDER_WAY_READINGS = 30  # a minute, which is more than imports take
_CHATTY = {
    COMPILE_POOL,
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "tee",
}
"""These read and write to keep track of their children, or to pass on what those print."""


@dataclass
class Signs:
    """Of one process."""

    active_s: float
    spinning_since_s: float | None = None
    """Since when it has computed, without taking in or putting out anything."""


class Progress:
    """Its times are on a clock that stops while the backend stands still."""

    def __init__(self, current: CurrentState, lookups: Lookups) -> None:
        self._current, self._lookups = current, lookups
        self._meters = ActivityMeters(lookups, _READ_EVERY_S)
        self.signs: dict[str, Signs] = {}
        self.advanced_s = 0.0
        """When it last printed, stepped or moved data in bulk."""
        self.worked_s = 0.0
        """The same, or took a good part of a core, or used a GPU."""
        self.stirred_s = 0.0
        """When it last showed any sign at all, other than one process's use of the CPU."""
        self.heartbeat_s = 0.0
        """When only a thread beside a main one last read or wrote a little, as a logger does."""
        self.excused_s = 0.0
        self._busy_readings = 0
        self.tasks_s: deque[float] = deque(maxlen=_RECENT)
        """How long its workers have spun before they went on. Short tasks are not seen."""
        self.has_results = False
        """Whether a worker has written anything, as it does with each result."""
        self._gaps_s: deque[float] = deque(maxlen=_RECENT)
        self._stepped_s: float | None = None
        self._steps = self._writes = 0
        self._printed_bytes: int | None = 0
        self._has_written = False
        self._lost_s = 0.0

    @property
    def now_s(self) -> float:
        return self._current.time_s - self._lost_s

    @property
    def active_s(self) -> float:
        return max(self.stirred_s, max((each.active_s for each in self.signs.values()), default=0))

    @property
    def usual_gap_s(self) -> float:
        """Between two steps or candidates."""
        return statistics.median(self._gaps_s or [0])

    @property
    def has_steps(self) -> bool:
        return self._steps >= _HABIT

    @property
    def has_habit(self) -> bool:
        """Whether it has stepped or written again and again, so that silence means something."""
        return self.has_steps or self._writes >= _HABIT

    @property
    def is_under_way(self) -> bool:
        """Whether it has done real work, of which a job whose output is buffered says nothing."""
        return self._busy_readings >= _UNDER_WAY_READINGS

    def apply(self, event: Event) -> None:
        time_s = event.time_s - self._lost_s
        match event:
            case Step() | Trial():
                if self._stepped_s is not None:
                    self._gaps_s.append(time_s - self._stepped_s)
                self._steps += 1
                self._stepped_s = self.advanced_s = self.worked_s = self.stirred_s = time_s
            case ProcessStarted():
                self.signs[event.source], self.stirred_s = Signs(time_s), time_s
            case ProcessEnded():
                self.signs.pop(event.source, None)
                self.stirred_s = time_s
            case Sample() if self._uses_gpu(event.values):
                self.worked_s = self.stirred_s = time_s
            case Stalled() if event.duration_s > _FROZEN_S:
                self._lost_s += event.duration_s

    def update(self) -> bool:
        """Returns whether the processes were read."""
        now_s, alive = self.now_s, self._current.processes.alive
        activities = self._meters.read(now_s, alive.values())
        if activities is None:
            return False
        for source, each in activities.items():
            is_chatty = alive[source].name in _CHATTY
            is_beat = not is_chatty and self._is_heartbeat(source, each)
            self.has_results |= alive[source].role == "worker" and bool(each.written_bytes)
            if is_beat:
                self.heartbeat_s, self._writes = now_s, self._writes + bool(each.written_bytes)
            if is_beat or is_chatty:
                activities[source] = replace(each, read_bytes=0, written_bytes=0)
            self._take(alive[source], activities[source])
        if self._has_printed(activities.values()):
            self.advanced_s = self.worked_s = self.stirred_s = now_s
        self._busy_readings += self.worked_s > max(0, now_s - _READ_EVERY_S)
        mains = (each for source, each in activities.items() if alive[source].role == "main")
        if self._current.state != "running" or any(each.is_stopped for each in mains):
            self.excuse()
        return True

    def excuse(self) -> None:
        """The job has been waiting for its user, which is no stall."""
        self.excused_s = self.advanced_s = self.worked_s = self.stirred_s = self.now_s
        for signs in self.signs.values():
            signs.active_s, signs.spinning_since_s = self.now_s, None

    def _is_heartbeat(self, source: str, activity: Activity) -> bool:
        """After computing, it is a result: a queue sends those on a thread."""
        has_computed = activity.has_computed or self.signs[source].spinning_since_s
        is_little = activity.read_bytes + activity.written_bytes < _BULK_BYTES
        return activity.is_aside and is_little and not has_computed

    def _has_printed(self, activities: Collection[Activity]) -> bool:
        """Other programs may write to the job's log too, so its own writes must bear that out."""
        before, self._printed_bytes = self._printed_bytes, self._lookups.printed_bytes()
        had_written, self._has_written = self._has_written, any(a.written_bytes for a in activities)
        is_own = self._has_written or had_written or not any(each.shows_io for each in activities)
        has_printed = is_own and self._printed_bytes != before
        self._writes += self._has_written or (has_printed and not had_written)
        return self._has_written if self._printed_bytes is None else has_printed

    def _take(self, process: ProcessState, activity: Activity) -> None:
        now_s, signs = self.now_s, self.signs[process.source]
        moved_bytes = activity.read_bytes + activity.written_bytes
        has_stirred = bool(moved_bytes or activity.has_reaped)
        if has_stirred:
            self.stirred_s = now_s
        if has_stirred or activity.has_computed:
            signs.active_s = now_s
        if moved_bytes >= _BULK_BYTES:
            self.advanced_s = self.worked_s = now_s
        if activity.is_busy:
            self.worked_s = now_s
        is_worker = process.role == "worker"
        if activity.has_computed and not has_stirred:
            signs.spinning_since_s = signs.spinning_since_s or now_s
        elif signs.spinning_since_s and (has_stirred or now_s - signs.active_s > _RESTED_S):
            self.tasks_s.extend([signs.active_s - signs.spinning_since_s] * is_worker)
            signs.spinning_since_s = None

    def _uses_gpu(self, values: metrics.Readings) -> bool:
        """A busy GPU counts unless it is known to be another program's."""
        for uuid, percent in values.get(metrics.GPU_BUSY, {}).items():
            if (percent or 0) > IDLE_GPU_PERCENT:
                gpu = self._current.gpus.cards.get(uuid)
                is_hidden = gpu is not None and gpu.visible is False
                is_anothers = is_hidden or values.get(metrics.GPU_OTHERS, {}).get(uuid)
                if not is_anothers or uuid in self._current.gpus_in_use():
                    return True
        return False
